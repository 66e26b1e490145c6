/* Online softmax over a tile of FP8 scores, whose two blocks of 64 keys have scales of their own.
 *
 * Each weight takes its value's scale along, so that the product with V needs no other:
 *
 *     P = 2^(score * factor + value_exponent - shift)        sum += P * value_inverse
 *
 * The shift keeps the largest P of a row between 2^7 and 2^8.5, at the top of E4M3's range. */
#pragma once

#include "gpu/attention/softmax.cuh"
#include "gpu/sm90/pingpong.cuh"

static constexpr float FP8_FRESH_PEAK = 7, FP8_HIGHEST_PEAK = 8.5f;

/* Up to here, the rounding of the exponent's terms cannot lift a weight past 448. */
static constexpr float FP8_COARSE_SHIFT = 0x1p20f;

/* A turn ends well before its last exponential, since handing it over takes time. */
enum { FP8_SCORES = FP8_TILE_ROWS / 2, TURN_ENDS_AFTER = FP8_SCORES / 2 + 3 };

DEVICE_FN int register_block(int i) { return i / (FP8_SCORES / 2); }

DEVICE_FN bool has_coarse_shift(const running_softmax *state) {
    return largest_shift(state) > FP8_COARSE_SHIFT;
}

/* Replaces scores by weights. `keys` has the factors as its scales. Returns whether the warp's
 * earlier output must be multiplied by `decay`, which is set only then. */
template <bool IS_FIRST, bool PINGPONG>
DEVICE_FN bool fp8_softmax_step(running_softmax *state, float (&scores)[FP8_SCORES],
                                fp8_scales keys, float (&decay)[2], pingpong turns) {
    float *factor = keys.scale, *exponent = keys.value_exponent;
    float top[2][2], peak[2];
#pragma unroll
    for (int i = 0; i < FP8_SCORES; i++) {
        float *own = &top[register_block(i)][register_half(i)];
        *own = i % (FP8_SCORES / 2) == 2 * register_half(i) ? scores[i] : fmaxf(*own, scores[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
        peak[half] = fmaxf(fmaf(top[0][half], factor[0], exponent[0]),
                           fmaf(top[1][half], factor[1], exponent[1]));

    /* In most steps no row moves, and lanes need not even exchange their maxima. */
    const bool some_row_moves =
        IS_FIRST || __any_sync(~0u, fmaxf(peak[0] - state->shift[0], peak[1] - state->shift[1]) >
                                        (has_coarse_shift(state) ? -INFINITY : FP8_HIGHEST_PEAK));
    if (some_row_moves) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float row_peak = row_max(peak[half]), earlier = state->shift[half];
            if (row_peak - earlier > FP8_HIGHEST_PEAK)
                state->shift[half] = row_peak - FP8_FRESH_PEAK;
            decay[half] = fast_exp2(earlier - state->shift[half]);
            state->sum[half] *= decay[half];
        }
        if (__any_sync(~0u, has_coarse_shift(state))) {
#pragma unroll
            for (int i = 0; i < FP8_SCORES; i++)
                scores[i] = fmaf(scores[i], factor[register_block(i)], exponent[register_block(i)]);
            factor[0] = factor[1] = 1;
            exponent[0] = exponent[1] = 0;
        }
    }

#pragma unroll
    for (int i = 0; i < FP8_SCORES; i++)
        scores[i] = fmaf(scores[i], factor[register_block(i)],
                         exponent[register_block(i)] - state->shift[register_half(i)]);
    if (PINGPONG) {
        fence_registers(scores);
        pingpong_wait(turns);
        fence_registers(scores);
    }
    float added[2];
#pragma unroll
    for (int i = 0; i < FP8_SCORES; i++) {
        const int block = register_block(i), half = register_half(i), place = i % (FP8_SCORES / 2);
        scores[i] = fast_exp2(scores[i]);
        added[half] = place == 2 * half ? scores[i] : added[half] + scores[i];
        if (place == FP8_SCORES / 2 - 3 + 2 * half)
            state->sum[half] = fmaf(added[half], keys.value_inverse[block], state->sum[half]);
        if (PINGPONG && i == TURN_ENDS_AFTER)
            pingpong_pass(turns, (state->sum[0] + state->sum[1]) + (added[0] + added[1]));
    }
    return some_row_moves;
}

/* The left operand of an FP8 product wants four neighbouring keys from a thread, which has two
 * pairs. V's keys are stored in the order that this gives. */
DEVICE_FN void pack_fp8_weights(uint32_t (&quads)[FP8_SCORES / 4], const float (&p)[FP8_SCORES]) {
#pragma unroll
    for (int quad = 0; quad < FP8_SCORES / 4; quad++) {
        const int i = quad / 2 * 8 + quad % 2 * 2;
        quads[quad] = pack_fp8x4<TFAN_E4M3>(p[i], p[i + 1], p[i + 4], p[i + 5]);
    }
}
