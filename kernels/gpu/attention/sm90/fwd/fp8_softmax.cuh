/* Online softmax over a tile of FP8 scores, whose two blocks of 64 keys have scales of their own.
 *
 * Each weight takes its value's scale along, so that the product with V needs no other:
 *
 *     P = 2^(score * factor + value_exponent - shift)        sum += P / 2^value_exponent
 *
 * E4M3 ends at 2^-9, and many keys below that can hold much of a row. So the shift follows each
 * tile's own peak, down as well as up, and keeps a row's largest P there between 2^2 and 2^8.5.
 * fp8_gate.h keeps scores small, so the rounding of that exponent does not matter. */
#pragma once

#include "gpu/attention/softmax.cuh"
#include "gpu/sm90/pingpong.cuh"

static constexpr float FP8_FRESH_PEAK = 7, FP8_HIGHEST_PEAK = 8.5f;

/* A fall ends midway, so that the next tile is unlikely to move the shift again. */
static constexpr float FP8_LOWEST_PEAK = 2, FP8_FALLEN_PEAK = 5;

/* How far a shift may lie below its highest. What is lost there, in 2^29 keys, is 2^-12 of the row;
 * and the sums, which grow by as much, still fit. */
static constexpr float FP8_DEEPEST_FALL = 24;

/* A turn ends well before its last exponential, since handing it over takes time. */
enum { FP8_SCORES = FP8_TILE_ROWS / 2, TURN_ENDS_AFTER = FP8_SCORES / 2 + 3 };

DEVICE_FN int register_block(int i) { return i / (FP8_SCORES / 2); }

DEVICE_FN float of_block(uint32_t pair, int block) {
    return block ? high_of_pair<TFAN_BF16>(pair) : low_of_pair<TFAN_BF16>(pair);
}

/* A bit for each row in which all four lanes say so. */
DEVICE_FN lane_set rows_with(bool flag) {
    lane_set lanes = lanes_with(flag);
    lanes &= lanes >> 1;
    return lanes & lanes >> 2 & 0x11111111u;
}

/* Replaces scores by weights. `keys` has the factors as its scales. `room` is how much further each
 * shift may fall, as a pair of fp16, for want of registers. Returns whether the warp's earlier
 * output must be multiplied by `decay`, which is set only then, and is above 1 after a fall. */
template <bool IS_FIRST, bool PINGPONG>
DEVICE_FN bool fp8_softmax_step(running_softmax *state, uint32_t *room, float (&scores)[FP8_SCORES],
                                fp8_scales keys, float (&decay)[2], pingpong turns) {
    const float *factor = keys.scale, exponent[2] = {of_block(keys.value_exponents, 0),
                                                     of_block(keys.value_exponents, 1)};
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
    bool some_row_moves = true;
    if (!IS_FIRST) {
        const float above[2] = {peak[0] - state->shift[0], peak[1] - state->shift[1]};
        const lane_set falling = rows_with((above[0] < FP8_LOWEST_PEAK) & ((uint16_t)*room != 0)) |
                                 rows_with((above[1] < FP8_LOWEST_PEAK) & (*room > 0xFFFFu));
        some_row_moves = any_lane((falling != 0) | (fmaxf(above[0], above[1]) > FP8_HIGHEST_PEAK));
    }
    if (some_row_moves) {
        float rooms[2] = {low_of_pair<TFAN_F16>(*room), high_of_pair<TFAN_F16>(*room)};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float row_peak = row_max(peak[half]), earlier = state->shift[half];
            /* A fall that is not due has no room. */
            const float fall = !IS_FIRST && row_peak - earlier < FP8_LOWEST_PEAK ? rooms[half] : 0;
            const float fallen = fminf(fmaxf(row_peak - FP8_FALLEN_PEAK, earlier - fall), earlier);
            state->shift[half] =
                row_peak - earlier > FP8_HIGHEST_PEAK ? row_peak - FP8_FRESH_PEAK : fallen;
            rooms[half] =
                fminf(fmaxf(rooms[half] + (state->shift[half] - earlier), 0), FP8_DEEPEST_FALL);
            decay[half] = fast_exp2(earlier - state->shift[half]);
            state->sum[half] *= decay[half];
        }
        if (!IS_FIRST) *room = pack_pair<TFAN_F16>(rooms[0], rooms[1]);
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
            state->sum[half] = fmaf(added[half], fast_exp2(-of_block(keys.value_exponents, block)),
                                    state->sum[half]);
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
