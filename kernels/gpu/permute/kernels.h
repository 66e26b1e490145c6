/* What the permutation kernels and their launcher agree on. */
#pragma once

#include "shared/permute.h"

enum { PERMUTE_THREADS = 256 };

/* ---- Sorting ---- */

/* A block writes the sums of the first 0 to `count` sizes, none above `limit`. Negative ones count
 * as 0. Each block's sizes start an int32_t after the last's, and the sums may take their place. */
typedef struct {
    tfan_indices sizes;
    int32_t *sums; /* [count + 1, blocks] */
    int count, limit;
} prefix_sum_args;

/* A block is one warp, and has a segment of the routes, of which a lane holds SORT_ITEMS at a time.
 * Its shared memory has an int for each bin. */
enum { SORT_ITEMS = 8 };

typedef struct {
    tfan_sort_routes_params p;
    /* [blocks + 1, bins]: each segment's routes in each bin, and then those of all earlier ones */
    int32_t *counts;
    int segment;
} sort_args;

EXTERN_C const void *const prefix_sum_kernel;
EXTERN_C const void *const count_routes_kernel;
EXTERN_C const void *const place_routes_kernel;

/* ---- Sums of terms ---- */

/* With groups, the sums are of bands rather than tokens, and top_k is not read. */
typedef struct {
    tfan_combine_params p;
    tfan_dtype y_dtype;
    tfan_groups groups;
    int group_rows;
    int row_threads; /* that share a sum */
} sum_terms_args;

/* A thread has `items` packets of `elements`, and loads those of `terms` at once. With several
 * items it takes no more terms than that. A table lists a dtype's variants by rising `terms`. */
typedef struct {
    tfan_dtype dtype;
    int elements, items, terms;
    const void *kernel;
} permute_variant;

EXTERN_C const permute_variant sum_terms_variants[];

/* A thread adds up one column of one group's bands. */
typedef struct {
    tfan_group_sums_params p;
    const float *bands;
} sum_bands_args;

EXTERN_C const void *const sum_bands_kernel;

/* A warp takes one route. The argument is a tfan_row_dots_params. */
EXTERN_C const permute_variant row_dots_variants[];

/* ---- Adding rows. A thread has one column of one slice of the terms. ---- */

enum { SLICE_TERMS = 16 };

typedef struct {
    tfan_add_rows_params p;
    /* [slices, cols]: the sum of a slice's first terms, if their target is the last slice's too */
    float *remainders;
} add_rows_args;

typedef struct {
    tfan_dtype dtype, total_dtype;
    const void *kernel;
} add_rows_variant;

EXTERN_C const add_rows_variant add_slices_variants[]; /* one for each pair of dtypes */
EXTERN_C const void *const add_remainders_kernel;
