/* The backward's consumers at head dim 256, where the dK and dV of 64 keys exceed one warpgroup's
 * registers. Both take the same keys. The first computes P and sums dV; the second computes dS and
 * sums dK.
 *
 * A warp passes its P to its partner in its own staging buffer, and a cap's derivatives in the
 * partner's room for a bias. Both are free again once the partner has staged dS. */
#pragma once

#include "consumer.cuh"

enum { PARTNER_DISTANCE = 4 };

DEVICE_FN int partner_barrier(const bwd_consumer *c) { return 1 + c->warp % PARTNER_DISTANCE; }

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void step_for_dv(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer *c,
                           const bwd_work *work, float (&dv)[DIM / 2]) {
    float p[32];
    uint32_t pairs[16];
    step_facts<32> facts;
    wgmma_fence();
    start_scores<T, false>(p, s, c);
    read_facts(&facts, a, s, c, true); /* late, since the partner waits for this product */
    work_out_facts(&facts, a, s, c, work);
    wgmma_wait<0>();
    fence_registers(p);
    adjust_scores<T>(p, a, s, c, work, &facts, bias_staging(s, c->warp + PARTNER_DISTANCE));
    exponentiate(p, s, c, &facts);
    store_fragments(claim_staging(a, s, c->warp, dq_round<DIM>(c->ds_at, 0)), p);
    named_barrier_arrive(partner_barrier(c), 2 * LANES);

    if (facts.drops) {
#pragma unroll
        for (int i = 0; i < 32; i++) p[i] = if_kept(facts.kept, i, p[i]);
    }
    pack<T>(pairs, p);
    pipeline_wait_full(&s->dout_pipeline, dout_position(c->query_at));
    fence_registers(pairs);
    fence_registers(dv);
    if (a->dv.tensor.data) start_key_gradient<T>(dv, pairs, dout_buffer(s, 0));
    mbarrier_arrive_warp(&s->ds_pipeline.full[c->ds_at.stage]);
    wgmma_wait<0>();
    fence_registers(pairs);
    fence_registers(dv);
    pipeline_release(&s->dout_pipeline, dout_position(c->query_at));
    pipeline_wait_full(&s->ds_pipeline, c->ds_at);
    if (a->dq_fragments) compute_dq<T>(a, s, c->warp, this_step(c), 0);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void step_for_dk(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer *c,
                           const bwd_work *work, float (&dk)[DIM / 2]) {
    float p[32], ds[32];
    uint32_t pairs[16];
    step_facts<32> facts;
    read_facts(&facts, a, s, c, false);
    pipeline_wait_full(&s->dout_pipeline, dout_position(c->query_at));
    wgmma_fence();
    start_scores<T, true>(ds, s, c);
    work_out_facts(&facts, a, s, c, work);
    wgmma_wait<0>();
    fence_registers(ds);
    pipeline_release(&s->dout_pipeline, dout_position(c->query_at));
    named_barrier_sync(partner_barrier(c), 2 * LANES);
    load_fragments(p, s->staging[c->warp - PARTNER_DISTANCE]);
    differentiate<T>(ds, pairs, p, s, c, &facts);
    pack_ds<T>(pairs, ds, a, s, c, work, bias_staging(s, c->warp));
    exchange_ds(s, c, pairs);

    fence_registers(dk);
    use_ds<T, true>(a, s, c, dk, pairs);
    wgmma_wait<0>();
    fence_registers(pairs);
    fence_registers(dk);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void take_tile_by_roles(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                  const bwd_work *work, int steps) {
    const bool sums_dv = c->warp < PARTNER_DISTANCE;
    float sums[DIM / 2];
    begin_key_tile(a, s, c, work, sums_dv);
    clear(sums);
#pragma unroll 1
    for (; steps > 0; steps--) {
        pipeline_wait_full(&s->query_pipeline, c->query_at);
        if (sums_dv)
            step_for_dv<T>(a, s, c, work, sums);
        else
            step_for_dk<T>(a, s, c, work, sums);
        if (a->dq_fragments) compute_dq<T>(a, s, c->warp, this_step(c), 1);
        end_step(a, s, c);
    }
    pipeline_release(&s->key_pipeline, {});
    store_key_gradient<T>(a, s, c, work, sums_dv ? &a->dv : &a->dk, sums);
}
