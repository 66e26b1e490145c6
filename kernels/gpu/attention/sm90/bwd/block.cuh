/* Attention backward on sm_90: the main kernel, between prepare and finish (passes.h).
 *
 * A persistent, warp-specialised block holds one tile of K and V and streams past it the Q and dO
 * tiles of every query head that uses them. Each of two consumer warpgroups owns 64 keys and works
 * on transposed scores, so P and dS go into the next products straight from registers:
 *
 *     S^T = K Q^T      P = 2^(S * scale_log2 - lse)      dV += P^T dO
 *     dP^T = V dO^T    dS = P * (dP - row sum)           dK += dS^T Q      dQ += dS K
 *
 * dQ needs both consumers' dS, which they exchange in shared memory; each computes half of it and
 * adds that to fp32 scratch. dK and dQ get their factor `scale` when they are written.
 *
 * The FP8 variant, of head dim 128, computes S and dP in FP8. Its other products stay in
 * 16 bits, on rounded copies: P and dS would need scales, and dK and dV have no registers for a
 * promoted accumulator (fwd/fp8_promotion.cuh).
 *
 * The consumers go through these products together (by_keys.cuh) or in ping-pong
 * (pingpong.cuh, and wide_pingpong.cuh at head dim 192). At head dim 256 they divide the
 * products instead of the keys (by_roles.cuh), and a 2-CTA cluster can share dQ (cluster.cuh).
 */
#pragma once

#include "by_keys.cuh"
#include "by_roles.cuh"
#include "cluster.cuh"
#include "gpu/attention/fp8_gate.cuh"
#include "pingpong.cuh"
#include "producer.cuh"
#include "wide_pingpong.cuh"

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void take_tile(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                         const bwd_work *work, int steps) {
    const bool wants_all = a->dq_fragments && a->dk.tensor.data && a->dv.tensor.data;
    if constexpr (BWD_SHARED::FULL_PINGPONG)
        if (wants_all) return take_tile_in_pingpong<T>(a, s, c, work, steps);
    if constexpr (DIM == 192)
        if (wants_all && steps > 0) return take_tile_in_wide_pingpong<T>(a, s, c, work, steps);
    if constexpr (KIND == KIND_CLUSTER)
        take_tile_in_cluster<T>(a, s, c, work, steps);
    else if constexpr (DIM == 256)
        take_tile_by_roles<T>(a, s, c, work, steps);
    else
        take_tile_by_keys<T>(a, s, c, work, steps);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void consume(const attn_bwd_args *a, BWD_SHARED *s, int warp) {
    bwd_consumer c = {};
    c.warp = warp;
    c.warp_row = (DIM == 256 ? warp % PARTNER_DISTANCE : warp) * FRAGMENT_ROWS;
    if (BWD_SHARED::PINGPONG && warp >= 4) pingpong_pass(pingpong_of<2>(1));
    for (unsigned number = 0;; number++) {
        pipeline_wait_full(&s->key_pipeline, {0, number % 2});
        const bwd_work *work = &s->work[number % 4];
        const int steps = uniform(work->steps);
        if (steps < 0) break;
        take_tile<T>(a, s, &c, work, steps);
        if (DQ_ROUNDS(DIM) == 2 && has_dq_warp(a, s)) {
            __syncwarp();
            if (elect_one()) semaphore_post(&a->dq_warp.summed[head_of(a, work)]);
            __syncwarp();
        }
    }
    if (BWD_SHARED::PINGPONG && warp < 4) pingpong_wait(pingpong_of<2>(0));
    if constexpr (KIND == KIND_CLUSTER)
        cluster_sync(); /* a block must outlive the copies from it and the arrivals at it */
    else
        end_dq(a, s, warp, dq_round<DIM>(c.ds_at, 0));
}

template <BWD_TEMPLATE> DEVICE_FN void init_shared(BWD_SHARED *s) {
    constexpr int ALL = CONSUMER_WARPS * WARP_ARRIVALS, BLOCKS = BWD_SHARED::BLOCKS;
    pipeline_init(&s->key_pipeline, ALL, BLOCKS);
    pipeline_init(&s->query_pipeline, ALL);
    pipeline_init(&s->dout_pipeline, ALL);
    pipeline_init(&s->dq_pipeline, 1, BWD_SHARED::WARPS_PER_ADDER * WARP_ARRIVALS);
    pipeline_init(&s->ds_pipeline, BLOCKS * ALL, KIND == KIND_CLUSTER ? CONSUMER_WARPS / 2 : ALL);
    pipeline_init(&s->landed_pipeline, 1, 2);
    trimmer_init(&s->trim);
    s->dq_warp.is_ending = false;
    if (KIND == KIND_CLUSTER) {
        pipeline_init(&s->weights_pipeline, ALL / 2);
        pipeline_init(&s->mailbox.sent, 1);
        s->mailbox.phase = 0;
    }
    mbarrier_init_fence();
}

template <tfan_dtype T, BWD_TEMPLATE>
static __global__ void __launch_bounds__(3 * WARPGROUP, 1) attn_bwd(KERNEL_ARGS(attn_bwd_args) a) {
    auto *s = (BWD_SHARED *)block_shared_memory();
    static_assert(sizeof *s <= SM90_SHARED_BYTES, "the tiles exceed shared memory");
    if (threadIdx.x == 0) init_shared(s);
    KIND == KIND_CLUSTER ? cluster_sync() : __syncthreads();
    pdl_wait();
    if (DIM == FP8_BWD_DIM && KIND != KIND_GENERAL && is_closed(&a.gate)) return;

    const int warp = uniform(warp_index());
    if (warp < 4) {
        setmaxnreg_dec<BWD_SHARED::PRODUCER_REGISTERS>();
        if (warp == 0 && elect_one()) produce(&a, s);
        if (warp == 1 && is_ragged(&a.batch)) trim_tiles(&s->trim);
        if (warp == 1 && has_dq_warp(&a, s)) run_dq_warp<T, DIM, KIND>(&a, &s->dq_warp);
        if (warp == 1 && has_poster(&a, s) && elect_one()) post_tiles(&a, s);
        if (warp >= 2 && KIND != KIND_CLUSTER && a.dq_fragments && uses_adders<DIM>(&a) &&
            elect_one())
            add_dq(&a, s, warp - 2);
    } else {
        setmaxnreg_inc<(504 - BWD_SHARED::PRODUCER_REGISTERS) / 2>();
        consume<T>(&a, s, warp - 4);
    }
}

#define BWD_VARIANT(T, DIM, KIND)                                                                  \
    {T,                                                                                            \
     DIM,                                                                                          \
     KIND,                                                                                         \
     BWD_QUERY_TILE(DIM),                                                                          \
     bwd_shared<DIM, KIND>::ALL_KEYS,                                                              \
     3 * WARPGROUP,                                                                                \
     sizeof(bwd_shared<DIM, KIND>),                                                                \
     (const void *)attn_bwd<T, DIM, KIND>}
