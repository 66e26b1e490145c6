/* The checks that every operator on groups makes. */
#pragma once

#include "status.h"

static inline tfan_status check_extent(const char *name, int64_t size) {
    REQUIRE(size >= 0 && size <= 1 << 30, TFAN_INVALID, "%s is %lld; it must be from 0 to 2^30",
            name, (long long)size);
    return success();
}

static inline tfan_status check_groups(const tfan_groups *groups) {
    REQUIRE(groups->count >= 1 && groups->count <= TFAN_MAX_GROUPS, TFAN_INVALID,
            "there are %lld groups; there must be from 1 to %d", (long long)groups->count,
            TFAN_MAX_GROUPS);
    REQUIRE(groups->offsets || groups->count == 1, TFAN_INVALID,
            "offsets is NULL; %lld groups need it", (long long)groups->count);
    return success();
}
