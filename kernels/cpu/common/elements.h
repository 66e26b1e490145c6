/* Runs of stored elements to and from fp32, and sums over them. They are inline so that each path
 * compiles them for its own instruction set, with the same results. */
#pragma once

#include <string.h>

#include "shared/formats.h"

enum { PARTS = 32 };

/* For functions whose constant arguments decide their loops, or which values stay in registers. */
#define SPECIALISED static inline __attribute__((always_inline))

/* fp32's exponent bias is 112 more than fp16's. */
#define F16_REBIAS (112u << 23)

static inline float widen_f16(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFFu;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00u ? 2 : 1) * F16_REBIAS;
    const uint32_t subnormal = f32_bits((float)(int32_t)magnitude * 0x1p-24f);
    return f32_from_bits((uint32_t)(half & 0x8000u) << 16 |
                         (magnitude < 0x400u ? subnormal : normal));
}

static inline uint16_t narrow_f16(float value) {
    const uint32_t bits = f32_bits(value), magnitude = bits & 0x7FFFFFFFu;
    /* Adding 0.5 lines fp16's subnormal step up with fp32's last bit, so the adder rounds. */
    const uint32_t subnormal = f32_bits(f32_from_bits(magnitude) + 0.5f) - f32_bits(0.5f);
    const uint32_t normal = (magnitude - F16_REBIAS + 0xFFFu + (magnitude >> 13 & 1)) >> 13;
    const uint32_t half = magnitude > 0x7F800000u           ? 0x7E00u
                          : magnitude >= f32_bits(65520.0f) ? 0x7C00u
                          : magnitude < f32_bits(0x1p-14f)  ? subnormal
                                                            : normal;
    return (uint16_t)((bits >> 16 & 0x8000u) | half);
}

static inline uint16_t narrow_bf16(float value) {
    const uint32_t bits = f32_bits(value);
    /* Masks keep the vector code in 32-bit lanes up to the last step. */
    const uint32_t is_nan = -(uint32_t)((int32_t)(bits & 0x7FFFFFFFu) > 0x7F800000);
    const uint32_t rounded = bits + 0x7FFFu + (bits >> 16 & 1);
    return (uint16_t)(((rounded & ~is_nan) | (0x7FC00000u & is_nan)) >> 16);
}

static inline void widen(float *restrict to, const void *restrict from, tfan_dtype dtype,
                         int64_t count) {
    const uint16_t *halves = from;
    if (dtype == TFAN_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
    } else if (dtype == TFAN_BF16) {
        for (int64_t i = 0; i < count; i++) to[i] = f32_from_bits((uint32_t)halves[i] << 16);
    } else {
        for (int64_t i = 0; i < count; i++) to[i] = widen_f16(halves[i]);
    }
}

/* Rounds to nearest, ties to even. Overflow gives infinity. */
static inline void narrow(void *restrict to, tfan_dtype dtype, const float *restrict from,
                          int64_t count) {
    uint16_t *halves = to;
    if (dtype == TFAN_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
    } else if (dtype == TFAN_BF16) {
        for (int64_t i = 0; i < count; i++) halves[i] = narrow_bf16(from[i]);
    } else {
        for (int64_t i = 0; i < count; i++) halves[i] = narrow_f16(from[i]);
    }
}

static inline float add_parts(float part[PARTS]) {
    for (int j = 0; j < 16; j++) part[j] += part[j + 16];
    for (int j = 0; j < 8; j++) part[j] += part[j + 8];
    for (int j = 0; j < 4; j++) part[j] += part[j + 4];
    return (part[0] + part[2]) + (part[1] + part[3]);
}

/* Summed in interleaved parts, which vectorises and keeps the rounding error down. */
static inline float dot(const float *a, const float *b, int64_t count) {
    float part[PARTS] = {0};
    int64_t i = 0;
    for (; i + PARTS <= count; i += PARTS)
        for (int j = 0; j < PARTS; j++) part[j] += a[i + j] * b[i + j];
    for (int j = 0; i + j < count; j++) part[j] += a[i + j] * b[i + j];
    return add_parts(part);
}

static inline float total(const float *a, int64_t count) {
    float part[PARTS] = {0};
    int64_t i = 0;
    for (; i + PARTS <= count; i += PARTS)
        for (int j = 0; j < PARTS; j++) part[j] += a[i + j];
    for (int j = 0; i + j < count; j++) part[j] += a[i + j];
    return add_parts(part);
}

/* From a float's bits to an integer that compares as the float does, and back. */
static inline int32_t in_order(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

/* The largest of `so_far` and `a`. A NaN in `a` is passed over. */
static inline float maximum_of(const float *a, int64_t count, float so_far) {
    /* Compilers reorder a maximum of integers, and not one of floats. */
    int32_t largest = in_order((int32_t)f32_bits(so_far));
    for (int64_t i = 0; i < count; i++) {
        const int32_t key = in_order((int32_t)f32_bits(a[i] > so_far ? a[i] : so_far));
        largest = key > largest ? key : largest;
    }
    return f32_from_bits((uint32_t)in_order(largest));
}
