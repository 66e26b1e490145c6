/* The path for AVX2 with FMA: sixteen registers of eight floats. */
#include "paths.h"

#ifdef X86_PATHS
#include <immintrin.h>
#include <math.h>
#include <string.h>

BEGIN_TARGET(AVX2_SETS)
#define LANES 8
#define BLOCK_VECTORS 2
#include "vector/kernels.h"

static inline floats broadcast(float value) { return _mm256_set1_ps(value); }
static inline floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
static inline floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
static inline floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
static inline bool any_differ(floats a, floats b) { return _mm256_movemask_ps((floats)(a != b)); }

static inline floats product_unless_below(floats a, floats b, floats x, float least) {
    return only_where(~(lane_bits)(x < least), a * b);
}

static inline floats zip_low(floats a, floats b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}

static inline floats zip_high(floats a, floats b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}
END_TARGET

const vector_kernels avx2_kernels = VECTOR_KERNELS;
#endif
