/* The backward's consumers at head dims 64 and 128, without options and when all three gradients
 * are wanted. Each owns 64 keys, as in by_keys.cuh, but they ping-pong at the tensor cores. A
 * turn starts
 *
 *     dQ of the step before;  dV;  dK;  S and dP of the next step
 *
 * and P and dS are then computed during the other's turn. dQ needs both consumers' dS, and coming a
 * step late it never waits for that. */
#pragma once

#include "consumer.cuh"
#include "gpu/sm90/pingpong.cuh"

/* There are registers to read the lse of this many scores ahead of their product. */
enum { EARLY_STATS = 32 };

/* The fence for dS takes hundreds of cycles. Where P and dS take longer than a turn, it goes there.
 */
DEVICE_FN bool fences_late(int dim) { return dim == 64; }

/* What a consumer holds for a key tile. */
template <int DIM> struct key_sums {
    float dk[DIM / 2], dv[DIM / 2];
    uint32_t p[BWD_QUERY_TILE(DIM) / 4], ds[BWD_QUERY_TILE(DIM) / 4]; /* of the step, packed */
};

/* Starts the next step's S and dP, behind the dV and dK of the last one unless it IS_FIRST, and
 * ends the turn. They use the registers of those products' operands. */
template <tfan_dtype T, bool IS_FIRST, BWD_TEMPLATE, int COUNT>
DEVICE_FN void start_step(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                          key_sums<DIM> *sums, step_facts<COUNT> *facts, float (&lse)[COUNT],
                          float (&p)[COUNT], float (&ds)[COUNT]) {
    const pipeline_state last = c->query_at;
    if (!IS_FIRST) c->query_at = pipeline_next(&s->query_pipeline, last);
    pipeline_wait_full(&s->query_pipeline, c->query_at);
    read_facts<true>(facts, a, s, c, true);
    if (!IS_FIRST) {
        wgmma_wait<1>();
        fence_registers(sums->p);
        fence_registers(sums->dv);
    }
    read_stats<0, EARLY_STATS>(lse, s->stats[c->query_at.stage]);
    wgmma_fence();
    start_scores<T, false>(p, s, c);
    if (!IS_FIRST) {
        wgmma_wait<1>();
        fence_registers(sums->ds);
        fence_registers(sums->dk);
        pipeline_release(&s->query_pipeline, last);
        wgmma_fence();
    }
    start_scores<T, true>(ds, s, c);
    if (!IS_FIRST) pingpong_pass(pingpong_of<2>(c->warp / 4));
}

/* Computes the next step's P and dS, and stages dS. Its buffer is free once the other consumer has
 * published the step between, which it does after its dQ from that buffer. */
template <tfan_dtype T, bool IS_FIRST, BWD_TEMPLATE>
DEVICE_FN void next_ds(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                       key_sums<DIM> *sums) {
    constexpr int COUNT = BWD_QUERY_TILE(DIM) / 2;
    float p[COUNT], ds[COUNT], lse[COUNT];
    step_facts<COUNT> facts;
    start_step<T, IS_FIRST>(a, s, c, sums, &facts, lse, p, ds);

    wgmma_wait<1>();
    fence_registers(p);
    hide_outside_band(p, c, late_uniform(facts.query));
    read_stats<EARLY_STATS, COUNT>(lse, s->stats[c->query_at.stage]);
    exponentiate(p, lse, &facts);
    wgmma_wait<0>();
    fence_registers(ds);
    differentiate<T>(ds, sums->p, p, s, c, &facts);
    pack<T>(sums->ds, ds);
    if (!IS_FIRST) {
        pipeline_wait_full(&s->ds_pipeline, c->ds_at);
        c->ds_at = ds_after(c->ds_at);
    }
    stage_ds(s, c, sums->ds);
    if (!fences_late(DIM)) fence_proxy_async();
    fence_registers(sums->p);
    fence_registers(sums->ds);
}

/* The first part of a turn. */
template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void start_gradients(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer *c,
                               key_sums<DIM> *sums, bool is_first) {
    const uint8_t *q = q_buffer(s, c->query_at.stage), *dout = dout_buffer(s, c->query_at.stage);
    fence_registers(sums->dv);
    fence_registers(sums->dk);
    pingpong_wait(pingpong_of<2>(c->warp / 4));
    if (!is_first) {
        const pipeline_state last = {c->ds_at.stage ^ 1, 0};
        float dq[32];
        start_dq<T>(dq, s, c->warp, last, 0);
        start_key_gradient<T>(sums->dv, sums->p, dout);
        if (fences_late(DIM)) fence_proxy_async();
        wgmma_wait<1>();
        fence_registers(dq);
        publish_ds(s, c);
        stage_dq(a, s, c->warp, dq, last);
        start_key_gradient<T>(sums->dk, sums->ds, q);
    } else {
        start_key_gradient<T>(sums->dv, sums->p, dout);
        if (fences_late(DIM)) fence_proxy_async();
        publish_ds(s, c);
        start_key_gradient<T>(sums->dk, sums->ds, q);
    }
}

/* Ends the last turn, releases the keys and sends the last step's dQ. */
template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void drain(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c, key_sums<DIM> *sums) {
    pingpong_pass(pingpong_of<2>(c->warp / 4));
    wgmma_wait<0>();
    fence_registers(sums->p);
    fence_registers(sums->ds);
    fence_registers(sums->dv);
    fence_registers(sums->dk);
    leave_queries(s, c);
    float dq[32];
    pipeline_wait_full(&s->ds_pipeline, c->ds_at);
    start_dq<T>(dq, s, c->warp, c->ds_at, 0);
    wgmma_wait<0>();
    fence_registers(dq);
    pipeline_release(&s->key_pipeline, {});
    stage_dq(a, s, c->warp, dq, c->ds_at);
    c->ds_at = ds_after(c->ds_at);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void take_tile_in_pingpong(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                     const bwd_work *work, int steps) {
    key_sums<DIM> sums;
    begin_key_tile(a, s, c, work, true);
    clear(sums.dk);
    clear(sums.dv);
    if (steps > 0) {
        next_ds<T, true>(a, s, c, &sums);
#pragma unroll 1
        for (int step = 0;;) {
            start_gradients<T>(a, s, c, &sums, step == 0);
            if (++step == steps) break;
            next_ds<T, false>(a, s, c, &sums);
        }
        drain<T>(a, s, c, &sums);
    } else {
        pipeline_release(&s->key_pipeline, {});
    }
    store_key_gradient<T>(a, s, c, work, &a->dk, sums.dk);
    store_key_gradient<T>(a, s, c, work, &a->dv, sums.dv);
}
