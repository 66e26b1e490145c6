/* Stands in for kernels/gpu/vendor.h, which says what these do. */
#pragma once

#include "cuda_builtins.h"
#include "shared/common.h"

#define DEVICE_FN static inline
/* By reference, so that every kernel can be called with a pointer whatever its struct's size. */
#define KERNEL_ARGS(type) const type &

enum { LANES = 32, ASSURED_SHARED_BYTES = 99 << 10 };

DEVICE_FN float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE_FN int uniform(int value) { return __shfl_sync(~0u, value, 0); }
DEVICE_FN bool any_lane(bool flag) { return __any_sync(~0u, flag); }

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

template <tfan_dtype T> DEVICE_FN float low_of_pair(uint32_t pair) {
    return T == TFAN_BF16 ? __uint_as_float(pair << 16) : widen_f16((uint16_t)pair);
}

template <tfan_dtype T> DEVICE_FN float high_of_pair(uint32_t pair) {
    return low_of_pair<T>(pair >> 16);
}

DEVICE_FN float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }

/* Rounded to 12 bits, which gives half the error that the instruction may have. */
DEVICE_FN float fast_tanh(float x) {
    return isnan(x) ? x : __uint_as_float((__float_as_uint(tanhf(x)) + 0x800) & ~0xFFFu);
}

DEVICE_FN float fast_log2(float x) { return log2f(flushed(x)); }

DEVICE_FN uint32_t shared_address(const void *pointer) { return emulator::shared_address(pointer); }

DEVICE_FN float fast_exp2(float x) { return flushed_exp2(x); }
DEVICE_FN uint4 load_once(const uint4 *from) { return *from; }
DEVICE_FN void forget_origin(uint32_t *) {}
DEVICE_FN void prefetch_to_l2(const void *) {}
DEVICE_FN void prefetch_span_to_l2(const void *, uint32_t) {}
DEVICE_FN void *settled(void *address) { return address; }
DEVICE_FN void pdl_wait() { emulator::pdl_wait(); }
DEVICE_FN void pdl_launch_dependents() {}
DEVICE_FN uint8_t *block_shared_memory() { return emulator::dynamic_shared_memory(); }
