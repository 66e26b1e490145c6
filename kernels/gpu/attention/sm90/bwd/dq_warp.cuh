/* The backward's dQ warp: a spare warp that zeroes dq's scratch ahead of the heads being summed,
 * and rounds it behind them, while the tensor cores work. See dq_warp_args.
 *
 * Producers wait for zeros, so tiles to zero are taken from a counter: whoever has one is running.
 * Nobody waits for a rounded tile, so those go by strides, and finish does what is left. */
#pragma once

#include "shared.cuh"

template <BWD_TEMPLATE> DEVICE_FN bool has_dq_warp(const attn_bwd_args *a, const BWD_SHARED *) {
    return (KIND == KIND_PLAIN || KIND == KIND_CLUSTER) && a->dq_warp.tiles > 0;
}

/* This many threads each report that their additions from a key tile have landed. */
template <BWD_TEMPLATE>
constexpr int REPORTS_PER_KEY_TILE = DQ_ROUNDS(DIM) == 1 ? 2 : BWD_SHARED::BLOCKS * CONSUMER_WARPS;

DEVICE_FN int head_of(const attn_bwd_args *a, const bwd_work *work) {
    return (work->batch * a->division.kv_heads + work->kv_head) * a->division.splits + work->split;
}

DEVICE_FN void take_tile_to_zero(const dq_warp_args *w, dq_warp_state *state) {
    __syncwarp();
    if (elect_one()) state->to_zero = w->first_zeroed + atomicAdd(w->tiles_taken, 1);
    __syncwarp();
}

DEVICE_FN void set_tile_to_round(dq_warp_state *state, int tile) {
    __syncwarp();
    if (elect_one()) state->to_round = tile;
    __syncwarp();
}

template <int DIM> DEVICE_FN void zero_tile(const attn_bwd_args *a, int tile) {
    constexpr int FOURS = BWD_QUERY_TILE(DIM) * DIM / 4;
    float4 *zeros = (float4 *)a->dq_fragments + (int64_t)tile * FOURS + opaque_lane_index();
#pragma unroll 8
    for (int i = 0; i < FOURS; i += LANES) zeros[i] = make_float4(0, 0, 0, 0);
    __syncwarp();
    if (elect_one()) semaphore_post(&a->dq_warp.zeroed[(unsigned)tile / a->dq_warp.head_tiles]);
}

/* Each of a lane's loads gives it two columns in two rows, eight apart, so that the warp stores
 * whole lines. Returns where the next fragment goes. */
template <tfan_dtype T>
DEVICE_FN char *round_fragment(const dq_warp_args *w, const float4 *from, char *to, bool is_real) {
    constexpr int IN_FLIGHT = 3; /* all that there are registers for */
    float4 fours[8];
#pragma unroll
    for (int row = -IN_FLIGHT; row < 8; row++) {
        if (row >= 0) {
            const float4 four = fours[row];
            const uint32_t upper = pack_pair<T>(w->factor * four.x, w->factor * four.y),
                           lower = pack_pair<T>(w->factor * four.z, w->factor * four.w);
            if (is_real) *(uint32_t *)to = upper;
            to = (char *)opaque_address(to + w->eight_rows_on);
            if (is_real) *(uint32_t *)to = lower;
            to = (char *)opaque_address(to + (row < 7 ? w->seven_rows_back : w->one_row_on));
        }
        if (row + IN_FLIGHT < 8) fours[row + IN_FLIGHT] = __ldcs(from + 4 * (row + IN_FLIGHT));
    }
    return to;
}

/* A head's last tile is left to finish unless it is whole. */
template <tfan_dtype T, int DIM>
DEVICE_FN void round_tile(const attn_bwd_args *a, const dq_warp_state *state) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM), PANELS = DIM / PANEL,
                  STRIPS = QUERY_TILE / FRAGMENT_ROWS, FOURS = FRAGMENT_FLOATS / 4;
    const dq_warp_args *w = &a->dq_warp;
#pragma unroll 1
    for (unsigned done = 0; done < PANELS * STRIPS;) {
        const unsigned tile = state->to_round, flat_head = tile / a->query_tiles,
                       panel = done / STRIPS, lane = opaque_lane_index();
        const int row = (int)(tile % a->query_tiles) * QUERY_TILE,
                  column = (int)(panel * PANEL + 2 * lane);
        if (QUERY_TILE > a->batch.queries.rows - row) return;
        const float4 *from =
            (const float4 *)a->dq_fragments + (int64_t)tile * STRIPS * PANELS * FOURS;
        if (done == 0 && elect_one()) prefetch_bulk_to_l2(from, STRIPS * PANELS * FOURS * 16);
        from += panel * FOURS + lane / 4 * LANES + lane % 4;
        char *to = (char *)w->dq.data + 2 * (column + attn_offset(&w->dq, flat_head / w->heads, row,
                                                                  flat_head % w->heads));
#pragma unroll 1
        do {
            to = round_fragment<T>(w, from, to, column < w->dim);
            from = (const float4 *)opaque_address((void *)(from + PANELS * FOURS));
        } while (++done % STRIPS != 0);
    }
}

/* The whole warp has then seen what was written before the count. */
DEVICE_FN bool has_reached(const int *counter, int count) {
    const bool reached = uniform(ld_acquire(counter)) >= count;
    __syncwarp();
    return reached;
}

DEVICE_FN bool is_due_for_zeros(const attn_bwd_args *a, int tile) {
    const dq_warp_args *w = &a->dq_warp;
    return has_reached(a->schedule.units_taken,
                       first_unit_of(&a->schedule, (int)((unsigned)tile / w->head_tiles)) -
                           w->lead);
}

template <BWD_TEMPLATE> DEVICE_FN bool is_summed(const attn_bwd_args *a, int tile) {
    return has_reached(&a->dq_warp.summed[(unsigned)tile / a->dq_warp.head_tiles],
                       a->key_tiles * REPORTS_PER_KEY_TILE<DIM, KIND>);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void run_dq_warp(const attn_bwd_args *a, dq_warp_state *state) {
    const dq_warp_args *w = &a->dq_warp;
    take_tile_to_zero(w, state);
    set_tile_to_round(state, (int)blockIdx.x);
#pragma unroll 1
    while (state->to_zero < w->tiles || !uniform(state->is_ending)) {
        if (state->to_zero < w->tiles && is_due_for_zeros(a, state->to_zero)) {
            zero_tile<DIM>(a, state->to_zero);
            take_tile_to_zero(w, state);
        } else if (state->to_round < w->tiles && is_summed<DIM, KIND>(a, state->to_round)) {
            round_tile<T, DIM>(a, state);
            set_tile_to_round(state, state->to_round + (int)gridDim.x);
        } else {
            nanosleep<1000>();
        }
    }
    w->first_unrounded[blockIdx.x] = state->to_round;
}
