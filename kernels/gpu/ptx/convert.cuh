/* Operations for which NVIDIA's GPUs have an instruction, each beside its meaning in plain C, which
 * every other target runs. */
#pragma once

#include "gpu/vendor.h"
#include "shared/formats.h"

#if defined(__NVCC__) && defined(__CUDA_ARCH__)
#define PTX_ARCH __CUDA_ARCH__
#else
#define PTX_ARCH 0
#endif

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
#if PTX_ARCH
    return __vimin3_u16x2(a, b, c);
#else
    return min(min(a & 0xFFFFu, b & 0xFFFFu), c & 0xFFFFu) | min(min(a >> 16, b >> 16), c >> 16)
                                                                 << 16;
#endif
}

/* |x| * factor + addend for a pair of bf16, rounded to bf16. `factor` is a power of two, and both
 * it and `addend` are exact in bf16. */
DEVICE_FN uint32_t scale_sizes_and_add(uint32_t x, float factor, float addend) {
#if PTX_ARCH
    const uint32_t factors = __byte_perm(f32_bits(factor), 0, 0x3232);
    const uint32_t addends = (f32_bits(addend) >> 16) * 0x10001u;
    uint32_t sums;
    asm("{.reg .b32 size; abs.bf16x2 size, %1; fma.rn.bf16x2 %0, size, %2, %3;}"
        : "=r"(sums)
        : "r"(x), "r"(factors), "r"(addends));
    return sums;
#else
    return pack_pair<TFAN_BF16>(fmaf(fabsf(low_of_pair<TFAN_BF16>(x)), factor, addend),
                                fmaf(fabsf(high_of_pair<TFAN_BF16>(x)), factor, addend));
#endif
}

/* fp8_encode() of four values, the first in the lowest byte. F is TFAN_E4M3 or TFAN_E5M2. */
template <tfan_format F> DEVICE_FN uint32_t encode_four(float a, float b, float c, float d) {
#if PTX_ARCH >= 890
    uint16_t low, high;
    if (F == TFAN_E4M3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    }
    uint32_t codes;
    asm("mov.b32 %0, {%1, %2};" : "=r"(codes) : "h"(low), "h"(high));
    return codes;
#else
    return fp8_encode(F, a) | fp8_encode(F, b) << 8 | fp8_encode(F, c) << 16 |
           (uint32_t)fp8_encode(F, d) << 24;
#endif
}

/* Two values in fp16's range as fp16, rounded towards zero. */
DEVICE_FN uint32_t truncate_to_f16_pair(float low, float high) {
#if PTX_ARCH
    uint32_t pair;
    asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const float values[] = {high, low};
    uint32_t pair = 0;
    for (const float value : values) {
        const float size = fabsf(value);
        const uint32_t fields =
            size < 0x1p-14f ? (uint32_t)(size * 0x1p24f) : (f32_bits(size) >> 13) - (112u << 10);
        pair = pair << 16 | (f32_bits(value) >> 16 & 0x8000u) | fields;
    }
    return pair;
#endif
}

#if PTX_ARCH
#define HAS_MATRIX_LOADS 1

/* Reads four 8 x 8 matrices of 16-bit elements from shared memory; lane l points at row l % 8 of
 * matrix l / 8. From each, lane l gets rows l % 4 * 2 and the next of column l / 4. Has no plain
 * form: other targets read single elements. */
DEVICE_FN void load_matrix_columns(uint32_t *pairs, const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"((uint32_t)__cvta_generic_to_shared(row))
                 : "memory");
}
#endif
