/* A warp's matrix instruction on AMD: MFMA. */
#pragma once

#include "gpu/vendor.h"

/* d[16][16] += left[16][16] . transpose(right[16][16]). Lane l holds four elements of each, from
 * 4 * (l / 16) on: of row l % 16 of an operand, and of column l % 16 of d. */
template <tfan_dtype T> DEVICE_FN void mfma(float *d, const uint32_t *left, const uint32_t *right) {
    typedef float floats __attribute__((vector_size(16)));
    typedef uint32_t words __attribute__((vector_size(8)));
    typedef short bf16s __attribute__((vector_size(8)));
    typedef _Float16 f16s __attribute__((vector_size(8)));
    const words a = {left[0], left[1]}, b = {right[0], right[1]};
    floats sums = {d[0], d[1], d[2], d[3]};
    if constexpr (T == TFAN_BF16)
        sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k((bf16s)a, (bf16s)b, sums, 0, 0, 0);
    else
#ifdef __gfx90a__
    /* Its 16-bit products take subnormals for 0, and in fp16 that is most of a small gradient.
     * These take one of each lane's four depths at a time. */
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums = __builtin_amdgcn_mfma_f32_16x16x4f32((float)((f16s)a)[i], (float)((f16s)b)[i],
                                                        sums, 0, 0, 0);
#else
        sums = __builtin_amdgcn_mfma_f32_16x16x16f16((f16s)a, (f16s)b, sums, 0, 0, 0);
#endif
#pragma unroll
    for (int i = 0; i < 4; i++) d[i] = sums[i];
}
