/* The parts of a consumer's step that all head dims of the backward share. See block.cuh. */
#pragma once

#include "dq.cuh"
#include "gpu/attention/sm90/bias.cuh"
#include "gpu/attention/sm90/dropout.cuh"
#include "gpu/attention/sm90/fp8_products.cuh"
#include "gpu/attention/sm90/mask.cuh"

/* A consumer thread's state, apart from its sums. */
typedef struct {
    pipeline_state query_at, ds_at;
    int warp;
    int warp_row; /* of the warp's first key within the key tile */
    /* The warp's first key is seen from query `begin` up to `end`, and each further one a query
     * later. Only `real_keys` exist. */
    int key, begin, end, real_keys;
} bwd_consumer;

DEVICE_FN score_block block_of(const bwd_work *work, const bwd_consumer *c, query_place place) {
    return {work->sequence, place.head,       place.query,
            c->key,         work->band.seq_q, c->key + c->real_keys};
}

template <BWD_TEMPLATE> DEVICE_FN uint8_t *bias_staging(BWD_SHARED *s, int warp) {
    return s->bias + warp * BWD_SHARED::BIAS_BYTES;
}

template <BWD_TEMPLATE>
DEVICE_FN void begin_key_tile(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                              const bwd_work *work, bool computes_p) {
    c->key = uniform(work->key + c->warp_row);
    c->begin = uniform(c->key - work->band.highest);
    c->end = uniform(c->key - work->band.lowest + 1);
    c->real_keys = uniform(work->band.seq_k - c->key);
    if (KIND == KIND_GENERAL && computes_p && a->options.bias_is_staged && work->steps > 0)
        start_staging_bias<true, BWD_QUERY_TILE(DIM)>(bias_staging(s, c->warp), &a->options.bias,
                                                      block_of(work, c, work->first_step));
}

/* Starts S^T for the warpgroup's keys, or dP^T if OF_VALUES. */
template <tfan_dtype T, bool OF_VALUES, BWD_TEMPLATE>
DEVICE_FN void start_scores(float *scores, BWD_SHARED *s, const bwd_consumer *c) {
    const int stage = c->query_at.stage, half = c->warp_row / 64;
    if constexpr (BWD_SHARED::FP8_PRODUCTS)
        wgmma_fp8_tiles_nt<BWD_QUERY_TILE(DIM), DIM>(
            scores, fp8_buffer(s, OF_VALUES ? OPERAND_V : OPERAND_K), half,
            fp8_buffer(s, OF_VALUES ? OPERAND_DOUT : OPERAND_Q, stage));
    else
        wgmma_tiles_nt<T, BWD_QUERY_TILE(DIM), OF_VALUES ? VALUE_DIM(DIM) : DIM, BWD_KEY_TILE(DIM)>(
            scores, (OF_VALUES ? v_buffer(s) : s->k_and_v) + half * 64 * PANEL_ROW_BYTES,
            OF_VALUES ? dout_buffer(s, stage) : q_buffer(s, stage));
    wgmma_commit();
}

template <tfan_dtype T, int COUNT, int PAIRS>
DEVICE_FN void start_key_gradient(float (&sums)[COUNT], const uint32_t (&weights)[PAIRS],
                                  const uint8_t *queries) {
    wgmma_fence();
    wgmma_tiles_rs<T, 4 * PAIRS, 2 * COUNT>(sums, weights, queries);
    wgmma_commit();
}

/* What a warp can learn about its COUNT scores before it has them. */
template <int COUNT> struct step_facts {
    int query;
    bool reads_mask, drops;
    uint64_t seed;
    float score_factor, dp_factor; /* what the products must be multiplied by */
    uint32_t shown[COUNT / 32], kept[COUNT / 32];
};

/* The statistic of register i's query. */
DEVICE_FN float stat_of_register(const float *stats, int i) {
    const float4 four = *(const float4 *)(stats + i / 8 * 16 + 2 * thread_column());
    return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
}

template <int BEGIN, int END, int COUNT>
DEVICE_FN void read_stats(float (&to)[COUNT], const float *stats) {
#pragma unroll
    for (int i = BEGIN; i < END; i++) to[i] = stat_of_register(stats, i);
}

/* Goes ahead of the products. They take all of shared memory's bandwidth, so a load that starts
 * after them ends after them. A query that IS_USED_LATE is left for late_uniform. */
