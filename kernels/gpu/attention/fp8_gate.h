/* Whether FP8 tensor cores can serve a call, which only the device knows. The launcher starts the
 * kernels of both routes, and those of the one that is not taken leave at once. */
#pragma once

#include "shared/attention_fp8.h"

/* The extremes of one key head and its queries, over all sequences. Each is a maximum of
 * magnitude_bits() that starts as 0, and so is NaN if any element was. */
typedef struct __attribute__((aligned(16))) {
    uint32_t squared_length[2];    /* of a row of q, and of k */
    uint32_t scale, inverse_scale; /* of a block of v */
} fp8_extremes;

typedef struct {
    fp8_extremes *heads; /* NULL, with a count of 0, in a gate that is always open */
    int count;
    float scale;      /* the softmax's */
    bool is_fallback; /* open only if some head does not fit, and otherwise only if all do */
} fp8_gate;

/* FP8 tensor cores cut each term of a score at 2^-13 of the largest partial sum, and
 * scale * |q| * |k| bounds those. Up to FP8_MOST_SCORE, that costs about as much as rounding the
 * weights does.
 *
 * Weights carry v's scales, and those of two blocks share E4M3's range. A ratio of FP8_MOST_RATIO
 * leaves the smaller block's peak at least 2^5 times the least E4M3 value. */
enum { FP8_MOST_SCORE = 64, FP8_MOST_RATIO = 64 };

SHARED_FN bool fits_fp8_cores(fp8_extremes head, float scale) {
    const float squared_bound = (f32_from_bits(head.squared_length[0]) * scale) *
                                (f32_from_bits(head.squared_length[1]) * scale);
    return squared_bound <= FP8_MOST_SCORE * FP8_MOST_SCORE &&
           f32_from_bits(head.scale) * f32_from_bits(head.inverse_scale) <= FP8_MOST_RATIO;
}
