/* The backward's consumers up to head dim 192: each owns 64 keys, and their dK and dV. */
#pragma once

#include "consumer.cuh"

/* Computes P and dS, packed. */
template <tfan_dtype T, BWD_TEMPLATE, int PAIRS>
DEVICE_FN void compute_ds(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer *c,
                          const bwd_work *work, uint32_t (&p_pairs)[PAIRS],
                          uint32_t (&ds_pairs)[PAIRS]) {
    /* Changing 64 scores takes registers that dP would hold. */
    constexpr bool LATE_DP = KIND == KIND_GENERAL && DIM == 64;
    float p[2 * PAIRS], ds[2 * PAIRS];
    step_facts<2 * PAIRS> facts;
    read_facts(&facts, a, s, c, true);
    wgmma_fence();
    start_scores<T, false>(p, s, c);
    if (!LATE_DP) start_scores<T, true>(ds, s, c);
    work_out_facts(&facts, a, s, c, work);
    if (KIND == KIND_GENERAL && a->options.cap_out != 0)
        claim_staging(a, s, c->warp, dq_round<DIM>(c->ds_at, 0));

    wgmma_wait<!LATE_DP>();
    fence_registers(p);
    adjust_scores<T>(p, a, s, c, work, &facts, s->staging[c->warp]);
    if (LATE_DP) {
        fence_registers(p);
        wgmma_fence();
        start_scores<T, true>(ds, s, c);
    }
    exponentiate(p, s, c, &facts);

    wgmma_wait<0>();
    fence_registers(ds);
    differentiate<T>(ds, p_pairs, p, s, c, &facts);
    pack_ds<T>(ds_pairs, ds, a, s, c, work, s->staging[c->warp]);
    fence_registers(p_pairs);
}

/* At head dim 192, dK leaves no registers for S and dP at once. So dS comes from the packed P, once
 * that has been added to dV. */
template <tfan_dtype T, BWD_TEMPLATE, int PAIRS>
DEVICE_FN void compute_dv_and_ds(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer *c,
                                 const bwd_work *work, float (&dv)[VALUE_DIM(DIM) / 2],
                                 uint32_t (&ds_pairs)[PAIRS], bool wants_dv) {
    static_assert(KIND != KIND_GENERAL, "it takes no options");
    const int stage = c->query_at.stage;
    float p[2 * PAIRS], ds[2 * PAIRS];
    uint32_t p_pairs[PAIRS];
    step_facts<2 * PAIRS> facts;
    read_facts(&facts, a, s, c, true);
    wgmma_fence();
    start_scores<T, false>(p, s, c);
    wgmma_wait<0>();
    fence_registers(p);
    hide_outside_band(p, c, facts.query);
    exponentiate(p, s, c, &facts);
    pack<T>(p_pairs, p);

    fence_registers(p_pairs);
    fence_registers(dv);
    /* Passes at once, but keeps ptxas from starting dP sooner, which would spill. */
    pipeline_wait_full(&s->query_pipeline, c->query_at);
    wgmma_fence();
    start_scores<T, true>(ds, s, c);
    if (wants_dv) start_key_gradient<T>(dv, p_pairs, dout_buffer(s, stage));
    wgmma_wait<0>();
    fence_registers(ds);
    fence_registers(p_pairs);
    fence_registers(dv);
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++)
        ds[i] = (i % 2 ? high_of_pair<T>(p_pairs[i / 2]) : low_of_pair<T>(p_pairs[i / 2])) *
                (ds[i] - stat_of_register(s->stats[stage] + BWD_QUERY_TILE(DIM), i));
    pack<T>(ds_pairs, ds);
    fence_registers(ds_pairs);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void step_by_keys(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                            const bwd_work *work, float (&dk)[DIM / 2],
                            float (&dv)[VALUE_DIM(DIM) / 2]) {
    constexpr int PAIRS = BWD_QUERY_TILE(DIM) / 4;
    const int stage = c->query_at.stage;
    uint32_t p_pairs[PAIRS], ds_pairs[PAIRS];
    pipeline_wait_full(&s->query_pipeline, c->query_at);
    if constexpr (DIM == 192)
        compute_dv_and_ds<T>(a, s, c, work, dv, ds_pairs, a->dv.tensor.data);
    else
        compute_ds<T>(a, s, c, work, p_pairs, ds_pairs);
    fence_registers(dv);
    fence_registers(dk);

    /* Each branch ends its own products. If they met before the wait, ptxas 13.3 and later would
     * serialise the whole kernel's. */
    if (DIM != 192 && a->dv.tensor.data) {
        start_key_gradient<T>(dv, p_pairs, dout_buffer(s, stage));
        use_ds<T, false>(a, s, c, dk, ds_pairs);
        wgmma_wait<0>();
    } else {
        use_ds<T, false>(a, s, c, dk, ds_pairs);
        wgmma_wait<0>();
    }
    if constexpr (DIM != 192) fence_registers(p_pairs);
    fence_registers(ds_pairs);
    fence_registers(dv);
    fence_registers(dk);
    if (DQ_ROUNDS(DIM) == 2 && a->dq_fragments) compute_dq<T>(a, s, c->warp, this_step(c), 1);
    end_step(a, s, c);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void take_tile_by_keys(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                 const bwd_work *work, int steps) {
    float dk[DIM / 2], dv[VALUE_DIM(DIM) / 2];
    begin_key_tile(a, s, c, work, true);
    clear(dk);
    clear(dv);
#pragma unroll 1
    for (; steps > 0; steps--) step_by_keys<T>(a, s, c, work, dk, dv);
    pipeline_release(&s->key_pipeline, {});
    store_key_gradient<T>(a, s, c, work, &a->dk, dk);
    store_key_gradient<T>(a, s, c, work, &a->dv, dv);
}
