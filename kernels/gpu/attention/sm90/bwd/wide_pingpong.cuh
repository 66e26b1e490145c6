/* The backward's consumers at head dim 192, when all three gradients are wanted. As in
 * pingpong.cuh, dQ comes a step late and they ping-pong, but registers allow a turn only
 *
 *     dQ of the step before;  dK
 *
 * and the other products start as their operands are ready. */
#pragma once

#include "by_keys.cuh"
#include "gpu/sm90/pingpong.cuh"

template <tfan_dtype T, bool IS_FIRST, BWD_TEMPLATE>
DEVICE_FN void wide_pingpong_step(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                  const bwd_work *work, float (&dk)[DIM / 2],
                                  float (&dv)[VALUE_DIM(DIM) / 2]) {
    const step_position last = step_left(s, c);
    uint32_t pairs[16];
    float dq[32];
    /* Without this, K's and V's descriptors fill the registers. ptxas 12.8 and 12.9 crash on it. */
#if __CUDACC_VER_MAJOR__ != 12
    c->warp_row = late_uniform(c->warp_row);
#endif
    pipeline_wait_full(&s->query_pipeline, c->query_at);
    compute_dv_and_ds<T>(a, s, c, work, dv, pairs, true);
    if (!IS_FIRST) {
        pipeline_wait_full(&s->ds_pipeline, c->ds_at);
        c->ds_at = ds_after(c->ds_at);
    }
    stage_ds(s, c, pairs);
    fence_registers(dk);
    pingpong_wait(pingpong_of<2>(c->warp / 4));
    if (!IS_FIRST) start_dq<T>(dq, s, c->warp, last.ds_at, 0);
    start_key_gradient<T>(dk, pairs, q_buffer(s, c->query_at.stage));
    if (IS_FIRST || uses_adders<DIM>(a)) fence_proxy_async(); /* else send_dq has one */
    if (!IS_FIRST) send_dq<1>(dq, a, s, c->warp, last, 0);
    wgmma_wait<0>();
    fence_registers(pairs);
    fence_registers(dk);
    pingpong_pass(pingpong_of<2>(c->warp / 4));
    leave_queries(s, c);
    if (!IS_FIRST) compute_dq<T>(a, s, c->warp, last, 1);
    publish_ds(s, c);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void take_tile_in_wide_pingpong(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                                          const bwd_work *work, int steps) {
    float dk[DIM / 2], dv[VALUE_DIM(DIM) / 2];
    begin_key_tile(a, s, c, work, true);
    clear(dk);
    clear(dv);
    wide_pingpong_step<T, true>(a, s, c, work, dk, dv);
#pragma unroll 1
    while (--steps > 0) wide_pingpong_step<T, false>(a, s, c, work, dk, dv);
    pipeline_wait_full(&s->ds_pipeline, c->ds_at);
    compute_dq<T>(a, s, c->warp, step_left(s, c), 0);
    compute_dq<T>(a, s, c->warp, step_left(s, c), 1);
    c->ds_at = ds_after(c->ds_at);
    pipeline_release(&s->key_pipeline, {});
    store_key_gradient<T>(a, s, c, work, &a->dk, dk);
    store_key_gradient<T>(a, s, c, work, &a->dv, dv);
}
