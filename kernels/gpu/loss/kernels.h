/* What the loss's launcher and its kernels agree on. */
#pragma once

#include "gpu/rows/kernels.h"
#include "shared/loss.h"

enum {
    LOSS_MAX_THREADS = 1024,
    LOSS_BATCH = 4, /* packets that a thread has in flight */
};

typedef struct {
    tfan_loss_fwd_params p;
    /* So many of a row's first packets wait in shared memory for the gradient's pass. */
    int stashed;
} loss_fwd_args;

/* By the logits' dtype. A block of whole warps takes a row. */
EXTERN_C const void *const loss_fwd_kernels[];
EXTERN_C const void *const loss_bwd_kernels[];

/* Their blocks have LOSS_MAX_THREADS: a thread for each token, and one block for all. */
EXTERN_C const void *const loss_merge_kernel;
EXTERN_C const void *const loss_reduce_kernel;
