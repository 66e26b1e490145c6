/* The parts of a consumer's step that all kinds of the forward share. See block.cuh. */
#pragma once

#include "fp8_promotion.cuh"
#include "gpu/attention/sm90/bias.cuh"
#include "gpu/attention/sm90/fp8_products.cuh"
#include "gpu/sm90/pingpong.cuh"
#include "output.cuh"

#define FWD_CONSUMER fwd_consumer<DIM, CONSUMERS, KIND>

/* A consumer thread's state. */
template <FWD_TEMPLATE> struct fwd_consumer {
    float out[VALUE_DIM(DIM) / 2];
    /* P of the latest step, whose product with V is yet to start. */
    uint32_t weights[FWD_SHARED::KEY_TILE * FWD_SHARED::BYTES / 8];
    running_softmax softmax;
    uint32_t room_to_fall;              /* FP8 only */
    promoted_accumulator<DIM> promoted; /* FP8 only */
    unsigned query_block; /* FP8 only: the warpgroup's 64 queries, among those in the Q buffer */
    pipeline_state q_at, k_at, v_at;
    int warpgroup;
    int warp_row; /* of the warp's first query within the query tile */
    int key_tile; /* of the next step */
    int first_key_tile;
    int plain_begin, plain_end; /* the band shows these tiles whole to the whole warpgroup */
    /* The warp's first query sees the keys from `begin` up to `end` that are below seq_k, and each
     * further one a key later. */
    int begin, end, seq_k;
};

template <FWD_TEMPLATE>
DEVICE_FN score_block block_of(const fwd_work *work, const FWD_CONSUMER *c, int key_tile) {
    return {work->sequence,
            work->head,
            work->query + c->warp_row,
            key_tile * FWD_SHARED::KEY_TILE,
            work->band.seq_q,
            work->band.seq_k};
}

/* Waits for the next query tile. False when there is none. */
template <FWD_TEMPLATE>
DEVICE_FN bool take_work(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c) {
    constexpr int KEY_TILE = FWD_SHARED::KEY_TILE;
    pipeline_wait_full(&s->q_pipeline, c->q_at);
    const fwd_work *work = &s->work[c->q_at.stage];
    c->key_tile = uniform(work->last_key_tile);
    if (c->key_tile < 0) return false;
    const attn_band band = work->band;
    const int first_query = query_in_row<KIND>(a, work, c->warpgroup * 64);
    const int last_query = query_in_row<KIND>(a, work, c->warpgroup * 64 + 63);
    const int warp_query = query_in_row<KIND>(a, work, c->warp_row);
    c->query_block = c->warpgroup + (CONSUMERS == 3 ? uniform(work->query / 64 % 2) : 0);
    c->first_key_tile = uniform(work->first_key_tile);
    c->plain_begin = uniform(tiles_in_room(band_key_begin(band, last_query), KEY_TILE));
    c->plain_end = uniform(band_key_end(band, first_query) / KEY_TILE);
    c->begin = uniform(warp_query + band.lowest);
    c->end = uniform(warp_query + band.highest + 1);
    c->seq_k = uniform(band.seq_k);
    if (KIND == KIND_GENERAL && a->options.bias_is_staged)
        start_staging_bias<false, KEY_TILE>(bias_staging(s, c->warp_row / FRAGMENT_ROWS),
                                            &a->options.bias, block_of(work, c, c->key_tile));
    return true;
}

template <tfan_dtype T, FWD_TEMPLATE> DEVICE_FN void start_output(FWD_SHARED *s, FWD_CONSUMER *c) {
    pipeline_wait_full(&s->v_pipeline, c->v_at);
    fence_registers(c->out);
    fence_registers(c->weights);
    wgmma_fence();
    if constexpr (KIND == KIND_FP8)
        wgmma_fp8_tiles_rs<DIM>(c->out, c->weights, s->v[c->v_at.stage]);
    else
        wgmma_tiles_rs<T, FWD_SHARED::KEY_TILE, VALUE_DIM(DIM)>(c->out, c->weights,
                                                                s->v[c->v_at.stage]);
    wgmma_commit();
}

