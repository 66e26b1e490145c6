/* Operations for which NVIDIA's GPUs have an instruction, each beside its meaning in plain C, which
 * every other target runs. */
#pragma once

#include "formats.h"
#include "gpu/vendor.h"

#if defined(__NVCC__) && defined(__CUDA_ARCH__)
#define PTX_ARCH __CUDA_ARCH__
#else
#define PTX_ARCH 0
#endif

/* Of each unsigned half. */
DEVICE_FN uint32_t larger_halves(uint32_t a, uint32_t b) {
#if PTX_ARCH
    return __vmaxu2(a, b);
#else
    return max(a & 0xFFFFu, b & 0xFFFFu) | max(a >> 16, b >> 16) << 16;
#endif
}

/* NaN if either is. */
DEVICE_FN float larger_magnitude(float a, float b) {
#if PTX_ARCH
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
    return larger;
#else
    return f32_from_bits(max(magnitude_bits(a), magnitude_bits(b)));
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
