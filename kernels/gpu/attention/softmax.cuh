/* Online softmax over a thread's rows of a strip of scores, in base 2. */
#pragma once

#include <float.h>
#include <math.h>

#include "gpu/common/strip.cuh"
#include "gpu/ptx/math.cuh"
#include "shared/attention.h"

/* A row's weights so far are 2^(score * scale_log2 - shift), and `sum` is this thread's share of
 * their total. */
typedef struct {
    float shift[LANE_ROWS], sum[LANE_ROWS];
} running_softmax;

/* The shift follows the row's maximum only once that is this far ahead, so weights stay below 256
 * and most steps need not rescale the output. */
static constexpr float SHIFT_SLACK = 8;

/* Beyond this a float's spacing reaches 1/2. A fused multiply-add would then leave the largest
 * score a visible distance from its own rounded value, the shift, and its weight could overflow. */
static constexpr float COARSE_SHIFT = 0x1p22f;

DEVICE_FN running_softmax softmax_begin() {
    running_softmax state = {};
    for (float &shift : state.shift) shift = -FLT_MAX;
    return state;
}

DEVICE_FN float largest_shift(const running_softmax *state) {
    return fmaxf(fabsf(state->shift[0]), fabsf(state->shift[LOWER_ROW]));
}

/* Replaces scores by weights. Returns whether the warp's earlier output must be multiplied by
 * `decay`, which is set only then. A step that MUST_MOVE, as the first does, allows no slack. */
template <bool MUST_MOVE, int COUNT>
DEVICE_FN bool softmax_step(running_softmax *state, float (&scores)[COUNT], float scale_log2,
                            float (&decay)[LANE_ROWS]) {
    /* Two chains for each row, so that they hide each other's latency. */
    constexpr int CHAINS = 2 * LANE_ROWS;
    float top[CHAINS], peak[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        top[i % CHAINS] = i < CHAINS ? scores[i] : fmaxf(top[i % CHAINS], scores[i]);
#pragma unroll
    for (int half = 0; half < LANE_ROWS; half++)
        peak[half] = __fmul_rn(fmaxf(top[2 * half], top[2 * half + 1]), scale_log2);

    /* In most steps no row moves, and lanes need not even exchange their maxima. */
    const bool some_row_moves =
        MUST_MOVE ||
        any_lane(fmaxf(peak[0] - state->shift[0], peak[LOWER_ROW] - state->shift[LOWER_ROW]) >
                 (largest_shift(state) > COARSE_SHIFT ? -INFINITY : SHIFT_SLACK));
    if (some_row_moves) {
#pragma unroll
        for (int half = 0; half < LANE_ROWS; half++) {
            const float row_peak = row_max(peak[half]), earlier = state->shift[half];
            if (row_peak - earlier > (MUST_MOVE ? 0 : SHIFT_SLACK)) state->shift[half] = row_peak;
            decay[half] = fast_exp2(earlier - state->shift[half]);
            state->sum[half] *= decay[half];
        }
        if (any_lane(largest_shift(state) > COARSE_SHIFT)) {
            scale_rows(scores, scale_log2, scale_log2);
            scale_log2 = 1;
        }
    }
    float added[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const int half = register_half(i);
        scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -state->shift[half]));
        added[half] = i == 2 * half ? scores[i] : added[half] + scores[i];
    }
#pragma unroll
    for (int half = 0; half < LANE_ROWS; half++) state->sum[half] += added[half];
    return some_row_moves;
}

/* A step may take trial weights, by the shift so far and with no search for their maximum, if it
 * keeps its scores. It starts over if a thread's weights of a row add up to more than this. A
 * larger limit would cost accuracy: a weight that dominates its row rounds exactly only as 1. */
static constexpr float MOST_ADDED = 1 << (int)SHIFT_SLACK;

/* The trial weight of register i. It joins `added`, which its row's first sets. */
DEVICE_FN float trial_weight(const running_softmax *state, int i, float score, float scale_log2,
                             float (&added)[LANE_ROWS]) {
    const int half = register_half(i);
    const float weight = fast_exp2(fmaf(score, scale_log2, -state->shift[half]));
    added[half] = i == 2 * half ? weight : added[half] + weight;
    return weight;
}

/* Returns whether the warp's trial weights stand. */
DEVICE_FN bool keep_trial(running_softmax *state, const float (&added)[LANE_ROWS]) {
    if (any_lane(fmaxf(added[0], added[LOWER_ROW]) > MOST_ADDED ||
                 largest_shift(state) > COARSE_SHIFT))
        return false;
#pragma unroll
    for (int half = 0; half < LANE_ROWS; half++) state->sum[half] += added[half];
    return true;
}

/* Adds a logit that has no value to a row's whole sum. Returns the decay of the other weights. */
DEVICE_FN float add_sink(float *sum, float *shift, float logit) {
    const float top = fmaxf(*shift, logit);
    const float decay = fast_exp2(*shift - top);
    *sum = fmaf(*sum, decay, fast_exp2(logit - top));
    *shift = top;
    return decay;
}

/* Ends a row, whose `sink` is in base 2. Returns the factor for its output. */
DEVICE_FN float softmax_end(const running_softmax *state, int half, float sink, float gain,
                            bool is_real, float *lse) {
    float sum = row_sum(state->sum[half]), shift = state->shift[half];
    gain *= add_sink(&sum, &shift, sink);
    if (!is_real) sum = 0;
    *lse = (shift + fast_log2(sum)) * LN_2;
    return sum == 0 ? 0 : gain * fast_reciprocal(sum);
}
