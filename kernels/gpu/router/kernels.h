/* What the router's launcher and its kernels agree on. */
#pragma once

#include "shared/router.h"

enum { ROUTE_THREADS = 256, FACTORS_BATCH = 4 };

/* A warp takes a token at a time. Block b has part b / sequences of sequence b % sequences, and
 * writes that sequence's sums in that row of `partials`. Each warp has its own in shared memory. */
typedef struct {
    tfan_route_fwd_params p;
    float *partials;
    int64_t partial_stride;
} route_fwd_args;

/* By rising `items`, the most experts that a lane holds. */
typedef struct {
    int items;
    const void *fwd, *bwd;
} route_variant;

EXTERN_C const route_variant route_variants[];

/* One block. */
EXTERN_C const void *const balance_loss_kernel;
/* A thread takes FACTORS_BATCH elements of dlogits, and as many of the weight. */
EXTERN_C const void *const gating_factors_kernel;
