/* The backward's consumers at head dim 256, in a 2-CTA cluster.
 *
 * With 64 keys to a block, adding dQ to memory takes longer than the products. So two blocks take
 * 128 keys, send each other their dS, and each computes half of dQ's columns for all of them. That
 * halves the additions, which go straight from registers: there is no room to stage them.
 *
 * The consumers have the roles of by_roles.cuh. dQ comes a step late, so that nobody waits for
 * dS to travel. A buffer of dS has the block's own keys first. */
#pragma once

#include "by_roles.cuh"
#include "gpu/ptx/cluster.cuh"

enum { OWN_DS_BYTES = 64 * PANEL_ROW_BYTES, WARP_DS_BYTES = FRAGMENT_ROWS * PANEL_ROW_BYTES };

DEVICE_FN int cluster_dq_panel(int warp) { return 2 * own_rank() + warp / 4; }

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void start_cluster_dq(float (&dq)[32], BWD_SHARED *s, int warp, pipeline_state ds_at) {
    constexpr int PANEL_BYTES = 64 * PANEL_ROW_BYTES;
    const uint8_t *ds = s->ds[ds_at.stage];
    pipeline_wait_full(&s->ds_pipeline, ds_at);
    wgmma_fence();
    wgmma_tiles_tn<T, 64>(dq, ds, s->k_and_v + cluster_dq_panel(warp) * PANEL_BYTES);
    wgmma_tiles_tn<T, 64>(dq, ds + OWN_DS_BYTES, peer_k_buffer(s) + warp / 4 * PANEL_BYTES, true);
    wgmma_commit();
}

/* PENDING products have been started since dQ's. */
template <int PENDING, bool IS_LAST = false, BWD_TEMPLATE>
DEVICE_FN void add_cluster_dq(float (&dq)[32], const attn_bwd_args *a, BWD_SHARED *s, int warp,
                              step_position step) {
    constexpr int PANELS = DIM / PANEL;
    const int64_t tile = s->dq_targets[step.query_at.phase][step.query_at.stage].tile;
    float *fragment = a->dq_fragments + 4 * lane_index() +
                      ((4 * tile + warp % 4) * PANELS + cluster_dq_panel(warp)) * FRAGMENT_FLOATS;
    wgmma_wait<PENDING>();
    fence_registers(dq);
    pipeline_release(&s->ds_pipeline, step.ds_at);
    mbarrier_arrive_warp_cluster(peer_rank(), &s->ds_pipeline.empty[step.ds_at.stage]);
    if (IS_LAST) pipeline_release(&s->key_pipeline, {});
#pragma unroll
    for (int i = 0; i < 32; i += 4) red_add(fragment + i * LANES, dq + i);
}

template <tfan_dtype T, bool IS_FIRST, BWD_TEMPLATE>
DEVICE_FN void cluster_step_for_dv(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                   float (&dv)[DIM / 2]) {
    const step_position last = step_left(s, c);
    const pipeline_state lone_at = dout_position(c->query_at);
    float p[32], lse[32], dq[32];
    uint32_t pairs[16];
    step_facts<32> facts;
    pipeline_wait_full(&s->query_pipeline, c->query_at);
    read_facts<true>(&facts, a, s, c, true);
    read_stats<0, 32>(lse, s->stats[c->query_at.stage]);
    wgmma_fence();
    start_scores<T, false>(p, s, c);
    if (!IS_FIRST) start_cluster_dq<T>(dq, s, c->warp, last.ds_at);
    wgmma_wait<!IS_FIRST>();
    fence_registers(p);
    hide_outside_band(p, c, late_uniform(facts.query));
    exponentiate(p, lse, &facts);
    pipeline_wait_empty(&s->weights_pipeline, lone_at);
    store_fragments(s->staging[c->warp], p);
    named_barrier_arrive(partner_barrier(c), 2 * LANES);
    pack<T>(pairs, p);
    leave_queries(s, c);
    if (!IS_FIRST) add_cluster_dq<0>(dq, a, s, c->warp, last);

    pipeline_wait_full(&s->dout_pipeline, lone_at);
    fence_registers(pairs);
    fence_registers(dv);
    start_key_gradient<T>(dv, pairs, dout_buffer(s, 0));
    wgmma_wait<0>();
    fence_registers(pairs);
    fence_registers(dv);
    pipeline_release(&s->dout_pipeline, lone_at);
    if (!IS_FIRST) c->ds_at = ds_after(c->ds_at);
}

