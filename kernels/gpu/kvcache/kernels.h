/* What the launcher and the kernels over a cache agree on.
 *
 * The queries of all heads that share a key head are the *rows* of one product, as
 * [seq_q][heads in the group]. A sequence's keys are cut in *splits*, in proportion to its length,
 * which only the GPU knows. A block takes a tile of rows through one split. */
#pragma once

#include "gpu/attention/variants.h"
#include "shared/kvcache.h"

enum { CACHE_PASS_THREADS = 256, MERGE_COLUMNS = 32 };

typedef struct {
    tfan_kvcache_params p;
    tfan_attn_tensor queries; /* q, or its turned copy */

    int key_tile;
    int spare_splits;      /* in all, beyond one for each sequence */
    int32_t *first_splits; /* [batch + 1]: splits are numbered through the batch */
    int32_t *lengths;      /* [batch]: each sequence's keys from position 0 on */

    /* Of sequences that have several splits: [splits][seq_q][heads], and for the first [dim_v]. */
    float *partial_out, *partial_lse;

    attn_options options;
    float scale_log2;
    int group, row_tiles;
} kvcache_args;

/* The first block plans the splits, if there are queries. In the others a warp takes a row: it
 * appends a key or a value, or turns a query. */
EXTERN_C const void *const kvcache_prepare_kernel;

/* A warp merges at least MERGE_COLUMNS of a query's splits, or writes NaN if its sequence has a
 * fault. */
EXTERN_C const void *const kvcache_merge_kernel;

/* `query_tile` counts rows. Narrow head dims come first, and among those the taller tile. The table
 * ends with a row of zeros. */
EXTERN_C const attn_variant kvcache_variants[];