template <bool IS_USED_LATE = false, BWD_TEMPLATE, int COUNT>
DEVICE_FN void read_facts(step_facts<COUNT> *facts, const attn_bwd_args *a, BWD_SHARED *s,
                          const bwd_consumer *c, bool computes_p) {
    const bwd_step *step = &s->step[c->query_at.stage];
    facts->query = IS_USED_LATE ? step->place.query : uniform(step->place.query);
    facts->reads_mask = KIND == KIND_GENERAL && computes_p && uniform(step->reads_mask);
    facts->drops = KIND == KIND_GENERAL && a->options.seeds;
    facts->seed = step->seed;
    facts->score_factor = KIND == KIND_GENERAL && a->options.changes_scores ? 1 : a->scale_log2;
    facts->dp_factor = 1;
    if constexpr (BWD_SHARED::FP8_PRODUCTS) {
        const fp8_scales *keys = &s->key_scales, *queries = &s->query_scales[c->query_at.stage];
        const int key_block = c->warp_row / 64,
                  query_block = (int)((unsigned)facts->query / 64 % 2);
        facts->score_factor =
            fp8_score_factor(a->scale_log2 * queries->scale[query_block], keys->scale[key_block]);
        facts->dp_factor = queries->value_scale[query_block] * keys->value_scale[key_block];
    }
}

/* Runs beside the products. */
template <BWD_TEMPLATE, int COUNT>
DEVICE_FN void work_out_facts(step_facts<COUNT> *facts, const attn_bwd_args *a, BWD_SHARED *s,
                              const bwd_consumer *c, const bwd_work *work) {
    if (facts->reads_mask)
        read_mask<true>(facts->shown, &a->options,
                        block_of(work, c, s->step[c->query_at.stage].place));
    if (facts->drops) draw_transposed(facts->kept, &a->options, facts->seed, facts->query, c->key);
}

/* Queries past the sequence's end need no hiding: their lse is +inf. */
template <int COUNT>
DEVICE_FN void hide_outside_band(float (&scores)[COUNT], const bwd_consumer *c, int query) {
    const bool hides_early = query < c->begin + FRAGMENT_ROWS - 1 || c->real_keys < FRAGMENT_ROWS;
    const bool hides_late = query + 2 * COUNT > c->end;
    if (!hides_early && !hides_late) return;
    const int upper = opaque_lane_index() / 4, lower = upper + 8;
    if (hides_early)
        hide_before(scores, upper < c->real_keys ? c->begin - query + upper : 2 * COUNT,
                    lower < c->real_keys ? c->begin - query + lower : 2 * COUNT);
    if (hides_late) hide_from(scores, c->end - query + upper, c->end - query + lower);
}

/* Everything that comes before the exponential. */
template <tfan_dtype T, BWD_TEMPLATE, int COUNT>
DEVICE_FN void adjust_scores(float (&scores)[COUNT], const attn_bwd_args *a, BWD_SHARED *s,
                             const bwd_consumer *c, const bwd_work *work,
                             const step_facts<COUNT> *facts, void *cap_derivatives) {
    const bwd_step *step = &s->step[c->query_at.stage];
    if (KIND == KIND_GENERAL && a->options.changes_scores)
        change_scores<T, true>(scores, &a->options, a->scale_log2, block_of(work, c, step->place),
                               block_of(work, c, step->next), bias_staging(s, c->warp),
                               (uint4 *)cap_derivatives);
    if (facts->reads_mask) hide_masked(scores, facts->shown);
    hide_outside_band(scores, c, facts->query);
}

template <int COUNT>
DEVICE_FN void exponentiate(float (&scores)[COUNT], const float (&lse)[COUNT],
                            const step_facts<COUNT> *facts) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        scores[i] = fast_exp2(fmaf(scores[i], facts->score_factor, -lse[i]));
    fence_registers(scores);
}

template <BWD_TEMPLATE, int COUNT>
DEVICE_FN void exponentiate(float (&scores)[COUNT], BWD_SHARED *s, const bwd_consumer *c,
                            const step_facts<COUNT> *facts) {
    float lse[COUNT];
    read_stats<0, COUNT>(lse, s->stats[c->query_at.stage]);
    exponentiate(scores, lse, facts);
}

/* Turns dP into dS, and packs the weights that dropout keeps. The statistics have put its gain into
 * P and taken it out of the row sums. Each branch ends its own work: shared, that would hold more
 * registers. */
