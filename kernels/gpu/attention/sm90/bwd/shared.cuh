/* The backward's shared memory: what its warps hand to each other. */
#pragma once

#include "gpu/attention/sm90/loads.cuh"
#include "gpu/attention/sm90/schedule.cuh"

enum { CONSUMER_WARPS = 8 };

/* In a 2-CTA cluster. */
DEVICE_FN int own_rank() { return (int)blockIdx.x % 2; }
DEVICE_FN int peer_rank() { return 1 - own_rank(); }

/* A tile of Q and dO. The query is the first, counted from the sequence's start. */
typedef struct {
    int query, head;
} query_place;

/* Published with K and V. */
typedef struct {
    int sequence, batch, kv_head, split;
    int key; /* the tile's first, counted from the sequence's start */
    attn_span keys;
    attn_band band;
    int steps; /* negative: no work is left */
    query_place first_step;
} bwd_work;

/* dq's scratch tile among those of all heads, and how many key tiles add to it before this one. */
typedef struct {
    int tile, earlier;
} dq_target;

/* Published with Q. */
typedef struct {
    query_place place;
    query_place next; /* general variants only; its query is negative after the last step */
    int reads_mask;
    uint64_t seed; /* with dropout */
} bwd_step;

/* What the producer needs at each step of a key tile, but has no registers for. */
typedef struct {
    const mark_word *marks;
    int first_tile, first_head, first_scratch_tile;
    int first_fp8_tile;
    int tile_step; /* 1 or -1 */
} bwd_route;

/* The first block of a cluster takes its units, and sends each to its peer. */
typedef struct {
    alignas(16) int unit[4]; /* the least that can be copied */
    pipeline<1> sent;
    uint32_t phase;
} unit_mailbox;

/* The dQ warp has no registers for its next tiles either. */
typedef struct {
    volatile int to_zero, to_round;
    volatile int is_ending; /* the producer has found no more work */
} dq_warp_state;

