/* Attention backward on sm_90: the main kernel, between prepare and finish (passes.h).
 *
 * A persistent block holds one tile of K and V and streams past it the Q and dO tiles of every
 * query head that uses them. Each of two consumer warpgroups owns 64 keys and works on transposed
 * scores, so P and dS go into the next products straight from registers:
 *
 *     S^T = K Q^T      P = 2^(S * scale_log2 - lse)      dV += P^T dO
 *     dP^T = V dO^T    dS = P * (dP - row sum)           dK += dS^T Q      dQ += dS K
 *
 * dQ needs both consumers' dS, which they exchange in shared memory; each computes half of it and
 * adds that to fp32 scratch. dK and dQ get their factor `scale` when they are written.
 *
 * FP8 variants work on rounded copies. That of head dim 128 computes S and dP in FP8. Its other
 * products stay in 16 bits: P and dS would need scales, and dK and dV have no registers for a bank
 * (fp8_bank.cuh).
 *
 * The consumers go through these products together (bwd_by_keys.cuh) or in turns
 * (bwd_in_turns.cuh, and bwd_wide_turns.cuh at head dim 192). At head dim 256 they divide the
 * products instead of the keys (bwd_by_roles.cuh), and two blocks can share dQ (bwd_as_twins.cuh).
 */
#pragma once

#include "by_keys.cuh"
#include "by_roles.cuh"
#include "cluster.cuh"
#include "pingpong.cuh"
#include "producer.cuh"
#include "wide_pingpong.cuh"

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void take_tile(const attn_bwd_args *a, BWD_SHARED *s, bwd_consumer *c,
                         const bwd_work *work, int steps) {
    const bool wants_all = a->dq_fragments && a->dk.tensor.data && a->dv.tensor.data;
    if constexpr (BWD_SHARED::IN_TURNS)
        if (wants_all) return take_tile_in_turns<T>(a, s, c, work, steps);
    if constexpr (DIM == 192)
        if (wants_all && steps > 0) return take_tile_in_wide_turns<T>(a, s, c, work, steps);
    if constexpr (KIND == KIND_TWINS)
        take_tile_as_twins<T>(a, s, c, work, steps);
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
    if (BWD_SHARED::TAKES_TURNS && warp >= 4) end_turn(turn_of<2>(1));
    for (unsigned number = 0;; number++) {
        ring_wait_full(&s->key_ring, {0, number % 2});
        const bwd_work *work = &s->work[number % 4];
        const int steps = uniform(work->steps);
        if (steps < 0) break;
        take_tile<T>(a, s, &c, work, steps);
        if (DQ_ROUNDS(DIM) == 2 && has_steward(a, s)) {
            __syncwarp();
            if (elect_one()) semaphore_post(&a->upkeep.summed[head_of(a, work)]);
            __syncwarp();
        }
    }
    if (BWD_SHARED::TAKES_TURNS && warp < 4) begin_turn(turn_of<2>(0));
    if constexpr (KIND == KIND_TWINS)
        cluster_sync(); /* a block must outlive the copies from it and the arrivals at it */
    else
        end_dq(a, s, warp, dq_round<DIM>(c.ds_at, 0));
}

template <BWD_TEMPLATE> DEVICE_FN void init_shared(BWD_SHARED *s) {
    constexpr int ALL = CONSUMER_WARPS * WARP_ARRIVALS, BLOCKS = BWD_SHARED::BLOCKS;
    ring_init(&s->key_ring, ALL, BLOCKS);
    ring_init(&s->query_ring, ALL);
    ring_init(&s->dout_ring, ALL);
    ring_init(&s->dq_ring, 1, BWD_SHARED::WARPS_PER_ADDER * WARP_ARRIVALS);
    ring_init(&s->ds_ring, BLOCKS * ALL, KIND == KIND_TWINS ? CONSUMER_WARPS / 2 : ALL);
    trimmer_init(&s->trim);
    s->steward.is_ending = false;
    if (KIND == KIND_TWINS) {
        ring_init(&s->weights_ring, ALL / 2);
        ring_init(&s->mailbox.sent, 1);
        s->mailbox.lap = 0;
    }
    mbarrier_init_fence();
}

template <tfan_dtype T, BWD_TEMPLATE>
static __global__ void __launch_bounds__(3 * WARPGROUP, 1) attn_bwd(KERNEL_ARGS(attn_bwd_args) a) {
    auto *s = (BWD_SHARED *)block_shared_memory();
    static_assert(sizeof *s <= 227 * 1024, "the tiles exceed shared memory");
    if (threadIdx.x == 0) init_shared(s);
    KIND == KIND_TWINS ? cluster_sync() : __syncthreads();
    pdl_wait();

    const int warp = uniform((int)threadIdx.x / LANES);
    if (warp < 4) {
        setmaxnreg_dec<BWD_SHARED::PRODUCER_REGISTERS>();
        if (warp == 0 && elect_one()) produce(&a, s);
        if (warp == 1 && is_ragged(&a.batch)) trim_tiles(&s->trim);
        if (warp == 1 && has_steward(&a, s)) keep_dq<T, DIM, KIND>(&a, &s->steward);
        if (warp >= 2 && KIND != KIND_TWINS && a.dq_fragments && uses_adders<DIM>(&a) &&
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
