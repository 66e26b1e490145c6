/* The path for AVX-512: 32 registers of sixteen floats. */
#include "paths.h"

#ifdef X86_PATHS
#include <immintrin.h>
#include <math.h>
#include <string.h>

BEGIN_TARGET(AVX512_SETS)
#define LANES 16
#define BLOCK_VECTORS 4
#include "vector/kernels.h"

static inline floats broadcast(float value) { return _mm512_set1_ps(value); }
static inline floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
static inline floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
static inline floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }

static inline bool any_differ(floats a, floats b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ) != 0;
}

static inline floats product_unless_below(floats a, floats b, floats x, float least) {
    return _mm512_maskz_mul_ps(_mm512_cmp_ps_mask(x, broadcast(least), _CMP_NLT_UQ), a, b);
}

static inline floats zip_from(floats a, floats b, uint32_t first) {
    const lane_bits order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return _mm512_permutex2var_ps(a, (__m512i)(order + first), b);
}

static inline floats zip_low(floats a, floats b) { return zip_from(a, b, 0); }
static inline floats zip_high(floats a, floats b) { return zip_from(a, b, LANES / 2); }
END_TARGET

const vector_kernels avx512_kernels = VECTOR_KERNELS;
#endif
