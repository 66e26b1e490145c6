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

/* The emulator defines this as true: its GPU works in the CPU's memory. */
#ifndef is_gpu
#define is_gpu(device) ((device)->kind != TFAN_CPU)
#endif

/* Goes first in the condition for each call of a launcher. A build without GPU code has none of
 * those, and the constant keeps even an unoptimised one from linking them. */
#ifdef TFAN_CUDA
#define runs_on_gpu(device) is_gpu(device)
#else
#define runs_on_gpu(device) false
#endif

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

static inline bool aligned_16(const void *pointer) { return (uintptr_t)pointer % 16 == 0; }