template <tfan_dtype T, BWD_TEMPLATE, int COUNT>
DEVICE_FN void differentiate(float (&ds)[COUNT], uint32_t (&p_pairs)[COUNT / 2], float (&p)[COUNT],
                             BWD_SHARED *s, const bwd_consumer *c, const step_facts<COUNT> *facts) {
    const float *row_sums = s->stats[c->query_at.stage] + BWD_QUERY_TILE(DIM);
    if (facts->drops) {
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            const int i = in_order_of_draws(n);
            const float row_sum = stat_of_register(row_sums, i),
                        kept_p = if_kept(facts->kept, i, p[i]);
            /* The first form is shorter, but with 64 scores it runs out of registers. */
            ds[i] = COUNT == 32 ? fmaf(kept_p, ds[i], -p[i] * row_sum)
                                : p[i] * (if_kept(facts->kept, i, ds[i]) - row_sum);
            p[i] = kept_p;
        }
        pack<T>(p_pairs, p);
        fence_registers(ds);
    } else {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            ds[i] = p[i] * fmaf(ds[i], facts->dp_factor, -stat_of_register(row_sums, i));
        pack<T>(p_pairs, p);
        fence_registers(ds);
    }
}

/* Adds dS to dbias, takes it back through the cap, and packs it. */
template <tfan_dtype T, BWD_TEMPLATE, int COUNT>
DEVICE_FN void pack_ds(uint32_t (&pairs)[COUNT / 2], float (&ds)[COUNT], const attn_bwd_args *a,
                       BWD_SHARED *s, const bwd_consumer *c, const bwd_work *work,
                       const void *cap_derivatives) {
    if (KIND == KIND_GENERAL && a->dbias.data)
        add_to_dbias(&a->dbias, a->dbias_factor, ds,
                     block_of(work, c, s->step[c->query_at.stage].place));
    if (KIND == KIND_GENERAL && a->options.cap_out != 0)
        apply_cap_derivatives(ds, (const uint4 *)cap_derivatives);
    pack<T>(pairs, ds);
    fence_registers(pairs);
}

DEVICE_FN pipeline_state ds_after(pipeline_state at) { return {at.stage ^ 1, at.phase ^ at.stage}; }

template <BWD_TEMPLATE, int PAIRS>
DEVICE_FN void stage_ds(BWD_SHARED *s, const bwd_consumer *c, const uint32_t (&pairs)[PAIRS]) {
    stage_rows<BWD_KEY_TILE(DIM)>(s->ds[c->ds_at.stage] + c->warp_row * PANEL_ROW_BYTES, pairs,
                                  lane_index());
}

/* Goes after a proxy fence. */
template <BWD_TEMPLATE> DEVICE_FN void publish_ds(BWD_SHARED *s, const bwd_consumer *c) {
    __syncwarp();
    mbarrier_arrive_warp(&s->ds_pipeline.full[c->ds_at.stage]);
}

