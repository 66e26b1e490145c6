/* One step of a consumer of the backward: its keys against one tile of queries. See bwd.cu. */
#pragma once

#include "bias.cuh"
#include "bwd_dq.cuh"
#include "dropout.cuh"
#include "wgmma.cuh"

/* A consumer thread's state. */
template <int DIM> struct bwd_consumer {
    static constexpr bool SHARES_KEYS = DIM == 256;
    static constexpr int K_COLUMNS = SHARES_KEYS ? DIM / 2 : DIM, V_COLUMNS = DIM == 64 ? 64 : 128;
    float dk[K_COLUMNS / 2], dv[V_COLUMNS / 2];
    ring_position query_at, ds_at;
    int warp;
    /* The band shows all the warp's keys to the real queries of tiles that start in this range. */
    int first_plain_query, last_plain_query;
};

/* The warp's first key within the key tile, and its first column of dK and dV. */
template <int DIM> DEVICE_FN int warp_row(const bwd_consumer<DIM> *c) {
    return (bwd_consumer<DIM>::SHARES_KEYS ? c->warp % 4 : c->warp) * FRAGMENT_ROWS;
}

template <int DIM> DEVICE_FN int warp_column(const bwd_consumer<DIM> *c) {
    return bwd_consumer<DIM>::SHARES_KEYS ? c->warp / 4 * (DIM / 2) : 0;
}

/* Of two warps with the same keys, the first passes on their dS. */
template <int DIM> DEVICE_FN bool owns_ds(const bwd_consumer<DIM> *c) {
    return !bwd_consumer<DIM>::SHARES_KEYS || c->warp < 4;
}

template <int DIM>
DEVICE_FN score_block block_of(const bwd_work *work, const bwd_consumer<DIM> *c,
                               query_place place) {
    return {work->sequence,          place.head,       place.query,
            work->key + warp_row(c), work->band.seq_q, work->band.seq_k};
}

template <BWD_TEMPLATE> DEVICE_FN uint8_t *bias_staging(BWD_SHARED *s, int warp) {
    return s->bias + warp * BWD_SHARED::BIAS_BYTES;
}

/* Starts keys . transpose(queries) for the warpgroup's keys. */
template <tfan_dtype T, int COLUMNS, int DIM>
DEVICE_FN void start_scores(float *scores, const bwd_consumer<DIM> *c, const uint8_t *keys,
                            const uint8_t *queries) {
    start_row_products<T, BWD_QUERY_TILE(DIM), COLUMNS, BWD_KEY_TILE(DIM)>(
        scores, keys + warp_row(c) / 64 * 64 * PANEL_ROW_BYTES, queries);
    wgmma_commit();
}

template <tfan_dtype T, int DIM, int COUNT>
DEVICE_FN void start_key_gradient(float (&sums)[COUNT], const bwd_consumer<DIM> *c,
                                  const uint32_t *weights, const uint8_t *queries) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM);
    wgmma_fence();
    start_weighted_sum<T, QUERY_TILE, 2 * COUNT>(sums, weights,
                                                 queries + warp_column(c) * QUERY_TILE * 2);
    wgmma_commit();
}

template <int DIM, int COUNT>
DEVICE_FN void hide_outside_band(float (&scores)[COUNT], const bwd_work *work,
                                 const bwd_consumer<DIM> *c, int query) {
    if (query >= c->first_plain_query && query <= c->last_plain_query) return;
    const attn_band band = work->band;
    const int upper = work->key + warp_row(c) + fresh_lane_index() / 4, lower = upper + 8;
    if (query < c->first_plain_query)
        hide_before(scores, band_query_begin(band, upper) - query,
                    band_query_begin(band, lower) - query);
    if (query > c->last_plain_query)
        hide_from(scores, band_query_end(band, upper) - query, band_query_end(band, lower) - query);
}

/* The statistic of register i's query. */
DEVICE_FN float stat_of_register(const float *stats, int i) {
    const float2 pair = *(const float2 *)(stats + register_column(i - i % 2) + thread_column());
    return i % 2 ? pair.y : pair.x;
}

template <int COUNT>
DEVICE_FN void exponentiate(float (&scores)[COUNT], float scale_log2, const float *lse) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -stat_of_register(lse, i)));
    pin(scores);
}

/* Turns dP into dS, and packs P. */
template <tfan_dtype T, int COUNT>
DEVICE_FN void differentiate(float (&ds)[COUNT], uint32_t (&p_pairs)[COUNT / 2],
                             const float (&p)[COUNT], const float *row_sums) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) ds[i] = p[i] * (ds[i] - stat_of_register(row_sums, i));
    pack<T>(p_pairs, p);
    pin(ds);
}

