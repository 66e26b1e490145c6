/* Online softmax over a thread's two rows of a score accumulator, in base 2. */
#pragma once

#include <float.h>

#include "fragment.cuh"

/* A row's weights so far are 2^(score * scale_log2 - shift), and `sum` is this thread's share of
 * their total. */
typedef struct {
    float shift[2], sum[2];
} running_softmax;

/* The shift follows the row's maximum only once that is this far ahead, so weights stay below 256
 * and most steps need not rescale the output. */
static constexpr float SHIFT_SLACK = 8;

/* Beyond this a float's spacing reaches 1/2. A fused multiply-add would then leave the largest
 * score a visible distance from its own rounded value, the shift, and its weight could overflow. */
static constexpr float COARSE_SHIFT = 0x1p22f;

DEVICE_FN running_softmax softmax_begin() { return {{-FLT_MAX, -FLT_MAX}, {0, 0}}; }

DEVICE_FN float largest_shift(const running_softmax *state) {
    return fmaxf(fabsf(state->shift[0]), fabsf(state->shift[1]));
}

/* Replaces scores by weights. Returns whether the warp's earlier output must be multiplied by
 * `decay`, which is set only then. */
template <bool IS_FIRST, int COUNT>
DEVICE_FN bool softmax_step(running_softmax *state, float (&scores)[COUNT], float scale_log2,
                            float (&decay)[2]) {
    /* Two chains for each row, so that they hide each other's latency. */
    float top[4], peak[2];
#pragma unroll
    for (int i = 0; i < COUNT; i++) top[i % 4] = i < 4 ? scores[i] : fmaxf(top[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; half++)
        peak[half] = __fmul_rn(fmaxf(top[2 * half], top[2 * half + 1]), scale_log2);

    /* In most steps no row moves, and lanes need not even exchange their maxima. */
    const bool some_row_moves =
        IS_FIRST ||
        __any_sync(~0u, fmaxf(peak[0] - state->shift[0], peak[1] - state->shift[1]) >
                            (largest_shift(state) > COARSE_SHIFT ? -INFINITY : SHIFT_SLACK));
    if (some_row_moves) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float row_peak = row_max(peak[half]), earlier = state->shift[half];
            if (row_peak - earlier > SHIFT_SLACK) state->shift[half] = row_peak;
            decay[half] = fast_exp2(earlier - state->shift[half]);
            state->sum[half] *= decay[half];
        }
        if (__any_sync(~0u, largest_shift(state) > COARSE_SHIFT)) {
            scale_rows(scores, scale_log2, scale_log2);
            scale_log2 = 1;
        }
    }
    float added[2];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const int half = register_half(i);
        scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -state->shift[half]));
        added[half] = i == 2 * half ? scores[i] : added[half] + scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; half++) state->sum[half] += added[half];
    return some_row_moves;
}

/* Adds a logit that has no value to a row's whole sum. Returns the decay of the other weights. */
DEVICE_FN float add_sink(float *sum, float *shift, float logit) {
    const float top = fmaxf(*shift, logit);
    const float decay = fast_exp2(*shift - top);
    *sum = fmaf(*sum, decay, fast_exp2(logit - top));
    *shift = top;
    return decay;
}
