/* The bits of FP8, E2M1 and E8M0, and the rules for scales: the same on every device. */
#pragma once

#include <math.h>
#include <string.h>

#include "common.h"
#include "turbofan/quantize.h"

#define F32_SIGN 0x80000000u
#define F32_INFINITY 0x7F800000u
#define F32_NAN 0x7FC00000u

SHARED_FN uint32_t f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SHARED_FN float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* For exponents from -126 to 127. */
SHARED_FN float power_of_two(int exponent) {
    return f32_from_bits((uint32_t)(exponent + 127) << 23);
}

/* These order magnitudes as integers, with NaN above infinity, so a maximum of them hides neither.
 */
SHARED_FN uint32_t magnitude_bits(float value) { return f32_bits(value) & ~F32_SIGN; }

SHARED_FN bool is_finite_f32(float value) { return magnitude_bits(value) < F32_INFINITY; }

/* ---- FP8 ----
 *
 * The FNUZ forms have a bias that is one greater, no infinity and no -0, whose code is their NaN.
 */

enum { FP8_BLOCK = 128 }; /* the elements of a row that share a scale, in blocks and tiles */

SHARED_FN bool fp8_is_fnuz(tfan_format format) {
    return format == TFAN_E4M3_FNUZ || format == TFAN_E5M2_FNUZ;
}

SHARED_FN int fp8_mantissa_bits(tfan_format format) {
    return format == TFAN_E4M3 || format == TFAN_E4M3_FNUZ ? 3 : 2;
}

SHARED_FN int fp8_bias(tfan_format format) {
    return (fp8_mantissa_bits(format) == 3 ? 7 : 15) + fp8_is_fnuz(format);
}

SHARED_FN float fp8_largest(tfan_format format) {
    return format == TFAN_E4M3 ? 448.0f : format == TFAN_E4M3_FNUZ ? 240.0f : 57344.0f;
}

/* Rounds to nearest, ties to even, and saturates. */
SHARED_FN uint8_t fp8_encode(tfan_format format, float value) {
    const int dropped = 23 - fp8_mantissa_bits(format), bias = fp8_bias(format);
    const uint32_t magnitude = magnitude_bits(value), largest = f32_bits(fp8_largest(format));
    const uint32_t clamped = magnitude < largest ? magnitude : largest;
    const uint32_t least_normal = f32_bits(power_of_two(1 - bias));
    /* This addend's last bit is worth one subnormal step, so the adder rounds. */
    const float rounder = power_of_two(1 - bias + dropped);
    const uint32_t subnormal = f32_bits(f32_from_bits(clamped) + rounder) - f32_bits(rounder);
    const uint32_t below_half = (1u << (dropped - 1)) - 1, is_odd = clamped >> dropped & 1;
    const uint32_t normal = (clamped - ((127u - bias) << 23) + below_half + is_odd) >> dropped;
    /* A mask, since compilers make no vector code of an addition that only one branch needs. */
    const uint32_t is_subnormal = -(uint32_t)(clamped < least_normal);
    const uint32_t code = (subnormal & is_subnormal) | (normal & ~is_subnormal);
    const uint32_t sign = fp8_is_fnuz(format) && code == 0 ? 0 : f32_bits(value) >> 24 & 0x80;
    const uint32_t nan = fp8_is_fnuz(format) ? 0x80 : 0x7F;
    return (uint8_t)(magnitude > F32_INFINITY ? nan : sign | code);
}

SHARED_FN float fp8_decode(tfan_format format, uint8_t code) {
    const uint32_t magnitude = code & 0x7Fu, sign = (uint32_t)code << 24 & F32_SIGN;
    const uint32_t fields = sign | magnitude << (23 - fp8_mantissa_bits(format));
    const float value = f32_from_bits(fields) * power_of_two(127 - fp8_bias(format));
    if (fp8_is_fnuz(format)) return code == 0x80 ? NAN : value;
    if (format == TFAN_E4M3) return magnitude == 0x7F ? NAN : value;
    return magnitude >= 0x7C ? f32_from_bits(fields | F32_INFINITY) : value;
}