/* The same under dropout. The packed weights lack its gain, which dV gets when it is written. */
template <tfan_dtype T, int COUNT>
DEVICE_FN void differentiate_with_dropout(float (&ds)[COUNT], uint32_t (&p_pairs)[COUNT / 2],
                                          const float (&p)[COUNT], const float *row_sums,
                                          const uint32_t *kept, float gain) {
#pragma unroll
    for (int pair = 0; pair < COUNT / 2; pair++) {
        const uint32_t halves = spread_signs(kept_signs(kept, pair));
#pragma unroll
        for (int i = 2 * pair; i < 2 * pair + 2; i++) {
            const float factor = halves >> i % 2 * 31 & 1 ? gain : 0;
            ds[i] = p[i] * fmaf(ds[i], factor, -stat_of_register(row_sums, i));
        }
        p_pairs[pair] = pack_pair<T>(p[2 * pair], p[2 * pair + 1]) & halves;
    }
    pin(ds);
}

/* Computes P and dS, packed, and starts dV. */
template <tfan_dtype T, BWD_TEMPLATE, int PAIRS>
DEVICE_FN void compute_ds(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer<DIM> *c,
                          const bwd_work *work, uint32_t (&p_pairs)[PAIRS],
                          uint32_t (&ds_pairs)[PAIRS]) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM), COUNT = 2 * PAIRS;
    /* Changing 64 scores takes registers that dP would hold. */
    constexpr bool LATE_DP = GENERAL && DIM == 64;
    const attn_options *options = &a->options;
    const int stage = c->query_at.slot;
    const bwd_step *step = &s->step[stage];
    const float *lse = s->stats[stage], *row_sums = lse + QUERY_TILE;
    float p[COUNT], ds[COUNT];
    wgmma_fence();
    start_scores<T, DIM>(p, c, s->k_and_v, q_buffer(s, stage));
    if (BWD_SHARED::LONE_DOUT) {
        ring_wait_full(&s->dout_ring, dout_position(c->query_at));
        wgmma_fence();
    }
    if (!LATE_DP) start_scores<T, VALUE_DIM(DIM)>(ds, c, v_buffer(s), dout_buffer(s, stage));

    const int query = uniform(step->place.query);
    const bool reads_mask = GENERAL && uniform(step->reads_mask);
    const bool drops = GENERAL && options->seeds, changed = GENERAL && options->changes_scores;
    const bool capped = GENERAL && options->cap_out != 0;
    uint32_t shown[COUNT / 32], kept[COUNT / 32];
    if (reads_mask) read_mask<true>(shown, &options->mask, block_of(work, c, step->place));
    if (drops) draw_transposed(kept, options, block_of(work, c, step->place));
    if (capped) claim_staging(a, s, c->warp, dq_round<DIM>(c->ds_at, 0));
    uint4 *cap_derivatives = (uint4 *)s->staging[c->warp];

    wgmma_wait<!LATE_DP>();
    pin(p);
    if (changed)
        change_scores<T, true>(p, options, a->scale_log2, block_of(work, c, step->place),
                               block_of(work, c, step->next), bias_staging(s, c->warp),
                               cap_derivatives);
    if (reads_mask) hide_masked(p, shown);
    hide_outside_band(p, work, c, query);
    if (LATE_DP) {
        pin(p);
        wgmma_fence();
        start_scores<T, VALUE_DIM(DIM)>(ds, c, v_buffer(s), dout_buffer(s, stage));
    }
    exponentiate(p, changed ? 1 : a->scale_log2, lse);

    wgmma_wait<0>();
    pin(ds);
    if (drops)
        differentiate_with_dropout<T>(ds, p_pairs, p, row_sums, kept, options->dropout.gain);
    else
        differentiate<T>(ds, p_pairs, p, row_sums);
    if (GENERAL && a->dbias.data && owns_ds(c))
        add_to_dbias(&a->dbias, a->dbias_factor, ds, block_of(work, c, step->place));
    if (capped) apply_cap_derivatives(ds, cap_derivatives);
    pack<T>(ds_pairs, ds);

    pin(p_pairs);
    pin(ds_pairs);
    pin(c->dv);
    pin(c->dk);
    if (a->dv.tensor.data) start_key_gradient<T>(c->dv, c, p_pairs, dout_buffer(s, stage));
}

/* The same for DIM 192, where dK leaves no registers for S and dP at once. dS comes from the packed
 * P, and dV has ended on return. */
