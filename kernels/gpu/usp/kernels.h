/* The kernels around a ring's blocks, for any GPU. Each thread works alone. */
#pragma once

#include "shared/usp.h"
#include "shared/usp_merge.h"

enum { USP_THREADS = 256 };

/* A thread takes `columns` neighbouring elements. The argument is a tfan_attn_merge_params. */
typedef struct {
    tfan_dtype dtype;
    int columns;
    const void *kernel;
} attn_merge_variant;

EXTERN_C const attn_merge_variant attn_merge_variants[];
EXTERN_C const void *const usp_describe_kernel;
EXTERN_C const void *const usp_order_kernel;
