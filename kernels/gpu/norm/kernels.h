/* What the norms' launcher and their kernels agree on. */
#pragma once

#include "gpu/rows/kernels.h"
#include "shared/norm.h"

/* A row_variant's key, from the dtypes of x (T) and of the sum (R), and from subtract_mean. The
 * forward's also has the dtype of the weight and the bias (W). */
#define NORM_KEY(T, R, CENTRE) ((int)(T) + 4 * (int)(R) + 16 * (int)(CENTRE))
#define NORM_FWD_KEY(T, R, CENTRE, W) (NORM_KEY(T, R, CENTRE) + 32 * (int)(W))

typedef struct {
    tfan_norm_fwd_params p[ROW_JOBS];
    row_plan plan[ROW_JOBS];
} norm_fwd_args;

enum { DWEIGHT, DBIAS }; /* the column sums */

typedef struct {
    tfan_norm_bwd_params p[ROW_JOBS];
    row_plan plan[ROW_JOBS];
    row_partials partials;
} norm_bwd_args;

/* The most that the backward for few rows takes. */
enum { FEW_ROWS = 4 * COLUMN_ROWS };

/* The row is normalised as (s - shift - mean) * rstd. */
typedef struct {
    float rstd, mean, shift, unused;
} saved_stats;

/* For both kernels of the backward for few rows. */
typedef struct {
    tfan_norm_bwd_params p[ROW_JOBS];
    row_plan plan[ROW_JOBS];
    int column_blocks[ROW_JOBS];
    /* [rows]; NULL if the row kernel writes any weight gradients itself. */
    saved_stats *stats[ROW_JOBS];
} norm_bwd_few_args;

EXTERN_C const row_variant norm_fwd_variants[];
EXTERN_C const row_variant norm_bwd_variants[];
EXTERN_C const row_variant norm_bwd_row_variants[];
EXTERN_C const row_variant norm_bwd_column_variants[];