template <int DIM, variant_kind KIND> struct bwd_shared {
    static constexpr int KEY_TILE = BWD_KEY_TILE(DIM), QUERY_TILE = BWD_QUERY_TILE(DIM),
                         DIM_V = VALUE_DIM(DIM), STAGES = DIM == 128 && KIND == KIND_PLAIN ? 3 : 2;
    static constexpr bool FP8_PRODUCTS = KIND == KIND_FP8 && DIM == FP8_BWD_DIM;
    /* As in pingpong.cuh. PINGPONG covers wide_pingpong.cuh too. */
    static constexpr bool FULL_PINGPONG = KIND != KIND_GENERAL && DIM <= 128 && !FP8_PRODUCTS;
    /* A cluster's block holds KEY_TILE of the keys, and half the columns of its peer's K. */
    static constexpr int BLOCKS = KIND == KIND_CLUSTER ? 2 : 1, ALL_KEYS = BLOCKS * KEY_TILE;
    static constexpr int PEER_K_BYTES = KIND == KIND_CLUSTER ? KEY_TILE * DIM : 0;
    static constexpr bool PINGPONG = FULL_PINGPONG || DIM == 192;
    static constexpr int WARPS_PER_ADDER = FULL_PINGPONG ? CONSUMER_WARPS / 2 : CONSUMER_WARPS;
    static constexpr int PRODUCER_REGISTERS = FP8_PRODUCTS || KIND == KIND_CLUSTER ? 40 : 24;
    /* dO follows Q in each stage, unless there is room for only one. That has its own pipeline. */
    static constexpr bool LONE_DOUT = DIM == 256;
    static constexpr int Q_BYTES = QUERY_TILE * DIM * 2, DOUT_BYTES = QUERY_TILE * DIM_V * 2;
    /* For FP8 products, Q and dO follow once more in FP8, and V's room holds K and V in FP8. */
    static constexpr int FP8_Q_BYTES = FP8_PRODUCTS ? QUERY_TILE * DIM : 0;
    static constexpr int STAGE_BYTES = Q_BYTES + (LONE_DOUT ? 0 : DOUT_BYTES) + 2 * FP8_Q_BYTES;
    static constexpr int BIAS_BYTES = KIND == KIND_GENERAL ? FRAGMENT_ROWS * QUERY_TILE * 2 : 0;

    alignas(1024) uint8_t k_and_v[KEY_TILE * (DIM + DIM_V) * 2 + PEER_K_BYTES];
    uint8_t queries[STAGES * STAGE_BYTES + (LONE_DOUT ? DOUT_BYTES : 0)];
    /* dS^T. A buffer is free again two steps later: by then the other consumer has published the
     * step between, which it did after finishing its dQ from this buffer. */
    uint8_t ds[2][ALL_KEYS * QUERY_TILE * 2];
    /* For dQ; before that for a cap's derivatives, and at a tile's end for dK and dV. A cluster
     * has it for P and dV. */
    float staging[CONSUMER_WARPS / BLOCKS][FRAGMENT_FLOATS];
    uint8_t bias[CONSUMER_WARPS * BIAS_BYTES + 16];
    float stats[STAGES][2 * QUERY_TILE];
    fp8_scales key_scales, query_scales[STAGES];
    bwd_step step[STAGES];
    /* By number: one is written while the last is in use and the one before writes dK and dV. */
    bwd_work work[4];
    pipeline<1> key_pipeline, dout_pipeline;
    pipeline<STAGES> query_pipeline;
    pipeline<2> ds_pipeline;     /* only a cluster releases its buffers */
    pipeline<2> dq_pipeline;     /* from the consumers to the adders; see dq.cuh */
    pipeline<1> landed_pipeline; /* from the adders to the poster, with this tile */
    int landed_tile;
    dq_target dq_targets[2][STAGES]; /* by the queries' phase too, since the adders lag */
    int summed_heads[2][STAGES]; /* likewise: the head to report on after that step, or negative */
    trimmer trim;
    schedule_cursor cursor;
    bwd_route route;
    unsigned tile_number; /* of the producer's key tile */
    dq_warp_state dq_warp;
    pipeline<1> weights_pipeline; /* a cluster releases P's buffer by it */
    unit_mailbox mailbox;
};

/* The template arguments that name a variant. */
#define BWD_TEMPLATE int DIM, variant_kind KIND
#define BWD_SHARED bwd_shared<DIM, KIND>

template <BWD_TEMPLATE> DEVICE_FN uint8_t *v_buffer(BWD_SHARED *s) {
    return s->k_and_v + BWD_KEY_TILE(DIM) * DIM * 2;
}

template <BWD_TEMPLATE> DEVICE_FN uint8_t *peer_k_buffer(BWD_SHARED *s) {
    return s->k_and_v + sizeof s->k_and_v - BWD_SHARED::PEER_K_BYTES;
}

template <BWD_TEMPLATE> DEVICE_FN uint8_t *q_buffer(BWD_SHARED *s, int stage) {
    return s->queries + stage * BWD_SHARED::STAGE_BYTES;
}

template <BWD_TEMPLATE> DEVICE_FN uint8_t *dout_buffer(BWD_SHARED *s, int stage) {
    return BWD_SHARED::LONE_DOUT ? q_buffer(s, BWD_SHARED::STAGES)
                                 : q_buffer(s, stage) + BWD_SHARED::Q_BYTES;
}

template <BWD_TEMPLATE> DEVICE_FN uint8_t *fp8_buffer(BWD_SHARED *s, int operand, int stage = 0) {
    if (operand == OPERAND_K || operand == OPERAND_V)
        return v_buffer(s) + (operand == OPERAND_V ? FP8_TILE_ROWS * DIM : 0);
    return q_buffer(s, stage + 1) - (operand == OPERAND_Q ? 2 : 1) * BWD_SHARED::FP8_Q_BYTES;
}

/* A lone dO's pipeline has one phase for each of Q's two stages. */
DEVICE_FN pipeline_state dout_position(pipeline_state query_at) {
    return {0, (uint32_t)query_at.stage};
}