#define SMALLEST_AMAX 1e-10f

/* Any other stands for an unknown one. */
SHARED_FN bool is_usable_amax(float amax) { return amax > 0 && is_finite_f32(amax); }

SHARED_FN float fp8_scale(tfan_format format, float amax) {
    const float scale = (amax > SMALLEST_AMAX ? amax : SMALLEST_AMAX) / fp8_largest(format);
    return is_finite_f32(amax) ? scale : f32_from_bits(F32_NAN);
}

/* x / scale, from reciprocal = 1 / scale, by one correction with the estimate's exact error. It
 * rounds to the FP8 code that a division would, which tests/c/quantize.c proves. `scale` is an
 * fp8_scale(), and x / scale does not overflow. The signs are placed so that -0 stays -0. */
SHARED_FN float quotient(float x, float scale, float reciprocal) {
    const float estimate = x * reciprocal;
    const float excess = fmaf(estimate, scale, -x);
    return fmaf(excess, -reciprocal, estimate);
}

/* ---- MXFP4 ---- */

enum { MX_BLOCK = 32, HADAMARD_SIZE = 16, E8M0_NAN = 255 };

SHARED_FN uint8_t e8m0_scale(tfan_scale_rule rule, float amax) {
    /* Carries into the exponent from a significand of 1.75, or from one above 1.5. */
    const uint32_t nudge = rule == TFAN_SCALE_EVEN   ? 0x200000
                           : rule == TFAN_SCALE_CEIL ? 0x3FFFFF
                                                     : 0;
    const uint32_t exponent = (f32_bits(amax) + nudge) >> 23;
    return (uint8_t)(!is_finite_f32(amax) ? (uint32_t)E8M0_NAN : exponent > 2 ? exponent - 2 : 0);
}

SHARED_FN float e8m0_decode(uint8_t code) {
    return code == E8M0_NAN ? NAN : code == 0 ? 0x1p-127f : power_of_two(code - 127);
}

/* For the codes that e8m0_scale() gives to a finite amax. */
SHARED_FN float e8m0_reciprocal(uint8_t code) { return power_of_two(127 - code); }

/* Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign. Ties go to the even code. */
SHARED_FN uint8_t e2m1_encode(float value) {
    const float size = fabsf(value);
    const int code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                     (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
    return (uint8_t)((f32_bits(value) >> 28 & 8) | (uint32_t)code);
}

/* Takes the larger neighbour when the way to it that `value` has come, plus (draw + 0.5) / 256,
 * reaches 1. For a uniform draw, the chance of that is this fraction to the nearest 1 / 256. */
SHARED_FN uint8_t e2m1_encode_stochastic(float value, uint8_t draw) {
    const float size = fabsf(value);
    /* The code with nine bits of fraction. From 1 on, fp32's own fields hold it. */
    const uint32_t place =
        size < 1 ? (uint32_t)(int32_t)(size * 1024) : (f32_bits(size) >> 13) - (126u << 10);
    const uint32_t code = (place + 2u * draw + 1) >> 9;
    return (uint8_t)((f32_bits(value) >> 28 & 8) | (code < 7 ? code : 7));
}

/* Of the low four bits. */
SHARED_FN float e2m1_decode(uint32_t code) {
    return f32_from_bits((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
}

/* The butterflies of tfan_quantized's `hadamard`, on values that are already divided by 4. */
SHARED_FN void hadamard_stage(float *values, int distance) {
    for (int pair = 0; pair < HADAMARD_SIZE / 2; pair++) {
        const int i = pair / distance * 2 * distance + pair % distance;
        const float first = values[i], second = values[i + distance];
        values[i] = first + second;
        values[i + distance] = first - second;
    }
}

SHARED_FN void hadamard_butterflies(float *values) {
    hadamard_stage(values, 1);
    hadamard_stage(values, 2);
    hadamard_stage(values, 4);
    hadamard_stage(values, 8);
}
