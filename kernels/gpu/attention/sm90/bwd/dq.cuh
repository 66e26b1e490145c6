/* How a step's share of dQ reaches the fp32 scratch. A cluster adds its share from registers
 * instead.
 *
 * A consumer warp stages its fragment in shared memory, and a TMA reduction adds it. One of two
 * adder threads starts that, which spares the consumers a slow proxy fence. With dq_semaphores the
 * adder first waits until the lower key tiles have added theirs. Consumers that may run a
 * FULL_PINGPONG have an adder each. Otherwise the adders take alternate rounds, so each has two for
 * its waiting. A round is named by its pipeline state.
 *
 * Where a step has two rounds the staging buffer is needed again too soon, so without dq_semaphores
 * each warp starts its own addition. */
#pragma once

#include "gpu/attention/sm90/fragment.cuh"
#include "shared.cuh"

template <int DIM> DEVICE_FN bool uses_adders(const attn_bwd_args *a) {
    return DQ_ROUNDS(DIM) == 1 || a->dq_semaphores;
}

/* `ds_at` counts the steps. */
template <int DIM> DEVICE_FN pipeline_state dq_round(pipeline_state ds_at, int round) {
    return DQ_ROUNDS(DIM) == 1 ? ds_at : pipeline_state{round, (uint32_t)ds_at.stage};
}

/* The adder that a warp's round goes to, and that adder's phase. */
template <BWD_TEMPLATE>
DEVICE_FN pipeline_state adder_of(BWD_SHARED *, int warp, pipeline_state round) {
    return BWD_SHARED::FULL_PINGPONG ? pipeline_state{warp / 4, (uint32_t)round.stage} : round;
}

/* The panel of dQ that a warpgroup computes; at DIM 64 they divide the rows instead. They
 * alternate at the third of three, and the other gets -1. */
template <int DIM> DEVICE_FN int dq_panel(int warpgroup, pipeline_state round) {
    if (DQ_ROUNDS(DIM) == 1 || round.stage == 0) return warpgroup;
    return DIM == 256 ? 2 + warpgroup : warpgroup == (int)round.phase ? 2 : -1;
}

template <BWD_TEMPLATE>
DEVICE_FN void start_adding(const attn_bwd_args *a, BWD_SHARED *s, int warp, int tile,
                            pipeline_state round) {
    constexpr int TILE_FRAGMENTS = BWD_QUERY_TILE(DIM) * DIM / FRAGMENT_FLOATS;
    const int panel = dq_panel<DIM>(warp / 4, round);
    const int fragment = DIM == 64 ? warp : warp % 4 * (DIM / PANEL) + panel;
    if (DIM != 192 || panel >= 0)
        tma_reduce_add(a->dq_fragments +
                           ((int64_t)tile * TILE_FRAGMENTS + fragment) * FRAGMENT_FLOATS,
                       s->staging[warp], FRAGMENT_FLOATS);
}

/* The warp's staging buffer, once TMA has read what it held before `round`. */
template <BWD_TEMPLATE>
DEVICE_FN float *claim_staging(const attn_bwd_args *a, BWD_SHARED *s, int warp,
                               pipeline_state round) {
    if (uses_adders<DIM>(a))
        pipeline_wait_released(&s->dq_pipeline,
                               adder_of(s, warp, pipeline_previous(&s->dq_pipeline, round)));
    else
        tma_wait_group_read();
    __syncwarp();
    return s->staging[warp];
}

template <BWD_TEMPLATE>
DEVICE_FN void hand_to_adder(BWD_SHARED *s, int warp, pipeline_state round) {
    __syncwarp();
    mbarrier_arrive_warp(&s->dq_pipeline.full[adder_of(s, warp, round).stage]);
}

/* Stages the warp's fragment and sends it off. `tile` is read only where there are no adders. */
template <BWD_TEMPLATE>
DEVICE_FN void stage_dq(const attn_bwd_args *a, BWD_SHARED *s, int warp, const float (&dq)[32],
                        pipeline_state round, int tile = 0) {
    store_fragments(claim_staging(a, s, warp, round), dq);
    if (uses_adders<DIM>(a)) return hand_to_adder(s, warp, round);
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
        start_adding(a, s, warp, tile, round);
        tma_commit_group();
    }
    __syncwarp();
}