/* Returns when all of dS has been staged. */
template <BWD_TEMPLATE, int PAIRS>
DEVICE_FN void exchange_ds(BWD_SHARED *s, const bwd_consumer *c, const uint32_t (&pairs)[PAIRS]) {
    stage_ds(s, c, pairs);
    fence_proxy_async();
    publish_ds(s, c);
    pipeline_wait_full(&s->ds_pipeline, c->ds_at);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void start_dq(float (&dq)[32], BWD_SHARED *s, int warp, pipeline_state ds_at, int round) {
    const int offset =
        dq_panel<DIM>(warp / 4, dq_round<DIM>(ds_at, round)) * BWD_KEY_TILE(DIM) * PANEL_ROW_BYTES;
    wgmma_fence();
    wgmma_tiles_tn<T, BWD_KEY_TILE(DIM)>(dq, s->ds[ds_at.stage] + (DIM == 64 ? offset : 0),
                                         s->k_and_v + (DIM == 64 ? 0 : offset));
    wgmma_commit();
}

template <BWD_TEMPLATE> DEVICE_FN void leave_queries(BWD_SHARED *s, bwd_consumer *c) {
    pipeline_release(&s->query_pipeline, c->query_at);
    c->query_at = pipeline_next(&s->query_pipeline, c->query_at);
}

/* Names a step, whose dQ may be sent during a later one. */
typedef struct {
    pipeline_state query_at, ds_at;
} step_position;

DEVICE_FN step_position this_step(const bwd_consumer *c) { return {c->query_at, c->ds_at}; }

/* For a consumer that has left a step's queries, but not its dS. */
template <BWD_TEMPLATE> DEVICE_FN step_position step_left(BWD_SHARED *s, const bwd_consumer *c) {
    return {pipeline_previous(&s->query_pipeline, c->query_at), c->ds_at};
}

/* Sends off a round of dQ, since whose product PENDING others have been started. */
template <int PENDING, BWD_TEMPLATE>
DEVICE_FN void send_dq(float (&dq)[32], const attn_bwd_args *a, BWD_SHARED *s, int warp,
                       step_position step, int round) {
    const int tile = s->dq_targets[step.query_at.phase][step.query_at.stage].tile;
    wgmma_wait<PENDING>();
    fence_registers(dq);
    stage_dq(a, s, warp, dq, dq_round<DIM>(step.ds_at, round), tile);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void compute_dq(const attn_bwd_args *a, BWD_SHARED *s, int warp, step_position step,
                          int round) {
    const pipeline_state at = dq_round<DIM>(step.ds_at, round);
    if (DIM == 192 && dq_panel<DIM>(warp / 4, at) < 0) {
        if (!uses_adders<DIM>(a)) return;
        claim_staging(a, s, warp, at);
        hand_to_adder(s, warp, at);
    } else {
        float dq[32];
        start_dq<T>(dq, s, warp, step.ds_at, round);
        send_dq<0>(dq, a, s, warp, step, round);
    }
}

/* Computes the first round of dQ and starts dK, as far as they are wanted. dK starts second, so
 * that it runs while dQ is being written out. */
template <tfan_dtype T, bool IS_STAGED, BWD_TEMPLATE, int PAIRS>
DEVICE_FN void use_ds(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer *c,
                      float (&dk)[DIM / 2], const uint32_t (&ds_pairs)[PAIRS]) {
    const uint8_t *q = q_buffer(s, c->query_at.stage);
    if (a->dq_fragments && a->dk.tensor.data) {
        float dq[32];
        if (!IS_STAGED) exchange_ds(s, c, ds_pairs);
        start_dq<T>(dq, s, c->warp, c->ds_at, 0);
        start_key_gradient<T>(dk, ds_pairs, q);
        send_dq<1>(dq, a, s, c->warp, this_step(c), 0);
    } else if (a->dq_fragments) {
        if (!IS_STAGED) exchange_ds(s, c, ds_pairs);
        compute_dq<T>(a, s, c->warp, this_step(c), 0);
    } else if (a->dk.tensor.data) {
        start_key_gradient<T>(dk, ds_pairs, q);
    }
}

/* `ds_at` counts only steps that exchange dS. */
template <BWD_TEMPLATE>
DEVICE_FN void end_step(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c) {
    leave_queries(s, c);
    if (a->dq_fragments || DIM == 256) c->ds_at = ds_after(c->ds_at);
}

/* A cluster says where to stage it. */
template <tfan_dtype T, BWD_TEMPLATE, int COUNT>
DEVICE_FN void store_key_gradient(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer *c,
                                  const bwd_work *work, const attn_key_gradient *to,
                                  float (&values)[COUNT], uint8_t *staging = NULL) {
    constexpr int KEY_TILE = BWD_SHARED::ALL_KEYS, COLUMNS = 2 * COUNT;
    if (!to->tensor.data) return;
    const int key = work->key + c->warp_row;
    if (to->fragments) {
        const int64_t first_tile =
            ((int64_t)work->batch * a->division.kv_heads + work->kv_head) * a->key_tiles +
            first_scratch_tile(&a->batch.keys, KEY_TILE, work->sequence, work->keys.start);
        store_fragments(to->fragments + work->split * to->split_floats +
                            (first_tile * KEY_TILE + key) * COLUMNS,
                        values);
        return;
    }
    const global_rows rows =
        rows_at(&to->tensor, {work->keys.start + key, work->kv_head, work->batch},
                work->keys.room - key, to->dim);
    if (KIND != KIND_CLUSTER)
        staging = (uint8_t *)claim_staging(a, s, c->warp, dq_round<DIM>(c->ds_at, 0));
    scale_rows(values, to->factor, to->factor);
    if (COLUMNS > 2 * PANEL)
        store_rows_by_panel<T>(rows, values, staging);
    else
        store_rows<T, FRAGMENT_ROWS>(rows, values, staging);
}
