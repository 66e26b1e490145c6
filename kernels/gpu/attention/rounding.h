/* The kernel that rounds attention's q, k and v to block-scaled E4M3, all in one launch. */
#pragma once

#include "batch.h"
#include "shared/attention_fp8.h"

enum { ROUNDING_THREADS = 256 };

/* Its blocks are numbered as [tensor batch][tiles][heads], from `first_block` on. */
typedef struct {
    tfan_attn_tensor from, to;
    batch_side side;
    int heads, dim, tiles, first_block;
} attn_rounding_part;

typedef struct {
    attn_rounding_part parts[3];
} attn_rounding_args;

typedef struct {
    tfan_dtype dtype;
    int dim; /* the largest head dim that it takes */
    const void *kernel;
} attn_rounding_variant;

/* The narrowest of each dtype comes first. */
EXTERN_C const attn_rounding_variant attn_rounding_variants[];
