/* The scratch memory that a caller gives an operator. */
#pragma once

#include "status.h"

/* An operator and its workspace query are one function, so the two cannot disagree. It plans the
 * call and then claims its scratch memory, which is where a query returns. */
typedef struct {
    tfan_workspace given;
    size_t *size_query;
} scratch;

#define CLAIM_SCRATCH(memory, needed)                                                              \
    do {                                                                                           \
        if ((memory).size_query) return *(memory).size_query = (needed), success();                \
        TRY(check_workspace((memory).given, needed));                                              \
    } while (0)

tfan_status check_workspace(tfan_workspace workspace, size_t needed);

/* Hands out parts of a workspace. A plan is made twice: first over no memory, to learn its size. */
typedef struct {
    char *memory;
    size_t used;
} scratch_divider;

/* Aligned to 16 bytes. NULL for 0 bytes, and over no memory. */
static inline void *take_scratch(scratch_divider *divider, int64_t bytes) {
    char *part = divider->memory && bytes > 0 ? divider->memory + divider->used : NULL;
    divider->used += (bytes + 15) / 16 * 16;
    return part;
}
