/* Exponentials with no call and no branch, so that a loop over them becomes vector code. They are
 * within about a rounding step, down to the subnormal numbers, and keep NaN and infinity. */
#pragma once

#include "shared/formats.h"

/* Adding this rounds to an integer, and leaves that in the low bits. */
#define INTEGER_ROUNDER 0x1.8p23f

/* 2^n exp(r), for `biased` = n + INTEGER_ROUNDER, n from -152 to 130 and |r| < 0.35. There Taylor's
 * series up to r^7 is within a tenth of a rounding step. Each half of n is a normal float's. */
static inline float scaled_exponential(float biased, float r) {
    const float high = (1.0f / 24 + r * (1.0f / 120)) + r * r * (1.0f / 720 + r * (1.0f / 5040));
    const float series = 1 + (r + r * r * ((0.5f + r * (1.0f / 6)) + r * r * high));
    const uint32_t fields = f32_bits(biased) - f32_bits(INTEGER_ROUNDER) + 2 * 127;
    /* Some CPUs are slow to underflow, which every masked logit would. */
    const uint32_t second = biased < INTEGER_ROUNDER - 150 ? 0 : fields - fields / 2;
    return series * f32_from_bits(fields / 2 << 23) * f32_from_bits(second << 23);
}

static inline float within(float x, float least, float most) {
    const float raised = x < least ? least : x;
    return raised > most ? most : raised;
}

static inline float two_to_the(float x) {
    x = within(x, -152, 130);
    const float biased = x + INTEGER_ROUNDER;
    return scaled_exponential(biased, (x - (biased - INTEGER_ROUNDER)) * LN_2);
}

static inline float e_to_the(float x) {
    x = within(x, -105, 90);
    const float biased = x * LOG2_E + INTEGER_ROUNDER, n = biased - INTEGER_ROUNDER;
    /* ln 2 in two parts, the first so short that its product is exact. */
    return scaled_exponential(biased, x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f);
}
