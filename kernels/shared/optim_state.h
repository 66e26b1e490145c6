/* The formats of the optimiser's state, for every device. */
#pragma once

#include <math.h>

#include "formats.h"
#include "philox.h"
#include "turbofan/optim.h"

/* Remainders have bf16's size. */
SHARED_FN tfan_dtype stored_dtype(tfan_state_format format) {
    return format == TFAN_STATE_REMAINDER ? TFAN_BF16 : (tfan_dtype)format;
}

/* Its elements from `first` on, which begins a group. */
SHARED_FN tfan_state state_from(tfan_state state, int64_t first) {
    state.data = element_at(state.data, stored_dtype(state.format), first);
    if (state.format == TFAN_STATE_SCALED_F16) state.scales += first / TFAN_STATE_GROUP;
    return state;
}

/* ---- Stochastic rounding ----
 *
 * To nearest, bf16 loses every change below 2^-9 to 2^-8 of a value, so a second moment with a
 * beta2 of 0.999 could never fall. The random bits do not depend on an element's position, so
 * replicas stay equal and a run has the same bits however its parameters are sharded. */

/* The words of rounding_keys(). */
enum { WEIGHT_KEY, M_KEY, V_KEY };

SHARED_FN random_words rounding_keys(float step) { return philox(0, f32_bits(step), 0); }

/* The low bits of an fp32 value that its format has no place for. */
SHARED_FN uint32_t dropped_bits(tfan_state_format format) {
    return format == TFAN_STATE_BF16 ? 0xFFFFu : format == TFAN_STATE_SCALED_F16 ? 0x1FFFu : 0;
}

/* The hash is MurmurHash3's finaliser. What could become infinite is left as it is. */
SHARED_FN float rounded_stochastically(float value, uint32_t dropped, uint32_t key) {
    uint32_t hash = f32_bits(value) ^ key;
    hash = (hash ^ hash >> 16) * 0x85EBCA6Bu;
    hash = (hash ^ hash >> 13) * 0xC2B2AE35u;
    const uint32_t bits = (f32_bits(value) + (hash >> 16 & dropped)) & ~dropped;
    return fabsf(value) < 0x1.FEp127f ? f32_from_bits(bits) : value;
}

/* ---- Scaled fp16 ---- */

SHARED_FN uint32_t finite_magnitude(float value) {
    return is_finite_f32(value) ? magnitude_bits(value) : 0;
}

/* Of a group's scale, from its largest finite_magnitude(). */
SHARED_FN int scale_exponent(uint32_t largest) {
    const int exponent = (int)(largest >> 23) - 127 - 14;
    return exponent < -126 ? -126 : exponent;
}

/* A second moment of 0 beside a first that is not would make a step of m / eps. */
SHARED_FN float scaled_for_f16(float value, int exponent) {
    const float scaled = value * power_of_two(-exponent);
    return value != 0.0f && fabsf(scaled) < 0x1p-24f ? copysignf(0x1p-24f, value) : scaled;
}

/* ---- Remainders. `rounded` is the widened parameter. ---- */

/* The parameter for a weight. */
SHARED_FN float rounded_away(float weight) {
    const bool is_nan = magnitude_bits(weight) > F32_INFINITY;
    return f32_from_bits(is_nan ? F32_NAN : (f32_bits(weight) + 0x8000u) & 0xFFFF0000u);
}

/* A parameter that was rounded to even may lie one unit too far below its weight. */
SHARED_FN uint16_t remainder_of(float weight, float rounded) {
    return f32_bits(weight) - f32_bits(rounded) == 0x8000u ? 0x7FFFu : (uint16_t)f32_bits(weight);
}

/* Beside a parameter that was edited to 0 or infinity, the old remainder could make a NaN. */
SHARED_FN float with_remainder(float rounded, int16_t remainder) {
    const float weight = f32_from_bits(f32_bits(rounded) + (uint32_t)(int32_t)remainder);
    return magnitude_bits(weight) > F32_INFINITY ? rounded : weight;
}

SHARED_FN bool has_remainders(const tfan_copy_state_params *p) {
    return p->to.format == TFAN_STATE_REMAINDER || p->from.format == TFAN_STATE_REMAINDER;
}
