/* The forward's shared memory: what its producer hands to its consumers. */
#pragma once

#include "schedule.cuh"
#include "trim.cuh"

/* Published with each Q tile. Consumers know nothing else about it. */
typedef struct {
    int sequence, batch, head, split;
    int query; /* the tile's first, counted from the sequence's start */
    attn_span queries;
    attn_band band;
    /* Taken from last to first; last is -1 when no work is left. */
    int first_key_tile, last_key_tile;
} fwd_work;

/* Published with each K tile of a general variant. */
typedef struct {
    int next_key_tile; /* -1 after the last */
    int reads_mask;
} fwd_step;

template <int DIM, int CONSUMERS, bool GENERAL> struct fwd_shared {
    static constexpr int QUERY_TILE = 64 * CONSUMERS, KEY_TILE = FWD_KEY_TILE(DIM),
                         DIM_V = VALUE_DIM(DIM), WARPS = 4 * CONSUMERS, STAGES = DIM == 64 ? 4 : 2;
    /* With several buffers, a Q tile stages its own output and is released after that. A lone one
     * is released after its last scores, while its work is still needed, so the ring is longer. */
    static constexpr int Q_BUFFERS = DIM > 128 ? 1 : DIM == 128 && GENERAL ? 2 : 3;
    static constexpr int Q_SLOTS = Q_BUFFERS == 1 ? 4 : Q_BUFFERS;
    static constexpr int OUT_BYTES = Q_BUFFERS == 1 ? FRAGMENT_ROWS * PANEL_ROW_BYTES : 0;
    static constexpr int BIAS_BYTES = GENERAL ? FRAGMENT_ROWS * KEY_TILE * 2 : 0;

    alignas(1024) uint8_t q[Q_BUFFERS][QUERY_TILE * DIM * 2];
    uint8_t k[STAGES][KEY_TILE * DIM * 2], v[STAGES][KEY_TILE * DIM_V * 2];
    uint8_t staging[WARPS * (OUT_BYTES + BIAS_BYTES) + 16]; /* each warp's output, then its bias */
    fwd_work work[Q_SLOTS];
    fwd_step step[STAGES];
    ring<Q_SLOTS> q_ring;
    ring<STAGES> k_ring, v_ring;
    trimmer trim;
    schedule_cursor cursor;
};

/* The template arguments that name a variant. */
#define FWD_TEMPLATE int DIM, int CONSUMERS, bool GENERAL
#define FWD_SHARED fwd_shared<DIM, CONSUMERS, GENERAL>

template <FWD_TEMPLATE> DEVICE_FN uint8_t *q_buffer(FWD_SHARED *s, ring_position at) {
    return s->q[FWD_SHARED::Q_BUFFERS == 1 ? 0 : at.slot];
}

template <FWD_TEMPLATE> DEVICE_FN uint8_t *out_staging(FWD_SHARED *s, int warp) {
    return s->staging + warp * (FWD_SHARED::OUT_BYTES + FWD_SHARED::BIAS_BYTES);
}

template <FWD_TEMPLATE> DEVICE_FN uint8_t *bias_staging(FWD_SHARED *s, int warp) {
    return out_staging(s, warp) + FWD_SHARED::OUT_BYTES;
}

/* The query in a row of the tile. Folded heads repeat the same ones. */
DEVICE_FN int query_in_row(const attn_fwd_args *a, const fwd_work *work, int row) {
    return work->query + (row & ((1 << a->partials.head_shift) - 1));
}
