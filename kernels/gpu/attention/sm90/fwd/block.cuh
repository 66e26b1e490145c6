/* Attention forward on sm_90.
 *
 * A persistent, warp-specialised block has a producer thread (producer.cuh) and CONSUMERS
 * warpgroups that own 64 queries each. A consumer's step is
 *
 *     start S = Q K(j)^T;  start O += P V(j-1);  softmax of S;  P = S
 *
 * and steps run on across query tiles: the first S of a tile starts together with the last P V of
 * the tile before. Consumers ping-pong (sm90/pingpong.cuh), so that one's softmax runs beside
 * another's products. */
#pragma once

#include "gpu/attention/fp8_gate.cuh"
#include "producer.cuh"
#include "steps.cuh"

/* A plain variant has a loop of its own for the steps that need no hiding. */
template <tfan_dtype T, FWD_TEMPLATE>
DEVICE_FN void take_later_steps(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c) {
#pragma unroll 1
    while (c->key_tile >= c->first_key_tile) {
        if (KIND != KIND_PLAIN || is_at_edge(c)) {
            step<T, SAME_TILE>(a, s, c);
            continue;
        }
        const int last_plain = max(c->plain_begin, c->first_key_tile);
#pragma unroll 1
        do step<T, SAME_TILE, false>(a, s, c);
        while (c->key_tile >= last_plain);
    }
}

template <tfan_dtype T, FWD_TEMPLATE>
DEVICE_FN void consume(const attn_fwd_args *a, FWD_SHARED *s, int warp) {
    FWD_CONSUMER c = {};
    c.warpgroup = warp / 4;
    c.warp_row = warp * FRAGMENT_ROWS;
    if (!take_work(a, s, &c)) return;
    if (c.warpgroup == CONSUMERS - 1) pingpong_pass(pingpong_of<CONSUMERS>(CONSUMERS - 1));

    step<T, NO_PRODUCT>(a, s, &c);
    pipeline_state tile;
    for (;;) {
        take_later_steps<T>(a, s, &c);
        tile = c.q_at;
        c.q_at = pipeline_next(&s->q_pipeline, tile);
        if (!take_work(a, s, &c)) break;
        step<T, EARLIER_TILE>(a, s, &c, tile);
    }
    /* One more turn, so that every arrival at a barrier meets its wait. */
    const int warpgroup = uniform((int)threadIdx.x / WARPGROUP - 1);
    pingpong_wait(pingpong_of<CONSUMERS>(warpgroup));
    start_output<T>(s, &c);
    if (warpgroup < CONSUMERS - 1) pingpong_pass(pingpong_of<CONSUMERS>(warpgroup));
    await_output(s, &c);
    end_tile<T>(a, s, &c, tile, c.softmax);
}

template <tfan_dtype T, FWD_TEMPLATE> DEVICE_FN void run_block(const attn_fwd_args *a) {
    auto *s = (FWD_SHARED *)block_shared_memory();
    static_assert(sizeof *s <= SM90_SHARED_BYTES, "the tiles exceed shared memory");
    if (threadIdx.x == 0) {
        if (KIND != KIND_FP8) {
            prefetch_tensor_map(&a->q);
            prefetch_tensor_map(&a->k);
            prefetch_tensor_map(&a->v);
        }
        pipeline_init(&s->q_pipeline, FWD_SHARED::WARPS * WARP_ARRIVALS);
        pipeline_init(&s->k_pipeline, FWD_SHARED::WARPS * WARP_ARRIVALS);
        pipeline_init(&s->v_pipeline, FWD_SHARED::WARPS * WARP_ARRIVALS);
        trimmer_init(&s->trim);
        mbarrier_init_fence();
    }
    __syncthreads();
    pdl_wait();
    if (is_closed(&a->gate)) return;

    const int warp = uniform(warp_index());
    if (warp < 4) {
        setmaxnreg_dec<CONSUMERS == 3 ? 32 : KIND == KIND_FP8 ? 24 : 40>();
        if (warp == 0 && elect_one()) produce(a, s);
        if (warp == 1 && trims<KIND>(a)) trim_tiles(&s->trim);
    } else {
        setmaxnreg_inc<CONSUMERS == 3 ? 160 : KIND == KIND_FP8 ? 240 : 232>();
        consume<T>(a, s, warp - 4);
    }
}

#define FWD_VARIANT(T, DIM, CONSUMERS, KIND, kernel)                                               \
    {T,                                                                                            \
     DIM,                                                                                          \
     KIND,                                                                                         \
     64 * (CONSUMERS),                                                                             \
     fwd_shared<DIM, CONSUMERS, KIND>::KEY_TILE,                                                   \
     ((CONSUMERS) + 1) * WARPGROUP,                                                                \
     sizeof(fwd_shared<DIM, CONSUMERS, KIND>),                                                     \
     (const void *)(kernel)}