/* The warp's rows of the buffer of dS, once both blocks are done with what that held. */
template <BWD_TEMPLATE> DEVICE_FN uint8_t *claim_ds_rows(BWD_SHARED *s, const bwd_consumer *c) {
    pipeline_wait_empty(&s->ds_pipeline, c->ds_at);
    return s->ds[c->ds_at.stage] + c->warp_row * PANEL_ROW_BYTES;
}

template <tfan_dtype T, bool IS_FIRST, BWD_TEMPLATE>
DEVICE_FN void cluster_step_for_dk(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                   float (&dk)[DIM / 2]) {
    const step_position last = step_left(s, c);
    const pipeline_state lone_at = dout_position(c->query_at);
    float p[32], ds[32], dq[32];
    uint32_t pairs[16];
    const step_facts<32> facts = {.dp_factor = 1};
    pipeline_wait_full(&s->dout_pipeline, lone_at);
    wgmma_fence();
    start_scores<T, true>(ds, s, c);
    wgmma_wait<0>();
    fence_registers(ds);
    pipeline_release(&s->dout_pipeline, lone_at);

    pipeline_wait_full(&s->query_pipeline, c->query_at);
    named_barrier_sync(partner_barrier(c), 2 * LANES);
    load_fragments(p, s->staging[c->warp - PARTNER_DISTANCE]);
    differentiate<T>(ds, pairs, p, s, c, &facts);
    pack<T>(pairs, ds);
    fence_registers(pairs);
    pipeline_release(&s->weights_pipeline, lone_at);
    if (!IS_FIRST) c->ds_at = ds_after(c->ds_at);
    uint8_t *rows = claim_ds_rows(s, c);
    stage_ds(s, c, pairs);

    fence_registers(dk);
    if (!IS_FIRST) start_cluster_dq<T>(dq, s, c->warp, last.ds_at);
    start_key_gradient<T>(dk, pairs, q_buffer(s, c->query_at.stage));
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
        mbarrier *full = &s->ds_pipeline.full[c->ds_at.stage];
        tma_copy_cluster(peer_rank(), rows + OWN_DS_BYTES, rows, WARP_DS_BYTES, full);
        mbarrier_arrive_expect_tx(full, WARP_DS_BYTES);
    }
    __syncwarp();
    if (!IS_FIRST) add_cluster_dq<1>(dq, a, s, c->warp, last);
    wgmma_wait<0>();
    fence_registers(pairs);
    fence_registers(dk);
    leave_queries(s, c);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void take_tile_in_cluster(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                    const bwd_work *work, int steps) {
    const bool sums_dv = c->warp < PARTNER_DISTANCE;
    float sums[DIM / 2], dq[32];
    begin_key_tile(a, s, c, work, sums_dv);
    clear(sums);
    if (steps > 0) {
        if (sums_dv) {
            cluster_step_for_dv<T, true>(a, s, c, sums);
#pragma unroll 1
            while (--steps > 0) cluster_step_for_dv<T, false>(a, s, c, sums);
        } else {
            cluster_step_for_dk<T, true>(a, s, c, sums);
#pragma unroll 1
            while (--steps > 0) cluster_step_for_dk<T, false>(a, s, c, sums);
        }
        start_cluster_dq<T>(dq, s, c->warp, c->ds_at);
        add_cluster_dq<0, true>(dq, a, s, c->warp, step_left(s, c));
        c->ds_at = ds_after(c->ds_at);
    } else {
        pipeline_release(&s->key_pipeline, {});
    }
    uint8_t *staging = sums_dv ? (uint8_t *)s->staging[c->warp] : claim_ds_rows(s, c);
    store_key_gradient<T>(a, s, c, work, sums_dv ? &a->dv : &a->dk, sums, staging);
}
