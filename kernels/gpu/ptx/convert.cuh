/* Conversions between fp32 and narrower floats (cvt). Where the target lacks one, plain C runs. */
#pragma once

#include "gpu/vendor.h"
#include "shared/formats.h"

#if PTX_ARCH

/* Rounds two floats to 16 bits each; `low` takes the lower address. */
template <tfan_dtype T> DEVICE_FN uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    if (T == TFAN_BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    if (T != TFAN_BF16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE_FN float widen_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

#elif defined(__HIPCC__)

template <tfan_dtype T> DEVICE_FN uint32_t pack_pair(float low, float high) {
    if (T == TFAN_BF16)
        return __builtin_bit_cast(uint16_t, (__bf16)low) |
               (uint32_t)__builtin_bit_cast(uint16_t, (__bf16)high) << 16;
    return __builtin_bit_cast(uint16_t, (_Float16)low) |
           (uint32_t)__builtin_bit_cast(uint16_t, (_Float16)high) << 16;
}

DEVICE_FN float widen_f16(uint16_t bits) { return (float)__builtin_bit_cast(_Float16, bits); }

#endif

template <tfan_dtype T> DEVICE_FN float low_of_pair(uint32_t pair) {
    return T == TFAN_BF16 ? __uint_as_float(pair << 16) : widen_f16((uint16_t)pair);
}

template <tfan_dtype T> DEVICE_FN float high_of_pair(uint32_t pair) {
    return T == TFAN_BF16 ? __uint_as_float(pair & 0xFFFF0000u) : widen_f16((uint16_t)(pair >> 16));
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

#define CVT_FP8X4(type)                                                                            \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite." type ".f32 low, %2, %1;"                        \
        "cvt.rn.satfinite." type ".f32 high, %4, %3; mov.b32 %0, {low, high}; }"                   \
        : "=r"(codes)                                                                              \
        : "f"(a), "f"(b), "f"(c), "f"(d))

/* fp8_encode() of four values, the first in the lowest byte. F is TFAN_E4M3 or TFAN_E5M2. */
template <tfan_format F> DEVICE_FN uint32_t pack_fp8x4(float a, float b, float c, float d) {
#if PTX_ARCH >= 890
    uint32_t codes;
    if (F == TFAN_E4M3) CVT_FP8X4("e4m3x2");
    if (F != TFAN_E4M3) CVT_FP8X4("e5m2x2");
    return codes;
#else
    return fp8_encode(F, a) | fp8_encode(F, b) << 8 | fp8_encode(F, c) << 16 |
           (uint32_t)fp8_encode(F, d) << 24;
#endif
}