template <FWD_TEMPLATE> DEVICE_FN void await_output(FWD_SHARED *s, FWD_CONSUMER *c) {
    wgmma_wait<0>();
    fence_registers(c->out);
    fence_registers(c->weights);
    pipeline_release(&s->v_pipeline, c->v_at);
    c->v_at = pipeline_next(&s->v_pipeline, c->v_at);
}

template <FWD_TEMPLATE> DEVICE_FN bool is_at_edge(const FWD_CONSUMER *c) {
    return c->key_tile < c->plain_begin || c->key_tile >= c->plain_end;
}

/* Beside the products an instruction takes four cycles or so, and hiding takes two for each score.
 * So the step's keys go in two parts, of which an edge mostly meets one. */
template <int COUNT>
DEVICE_FN float (&part_of(float (&scores)[COUNT], int part))
    [COUNT / 2] { return ((float (*)[COUNT / 2]) scores)[part]; }

template <FWD_TEMPLATE>
DEVICE_FN int first_key_of(const FWD_CONSUMER *c, int part) {
    return c->key_tile * FWD_SHARED::KEY_TILE + part * (FWD_SHARED::KEY_TILE / 2);
}

template <FWD_TEMPLATE, int COUNT>
DEVICE_FN void hide_outside_band(float (&scores)[COUNT], const attn_fwd_args *a,
                                 const FWD_CONSUMER *c, int part) {
    const int key = first_key_of(c, part);
    const auto later = [&](int half) {
        return row_in_head<KIND>(a, opaque_lane_index() / 4 + 8 * half);
    };
    if (min(c->end, c->seq_k) < key + COUNT)
        hide_from(part_of(scores, part), min(c->end + later(0), c->seq_k) - key,
                  min(c->end + later(1), c->seq_k) - key);
    if (c->begin + FRAGMENT_ROWS - 1 > key)
        hide_before(part_of(scores, part), c->begin + later(0) - key, c->begin + later(1) - key);
}

/* What the P V product of a step belongs to. */
enum { NO_PRODUCT, SAME_TILE, EARLIER_TILE };

template <tfan_dtype T, int PRODUCT, FWD_TEMPLATE>
DEVICE_FN void start_products(FWD_SHARED *s, FWD_CONSUMER *c, float *scores) {
    const uint8_t *q = q_buffer(s, c->q_at), *k = s->k[c->k_at.stage];
    pipeline_wait_full(&s->k_pipeline, c->k_at);
    if (!FWD_SHARED::PINGPONG_AT_EXP) pingpong_wait(pingpong_of<CONSUMERS>(c->warpgroup));
    wgmma_fence();
    if constexpr (KIND == KIND_FP8)
        wgmma_fp8_tiles_nt<FP8_TILE_ROWS, DIM>(scores, q + c->query_block / 2 * FP8_TILE_ROWS * DIM,
                                               c->query_block % 2, k);
    else
        wgmma_tiles_nt<T, FWD_SHARED::KEY_TILE, DIM, 64 * CONSUMERS>(
            scores, q + c->warpgroup * 64 * PANEL_ROW_BYTES, k);
    wgmma_commit();
    if (PRODUCT != NO_PRODUCT) start_output<T>(s, c);
    if (!FWD_SHARED::PINGPONG_AT_EXP) pingpong_pass(pingpong_of<CONSUMERS>(c->warpgroup));
}

template <int PRODUCT, FWD_TEMPLATE, int COUNT>
DEVICE_FN void await_scores(FWD_SHARED *s, FWD_CONSUMER *c, float (&scores)[COUNT], int next_tile) {
    wgmma_wait<PRODUCT != NO_PRODUCT>();
    fence_registers(scores);
    pipeline_release(&s->k_pipeline, c->k_at);
    c->k_at = pipeline_next(&s->k_pipeline, c->k_at);
    if (FWD_SHARED::Q_BUFFERS == 1 && next_tile < c->first_key_tile)
        pipeline_release(&s->q_pipeline, c->q_at);
}

/* Writes the results of the query tile at `at`, once its last product has ended. */
template <tfan_dtype T, FWD_TEMPLATE>
DEVICE_FN void end_tile(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c, pipeline_state at,
                        running_softmax softmax) {
    if constexpr (KIND == KIND_FP8)
        end_promotion(&c->promoted, out_staging(s, c->warp_row / FRAGMENT_ROWS), c->out);
    finish_tile<T>(a, s, at, c->warp_row, c->out, softmax);
}
