#include "elements.h"

#include <string.h>

enum { PARTS = 8 };

/* fp32's exponent bias is 112 more than fp16's. */
#define F16_REBIAS (112u << 23)

typedef union {
    float value;
    uint32_t bits;
} word;

static inline float float_of(uint32_t bits) { return (word){.bits = bits}.value; }
static inline uint32_t bits_of(float value) { return (word){.value = value}.bits; }

static inline float widen_f16(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFFu;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00u ? 2 : 1) * F16_REBIAS;
    const uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of((uint32_t)(half & 0x8000u) << 16 | (magnitude < 0x400u ? subnormal : normal));
}

static inline uint16_t narrow_f16(float value) {
    const uint32_t bits = bits_of(value), magnitude = bits & 0x7FFFFFFFu;
    /* Adding 0.5 lines fp16's subnormal step up with fp32's last bit, so the adder rounds. */
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    const uint32_t normal = (magnitude - F16_REBIAS + 0xFFFu + (magnitude >> 13 & 1)) >> 13;
    const uint32_t half = magnitude > 0x7F800000u          ? 0x7E00u
                          : magnitude >= bits_of(65520.0f) ? 0x7C00u
                          : magnitude < bits_of(0x1p-14f)  ? subnormal
                                                           : normal;
    return (uint16_t)((bits >> 16 & 0x8000u) | half);
}

static inline uint16_t narrow_bf16(float value) {
    const uint32_t bits = bits_of(value);
    const bool is_nan = (bits & 0x7FFFFFFFu) > 0x7F800000u;
    return (uint16_t)(is_nan ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16);
}

void widen(float *restrict to, const void *restrict from, tfan_dtype dtype, int64_t count) {
    const uint16_t *halves = from;
    if (dtype == TFAN_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
    } else if (dtype == TFAN_BF16) {
        for (int64_t i = 0; i < count; i++) to[i] = float_of((uint32_t)halves[i] << 16);
    } else {
        for (int64_t i = 0; i < count; i++) to[i] = widen_f16(halves[i]);
    }
}

void narrow(void *restrict to, tfan_dtype dtype, const float *restrict from, int64_t count) {
    uint16_t *halves = to;
    if (dtype == TFAN_F32) {
        memcpy(to, from, (size_t)count * sizeof(float));
    } else if (dtype == TFAN_BF16) {
        for (int64_t i = 0; i < count; i++) halves[i] = narrow_bf16(from[i]);
    } else {
        for (int64_t i = 0; i < count; i++) halves[i] = narrow_f16(from[i]);
    }
}

static inline float add_parts(const float part[PARTS]) {
    return ((part[0] + part[4]) + (part[1] + part[5])) +
           ((part[2] + part[6]) + (part[3] + part[7]));
}

float dot(const float *a, const float *b, int64_t count) {
    float part[PARTS] = {0};
    int64_t i = 0;
    for (; i + PARTS <= count; i += PARTS)
        for (int j = 0; j < PARTS; j++) part[j] += a[i + j] * b[i + j];
    for (int j = 0; i + j < count; j++) part[j] += a[i + j] * b[i + j];
    return add_parts(part);
}

float total(const float *a, int64_t count) {
    float part[PARTS] = {0};
    int64_t i = 0;
    for (; i + PARTS <= count; i += PARTS)
        for (int j = 0; j < PARTS; j++) part[j] += a[i + j];
    for (int j = 0; i + j < count; j++) part[j] += a[i + j];
    return add_parts(part);
}
