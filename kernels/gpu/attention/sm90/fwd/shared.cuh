/* The forward's shared memory: what its producer hands to its consumers. */
#pragma once

#include "gpu/attention/sm90/loads.cuh"
#include "gpu/attention/sm90/schedule.cuh"

/* Published with each Q tile. Consumers know nothing else about it. */
typedef struct {
    int sequence, batch, head, split;
    int query; /* the tile's first, counted from the sequence's start */
    attn_span queries;
    attn_band band;
    /* Taken from last to first; last is -1 when no work is left. */
    int first_key_tile, last_key_tile;
    int64_t out_offset, lse_offset; /* of the first query */
    float sink;                     /* in base 2; -inf for none */
} fwd_work;

/* Published with each K tile of a general variant. */
typedef struct {
    int next_key_tile; /* -1 after the last */
    int reads_mask;
} fwd_step;

/* The template arguments that name a variant. */
#define FWD_TEMPLATE int DIM, int CONSUMERS, variant_kind KIND
#define FWD_SHARED fwd_shared<DIM, CONSUMERS, KIND>

template <FWD_TEMPLATE> struct fwd_shared {
    static constexpr bool GENERAL = KIND == KIND_GENERAL, FP8 = KIND == KIND_FP8;
    /* Consumers ping-pong at starting their products, unless the exponentials take as long as those
     * and only two consumers share them. They would then bunch up, so they ping-pong at those. */
    static constexpr bool PINGPONG_AT_EXP = FP8 && DIM == 128;
    static constexpr bool HAS_PARTIALS = KIND != KIND_PLAIN && CONSUMERS == 2;
    static constexpr int QUERY_TILE = 64 * CONSUMERS, KEY_TILE = DIM == 256 && !FP8 ? 64 : 128,
                         DIM_V = VALUE_DIM(DIM), WARPS = 4 * CONSUMERS, BYTES = FP8 ? 1 : 2,
                         STAGES = DIM == 64 || (FP8 && DIM == 128) ? 4 : 2;
    /* With several buffers, a Q tile is released after its output is written. A lone one is
     * released after its last scores, while its work is still needed, so it has more stages. */
    static constexpr int Q_BUFFERS = DIM > 128 ? 1 : DIM == 128 && GENERAL ? 2 : 3;
    static constexpr int Q_STAGES = Q_BUFFERS == 1 ? 4 : Q_BUFFERS;
    /* A warp stages its output in its rows of Q, else a panel at a time in room of its own. That is
     * also its promoted accumulator, where that is in memory (fp8_promotion.cuh). */
    static constexpr int OUT_BYTES =
        Q_BUFFERS > 1 && !FP8 ? 0 : FRAGMENT_ROWS * (FP8 && DIM == 256 ? 2 * DIM : PANEL_ROW_BYTES);
    static constexpr int BIAS_BYTES = GENERAL ? FRAGMENT_ROWS * KEY_TILE * 2 : 0;

    /* 192 queries lie in two FP8 tiles. */
    static constexpr int FP8_Q_TILES = CONSUMERS - 1;

    alignas(
        1024) uint8_t q[Q_BUFFERS][FP8 ? FP8_Q_TILES * FP8_TILE_ROWS * DIM : QUERY_TILE * DIM * 2];
    uint8_t k[STAGES][KEY_TILE * DIM * BYTES], v[STAGES][KEY_TILE * DIM_V * BYTES];
    uint8_t staging[WARPS * (OUT_BYTES + BIAS_BYTES) + 16]; /* each warp's output, then its bias */
    fp8_scales q_scales[Q_STAGES][FP8_Q_TILES];
    /* For each phase: consumers may still be reading a stage's scales when they release it. */
    fp8_scales k_scales[2][STAGES];
    fwd_work work[Q_STAGES];
    fwd_step step[STAGES];
    pipeline<Q_STAGES> q_pipeline;
    pipeline<STAGES> k_pipeline, v_pipeline;
    trimmer trim;
    schedule_cursor cursor;
};

template <FWD_TEMPLATE> DEVICE_FN uint8_t *q_buffer(FWD_SHARED *s, pipeline_state at) {
    return s->q[FWD_SHARED::Q_BUFFERS == 1 ? 0 : at.stage];
}

template <FWD_TEMPLATE> DEVICE_FN uint8_t *out_staging(FWD_SHARED *s, int warp) {
    return s->staging + warp * (FWD_SHARED::OUT_BYTES + FWD_SHARED::BIAS_BYTES);
}

template <FWD_TEMPLATE> DEVICE_FN uint8_t *bias_staging(FWD_SHARED *s, int warp) {
    return out_staging(s, warp) + FWD_SHARED::OUT_BYTES;
}

/* Folded heads repeat the same queries. */
template <variant_kind KIND> DEVICE_FN int row_in_head(const attn_fwd_args *a, int row) {
    return KIND == KIND_GENERAL ? row & ((1 << a->partials.head_shift) - 1) : row;
}

template <variant_kind KIND>
DEVICE_FN int query_in_row(const attn_fwd_args *a, const fwd_work *work, int row) {
    return work->query + row_in_head<KIND>(a, row);
}