/* A consumer warp's last act. The adders find a negative tile in their next step. */
template <BWD_TEMPLATE>
DEVICE_FN void end_dq(const attn_bwd_args *a, BWD_SHARED *s, int warp, pipeline_state next_round) {
    claim_staging(a, s, warp, next_round);
    if (!uses_adders<DIM>(a)) return;
    hand_to_adder(s, warp, {0, 0});
    if (!BWD_SHARED::FULL_PINGPONG) hand_to_adder(s, warp, {1, 0});
}

/* The fence that ends a turn takes most of a step, which an adder that has a round in every step
 * cannot spare. So where a warp is free, its thread, the poster, ends the turn for both. */
template <BWD_TEMPLATE> DEVICE_FN bool has_poster(const attn_bwd_args *a, const BWD_SHARED *) {
    return BWD_SHARED::FULL_PINGPONG && a->dq_semaphores && !is_ragged(&a->batch);
}

/* A negative tile dismisses it. */
template <BWD_TEMPLATE>
DEVICE_FN void hand_to_poster(BWD_SHARED *s, pipeline_state round, int tile) {
    tma_wait_group();
    fence_proxy_async_global();
    pipeline_wait_empty(&s->landed_pipeline, {0, round.phase});
    if (round.stage == 0) s->landed_tile = tile;
    mbarrier_arrive(&s->landed_pipeline.full[0]);
}

template <BWD_TEMPLATE> DEVICE_FN void post_tiles(const attn_bwd_args *a, BWD_SHARED *s) {
    for (uint32_t phase = 0;; phase ^= 1) {
        pipeline_wait_full(&s->landed_pipeline, {0, phase});
        const int tile = s->landed_tile;
        if (tile < 0) return;
        mbarrier_arrive(&s->landed_pipeline.empty[0]);
        red_release_increment(a->dq_semaphores + SEMAPHORES_PER_TILE * tile);
    }
}

template <BWD_TEMPLATE> DEVICE_FN void add_dq(const attn_bwd_args *a, BWD_SHARED *s, int adder) {
    constexpr bool FULL_PINGPONG = BWD_SHARED::FULL_PINGPONG,
                   ALTERNATES = !FULL_PINGPONG && DQ_ROUNDS(DIM) == 1;
    pipeline_state step = {ALTERNATES ? adder : 0, 0};
    for (pipeline_state round = {adder, 0};; round.phase ^= 1) {
        pipeline_wait_full(&s->dq_pipeline, round);
        const dq_target target = s->dq_targets[step.phase][step.stage];
        if (target.tile < 0) {
            if (has_poster(a, s)) hand_to_poster(s, round, target.tile);
            return;
        }
        const int summed_head =
            KIND == KIND_PLAIN && FULL_PINGPONG ? s->summed_heads[step.phase][step.stage] : -1;
        int *counter = a->dq_semaphores + SEMAPHORES_PER_TILE * target.tile +
                       (ALTERNATES || has_poster(a, s) ? 0 : adder);
        fence_proxy_async();
        if (a->dq_semaphores) semaphore_wait(counter, target.earlier);
#pragma unroll 1
        for (int warp = 0; warp < BWD_SHARED::WARPS_PER_ADDER; warp++)
            start_adding(a, s, FULL_PINGPONG ? 4 * adder + warp : warp, target.tile, round);
        tma_commit_group();
        tma_wait_group_read();
        mbarrier_arrive(&s->dq_pipeline.empty[adder]);
        if (has_poster(a, s))
            hand_to_poster(s, round, target.tile);
        else if (a->dq_semaphores)
            semaphore_post(counter);
        if (summed_head >= 0) semaphore_post(&a->dq_warp.summed[summed_head]);
        step = pipeline_next(&s->query_pipeline,
                             ALTERNATES ? pipeline_next(&s->query_pipeline, step) : step);
    }
}
