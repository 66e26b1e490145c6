/* Adds to kernels/gpu/ptx/convert.cuh the instructions that have no plain form there. */
#pragma once

#include "gpu/vendor.h"

template <tfan_dtype T> DEVICE_FN uint32_t round_to_16_bits(float value) {
    const uint32_t bits = __float_as_uint(value);
    const uint32_t rounded = T == TFAN_BF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
                                            : __builtin_bit_cast(uint16_t, (emulator::Half)value);
    return isnan(value) ? 0x7FFF : rounded;
}

template <tfan_dtype T> DEVICE_FN uint32_t pack_pair(float low, float high) {
    return round_to_16_bits<T>(low) | round_to_16_bits<T>(high) << 16;
}

DEVICE_FN float widen_f16(uint16_t bits) { return (float)__builtin_bit_cast(emulator::Half, bits); }

#include_next "gpu/ptx/convert.cuh"

/* The emulator's own rounding, which shares no code with the product's. */
template <> inline uint32_t pack_fp8x4<TFAN_E4M3>(float a, float b, float c, float d) {
    const auto byte = [](float value) { return (uint32_t)emulator::round_to_e4m3(value); };
    return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}
