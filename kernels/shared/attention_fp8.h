/* How FP8 attention rounds q, k and v, on every device.
 *
 * A block is 64 real rows of one head, counted from its sequence's start, by the whole head dim.
 * Its scale is 2^e, for the smallest e from -64 on with amax <= 448 * 2^e. An element becomes the
 * scale times the E4M3 value nearest to element / scale, ties to even. Since the scale is a power
 * of two, that product is exact in the element's own dtype. */
#pragma once

#include "formats.h"
#include "turbofan/attention.h"

enum { ATTN_FP8_BLOCK_ROWS = 64, ATTN_FP8_LEAST_EXPONENT = -64 };

/* For a block with a NaN or an infinity, `scale` and `inverse` are NaN. */
typedef struct {
    float scale, inverse;
    float limit; /* the largest E4M3 value whose product with the scale fits the dtype */
} attn_fp8_scale;

/* `amax_bits` is the largest magnitude_bits() in the block. */
SHARED_FN attn_fp8_scale attn_fp8_scale_of(uint32_t amax_bits, tfan_dtype dtype) {
    /* 448 is 1.75 * 2^8, and the addition carries when the significand is above 1.75. */
    const int needed = (int)((amax_bits + 0x1FFFFFu) >> 23) - 127 - 8;
    const int exponent = needed < ATTN_FP8_LEAST_EXPONENT ? ATTN_FP8_LEAST_EXPONENT : needed;
    const bool is_finite = amax_bits < F32_INFINITY;
    /* At the dtype's last exponent, 256 times the scale would overflow. */
    const attn_fp8_scale s = {is_finite ? power_of_two(exponent) : NAN,
                              is_finite ? power_of_two(-exponent) : NAN,
                              exponent == (dtype == TFAN_F16 ? 8 : 120) ? 240.0f : 448.0f};
    return s;
}

/* What is to be rounded to E4M3. */
SHARED_FN float attn_fp8_scaled(float x, attn_fp8_scale s) {
    const float scaled = x * s.inverse;
    return fabsf(scaled) > s.limit ? copysignf(s.limit, scaled) : scaled;
}

/* x after the round trip through E4M3. A NaN comes back by way of the scale. */
SHARED_FN float attn_fp8_rounded(float x, attn_fp8_scale s) {
    const float size = fabsf(x * s.inverse), magnitude = size < s.limit ? size : s.limit;
    /* Adding 2^20 times the leading bit leaves three bits after it, so the adder rounds. Below
     * 2^-6 the step stays the same. */
    const float leading = f32_from_bits(f32_bits(magnitude) & F32_INFINITY);
    const float rounder = (leading > 0x1p-6f ? leading : 0x1p-6f) * 0x1p20f;
    return copysignf((magnitude + rounder) - rounder, x) * s.scale;
}

/* One of q, k and v, and where its rounded copy goes. */
typedef struct {
    tfan_attn_tensor from, to;
    tfan_attn_sequences sequences;
    int rows, heads, dim;
} attn_fp8_operand;

/* `index` is 0 for q, 1 for k and 2 for v. */
SHARED_FN attn_fp8_operand attn_fp8_operand_of(const tfan_attn_params *p,
                                               const tfan_attn_tensor rounded[3], int index) {
    const tfan_attn_tensor inputs[] = {p->q, p->k, p->v};
    const attn_fp8_operand operand = {inputs[index],
                                      rounded[index],
                                      index == 0 ? p->queries : p->keys,
                                      (int)(index == 0 ? p->seq_q : p->seq_k),
                                      (int)(index == 0 ? p->heads : p->kv_heads),
                                      (int)(index == 2 ? p->dim_v : p->dim)};
    return operand;
}
