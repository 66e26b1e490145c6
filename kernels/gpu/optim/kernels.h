/* The optimiser's kernels, for any GPU. They read dtypes at run time, so each has one variant. */
#pragma once

#include "shared/optim.h"

/* A tile is the elements that a block updates at once. */
enum { OPTIM_THREADS = 256, THREAD_ELEMENTS = 4, OPTIM_TILE = OPTIM_THREADS * THREAD_ELEMENTS };

/* These take scan_args: a block for each chunk, and then one block. */
EXTERN_C const void *const scan_chunks_kernel;
EXTERN_C const void *const sum_chunks_kernel;

/* These take adamw_args: a thread for each tensor, and then a block for each part of a chunk. */
EXTERN_C const void *const count_steps_kernel;
EXTERN_C const void *const update_chunks_kernel;        /* for state that is all fp32 */
EXTERN_C const void *const update_16_bit_chunks_kernel; /* for any */

/* It takes tfan_copy_state_params: a block for each tile. */
EXTERN_C const void *const copy_state_kernel;
