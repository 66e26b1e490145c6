/* What the launchers and the portable attention kernels agree on: arguments and variants. */
#pragma once

#include "gpu/attention/passes.h"

/* What both passes read. A block takes one tile of one head, in the order of place_ranked. */
typedef struct {
    tfan_attn_tensor q, k, v;
    attn_batch batch;
    attn_options options;
    tile_marks marks; /* by query in the forward, and by key in the backward */
    int heads, dim, dim_v;
    float scale_log2; /* scale * log2(e), positive */
    int block_heads;  /* those that blocks take, in all sequences */
    int tiles;        /* in one head, as for scratch */
    int section_tiles;
} portable_problem;

typedef struct {
    portable_problem problem;
    tfan_attn_tensor out;
    float *lse;
    int8_t *remainder; /* optional */
    const float *sink;
    int group; /* query heads for each key head */
} portable_fwd_args;

typedef struct {
    portable_problem problem; /* its blocks take key heads times splits */
    tfan_attn_tensor dout;
    const float *stats;
    float *dq_fragments; /* optional */
    /* Optional, and zeros at first. The blocks number themselves as they start, and count in
     * `dq_semaphores` how many key tiles have added to each query tile, which they then do in
     * order. */
    int *blocks_started, *dq_semaphores;
    attn_key_gradient dk, dv;
    head_division division;
    int query_tiles;        /* in one head of scratch */
    tfan_attn_matrix dbias; /* optional; starts as zeros */
    float dbias_factor;
    bool deterministic;
    /* For a short variant. If it is given, blocks take tiles of queries, and write only this. */
    tfan_attn_tensor dq;
} portable_bwd_args;

/* Tables list each kind's narrow variants first, and end with a row of zeros. */
EXTERN_C const attn_variant attn_fwd_portable_variants[];
EXTERN_C const attn_variant attn_bwd_portable_variants[];

/* For attn_bwd_finish_args. A block takes a panel's columns of FINISH_STRIPS * 16 rows. */
enum { FINISH_THREADS = 128, FINISH_STRIPS = 2 };
EXTERN_C const void *const attn_finish_portable_bf16_kernel;
EXTERN_C const void *const attn_finish_portable_f16_kernel;
