/* The parts of a backward that every GPU shares: its scratch, and the kernels around the main one.
 */
#pragma once

#include "plan.h"

typedef struct {
    const attn_variant *main;
    attn_batch batch; /* as scratch has it */
    head_division division;
    int query_tiles, key_tiles; /* in one head of scratch */
    int64_t all_query_tiles, all_key_tiles;
    bool sums_dq;   /* in scratch */
    bool orders_dq; /* key tiles add to dq in a fixed order */
    /* dq has a second sum, which a head's query tiles use from `first_twice_summed` on. */
    bool sums_twice;
    int first_twice_summed;

    /* What the main kernel leaves to prepare and to finish; see their arguments. */
    int zeroed_tiles, dq_warps;

    float *stats, *dq_fragments;
    const int *first_unrounded;
    attn_key_gradient dk, dv;
} bwd_plan;

/* For a GPU that holds `blocks` of the variant at once. */
tfan_status plan_backward(const tfan_attn_bwd_params *bwd, const attn_variant *variant, int blocks,
                          bwd_plan *plan);
void take_backward_scratch(bwd_plan *plan, scratch_divider *divider);

bool needs_main_kernel(const tfan_attn_bwd_params *bwd);

/* Also writes dsink and zeroes dbias. `dq_semaphores` and the counters are optional. */
tfan_status run_prepare(const tfan_attn_bwd_params *bwd, const bwd_plan *plan, int *dq_semaphores,
                        int *counters, int counter_count, const tfan_device *device);

/* A kernel for attn_bwd_finish_args. */
typedef struct {
    const void *kernel;
    int threads, fragments; /* of a block */
} finisher;

tfan_status run_finish(const tfan_attn_bwd_params *bwd, const bwd_plan *plan, finisher how,
                       const tfan_device *device);
