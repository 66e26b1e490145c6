/* Arithmetic that the launchers, the CPU kernels and the GPU kernels all use. C11 and C++. */
#pragma once

#include "turbofan/core.h"

/* nvcc includes its runtime's header by itself, and clang does not. */
#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define SHARED_FN static __host__ __device__ __forceinline__
#else
#define SHARED_FN static inline
#endif

#ifdef __cplusplus
#define EXTERN_C extern "C"
#else
#define EXTERN_C extern
#endif

#define LOG2_E 1.4426950408889634f
#define LN_2 0.6931471805599453f

SHARED_FN int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
SHARED_FN int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
SHARED_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SHARED_FN int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

SHARED_FN int dtype_bytes(tfan_dtype dtype) { return dtype == TFAN_F32 ? 4 : 2; }

SHARED_FN void *element_at(const void *data, tfan_dtype dtype, int64_t index) {
    return (char *)data + index * dtype_bytes(dtype);
}
