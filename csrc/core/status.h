/* Building and passing on a tfan_status, and the checks that every operator family makes. */
#pragma once

#include "turbofan.h"

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const tfan_status status_ = (call);                                                        \
        if (status_.code != TFAN_OK) return status_;                                               \
    } while (0)

#define REQUIRE(condition, failure_code, ...)                                                      \
    do {                                                                                           \
        if (!(condition)) return with_code(failure_code, explained(__VA_ARGS__));                  \
    } while (0)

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

static inline tfan_status success(void) {
    tfan_status status;
    status.code = TFAN_OK;
    status.why[0] = '\0';
    return status;
}

__attribute__((format(printf, 1, 2))) tfan_status explained(const char *format, ...);

/* Inline, so that compilers and analysers see that a failed requirement is not TFAN_OK. */
static inline tfan_status with_code(tfan_code code, tfan_status status) {
    status.code = code;
    return status;
}

const char *dtype_name(tfan_dtype dtype);

tfan_status check_call(const void *params, const tfan_device *device);
tfan_status check_dtype(const char *name, tfan_dtype dtype);
tfan_status check_workspace(tfan_workspace workspace, size_t needed);

static inline bool aligned_16(const void *pointer) { return (uintptr_t)pointer % 16 == 0; }
