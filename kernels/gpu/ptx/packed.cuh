/* Instructions on the bits, bytes and halves of a word, each beside its meaning in plain C, which
 * other targets run. */
#pragma once

#include "gpu/ptx/convert.cuh"

/* `a` where the mask is set, else `b`. Compilers spend two instructions on a constant mask. */
DEVICE_FN uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
#if PTX_ARCH
    uint32_t selected;
    asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(selected) : "r"(mask), "r"(a), "r"(b));
    return selected;
#else
    return (a & mask) | (b & ~mask);
#endif
}

/* The larger magnitude in each half of two 16-bit pairs, NaN being the largest, with any sign. */
template <tfan_dtype T> DEVICE_FN uint32_t larger_of_pairs(uint32_t a, uint32_t b) {
#if PTX_ARCH >= 860
    uint32_t larger;
    if (T == TFAN_BF16)
        asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    if (T != TFAN_BF16)
        asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    return larger;
#else
    return max(a & 0x7FFFu, b & 0x7FFFu) | max(a & 0x7FFF0000u, b & 0x7FFF0000u) |
           ((a ^ b) & 0x80008000u);
#endif
}

/* Of each unsigned half. */
DEVICE_FN uint32_t least_of_pairs(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __NVCC__
    return __vimin3_u16x2(a, b, c);
#else
    return min(min(a & 0xFFFFu, b & 0xFFFFu), c & 0xFFFFu) | min(min(a >> 16, b >> 16), c >> 16)
                                                                 << 16;
#endif
}

/* |x| * factors + addends in each half, all in bf16. */
DEVICE_FN uint32_t abs_fma_bf16x2(uint32_t x, uint32_t factors, uint32_t addends) {
#if PTX_ARCH
    uint32_t sums;
    asm("{.reg .b32 size; abs.bf16x2 size, %1; fma.rn.bf16x2 %0, size, %2, %3;}"
        : "=r"(sums)
        : "r"(x), "r"(factors), "r"(addends));
    return sums;
#else
    constexpr tfan_dtype T = TFAN_BF16;
    return pack_pair<T>(
        fmaf(fabsf(low_of_pair<T>(x)), low_of_pair<T>(factors), low_of_pair<T>(addends)),
        fmaf(fabsf(high_of_pair<T>(x)), high_of_pair<T>(factors), high_of_pair<T>(addends)));
#endif
}

/* Fills each half of the word with its top bit. */
DEVICE_FN uint32_t spread_signs(uint32_t pair) {
#if PTX_ARCH
    asm("prmt.b32 %0, %0, 0, 0xBB99;" : "+r"(pair));
    return pair;
#else
    return (pair >> 15 & 0x10001u) * 0xFFFFu;
#endif
}

/* Four bytes, filled with bit 15 of a, bit 15 of b, bit 31 of a and bit 31 of b. */
DEVICE_FN uint32_t interleave_signs(uint32_t a, uint32_t b) {
#if PTX_ARCH
    asm("prmt.b32 %0, %0, %1, 0xFBD9;" : "+r"(a) : "r"(b));
    return a;
#else
    return select_bits(0x00FF00FFu, spread_signs(a), spread_signs(b));
#endif
}