template <tfan_dtype T, BWD_TEMPLATE, int PAIRS>
DEVICE_FN void compute_ds_after_p(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer<DIM> *c,
                                  const bwd_work *work, uint32_t (&ds_pairs)[PAIRS]) {
    static_assert(!GENERAL, "it takes no options");
    const int stage = c->query_at.slot;
    const float *lse = s->stats[stage], *row_sums = lse + BWD_QUERY_TILE(DIM);
    float p[2 * PAIRS], ds[2 * PAIRS];
    uint32_t p_pairs[PAIRS];
    wgmma_fence();
    start_scores<T, DIM>(p, c, s->k_and_v, q_buffer(s, stage));
    const int query = uniform(s->step[stage].place.query);
    wgmma_wait<0>();
    pin(p);
    hide_outside_band(p, work, c, query);
    exponentiate(p, a->scale_log2, lse);
    pack<T>(p_pairs, p);

    pin(p_pairs);
    pin(c->dv);
    wgmma_fence();
    start_scores<T, VALUE_DIM(DIM)>(ds, c, v_buffer(s), dout_buffer(s, stage));
    if (a->dv.tensor.data) start_key_gradient<T>(c->dv, c, p_pairs, dout_buffer(s, stage));
    wgmma_wait<0>();
    pin(ds);
    pin(p_pairs);
    pin(c->dv);
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++)
        ds[i] = (i % 2 ? high_of_pair<T>(p_pairs[i / 2]) : low_of_pair<T>(p_pairs[i / 2])) *
                (ds[i] - stat_of_register(row_sums, i));
    pack<T>(ds_pairs, ds);
    pin(ds_pairs);
    pin(c->dk);
}

template <BWD_TEMPLATE, int PAIRS>
DEVICE_FN void exchange_ds(BWD_SHARED *s, const bwd_consumer<DIM> *c,
                           const uint32_t (&pairs)[PAIRS]) {
    if (owns_ds(c))
        stage_rows<BWD_KEY_TILE(DIM)>(s->ds[c->ds_at.slot] + warp_row(c) * PANEL_ROW_BYTES, pairs,
                                      lane_index());
    async_proxy_fence();
    __syncwarp();
    warp_arrive(&s->ds_full[c->ds_at.slot]);
    mbarrier_wait(&s->ds_full[c->ds_at.slot], c->ds_at.lap);
}

/* One round of dQ. dK starts after it, so that it runs while dQ is being written out. */
template <tfan_dtype T, int ROUND, bool WITH_DK, BWD_TEMPLATE>
DEVICE_FN void compute_dq_round(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer<DIM> *c,
                                const uint32_t *ds_pairs) {
    constexpr int KEY_TILE = BWD_KEY_TILE(DIM);
    const ring_position round = dq_round<DIM>(c->ds_at, ROUND);
    const int panel = dq_panel<DIM>(c->warp / 4, round),
              offset = panel * KEY_TILE * PANEL_ROW_BYTES;
    const dq_target target = s->step[c->query_at.slot].dq;
    if (DIM != 192 || ROUND == 0 || panel >= 0) {
        float dq[32];
        wgmma_fence();
        start_column_products<T, KEY_TILE>(dq, s->ds[c->ds_at.slot] + (DIM == 64 ? offset : 0),
                                           s->k_and_v + (DIM == 64 ? 0 : offset));
        wgmma_commit();
        if (WITH_DK) start_key_gradient<T>(c->dk, c, ds_pairs, q_buffer(s, c->query_at.slot));
        wgmma_wait<WITH_DK>();
        pin(dq);
        if (BWD_SHARED::LONE_DOUT && ROUND == 0)
            ring_release(&s->dout_ring, dout_position(c->query_at));
        store_fragments(claim_staging(a, s, c->warp, round), dq);
    } else {
        claim_staging(a, s, c->warp, round);
    }
    send_dq(a, s, c->warp, target, round);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void step(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer<DIM> *c,
                    const bwd_work *work) {
    constexpr int PAIRS = BWD_QUERY_TILE(DIM) / 4;
    uint32_t p_pairs[PAIRS], ds_pairs[PAIRS];
    ring_wait_full(&s->query_ring, c->query_at);
    if constexpr (DIM == 192)
        compute_ds_after_p<T>(a, s, c, work, ds_pairs);
    else
        compute_ds<T>(a, s, c, work, p_pairs, ds_pairs);

    if (a->dq_fragments && a->dk.tensor.data) {
        exchange_ds(s, c, ds_pairs);
        compute_dq_round<T, 0, true>(a, s, c, ds_pairs);
    } else if (a->dq_fragments) {
        exchange_ds(s, c, ds_pairs);
        compute_dq_round<T, 0, false>(a, s, c, ds_pairs);
    } else if (a->dk.tensor.data) {
        start_key_gradient<T>(c->dk, c, ds_pairs, q_buffer(s, c->query_at.slot));
    }
    wgmma_wait<0>();
    if constexpr (DIM != 192) pin(p_pairs);
    pin(ds_pairs);
    pin(c->dv);
    pin(c->dk);
    if (DQ_ROUNDS(DIM) == 2 && a->dq_fragments) compute_dq_round<T, 1, false>(a, s, c, ds_pairs);
    if (BWD_SHARED::LONE_DOUT && !a->dq_fragments)
        ring_release(&s->dout_ring, dout_position(c->query_at));
    ring_release(&s->query_ring, c->query_at);
    c->query_at = ring_next(&s->query_ring, c->query_at);
    c->ds_at = {c->ds_at.slot ^ 1, c->ds_at.lap ^ c->ds_at.slot};
}
