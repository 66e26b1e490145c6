/* The optimiser's kernels, for any GPU. They read dtypes at run time, so each has one variant. */
#pragma once

#include "shared/optim.h"

enum { OPTIM_THREADS = 256 };

/* These take scan_args: a block for each chunk, and then one block. */
EXTERN_C const void *const scan_chunks_kernel;
EXTERN_C const void *const sum_chunks_kernel;

/* These take adamw_args: a thread for each tensor, and then a block for each part of a chunk. */
EXTERN_C const void *const count_steps_kernel;
EXTERN_C const void *const update_chunks_kernel;
