/* What the launchers and the row kernels (norms and softmax) agree on.
 *
 * A team of threads works on one row. Each operation has two kinds of kernel. A resident kernel
 * reads the row once, in 16-byte packets, and keeps it in registers. A streaming kernel takes any
 * width and alignment, and reads single elements once for each pass. */
#pragma once

#include "shared/rows.h"
#include "turbofan/norm.h"
#include "turbofan/softmax.h"

enum {
    ROW_MAX_THREADS = 512,
    ROW_FEW_THREADS = 256,                  /* for kernels whose threads need more registers */
    TEAM_MAX_THREADS = 8 * ROW_MAX_THREADS, /* in the largest cluster */
    TEAM_MAX_VALUES = 4,                    /* that one reduction combines */
    TEAM_BARRIER_BYTES =
        16, /* shared memory starts with two barriers; the reduction slots follow */
    /* A block that sums down columns has COLUMN_ROWS rows of threads, each with one packet. */
    COLUMN_PACKET = 4,
    COLUMN_SPAN = 64,
    COLUMN_ROWS = 16,
    COLUMN_THREADS = COLUMN_ROWS * COLUMN_SPAN / COLUMN_PACKET,
    FEW_ROWS = 4 * COLUMN_ROWS, /* the most that the backward for few rows takes */
};

typedef struct {
    int blocks;       /* that work on these rows; a multiple of the launch's cluster size */
    int team_log2;    /* a team has 2^team_log2 threads in each of its blocks */
    int cluster_log2; /* and spans 2^cluster_log2 blocks, which is 1 or the launch's cluster size */
    int rows_ahead;   /* how far ahead teams ask L2 for rows; 0 for not at all */
    bool pools_teams; /* a block adds up its teams' partial sums */
} row_plan;

/* A launch serves two jobs: the first takes its plan's blocks, and the second any that are left. */
typedef struct {
    tfan_norm_fwd_params p[2];
    row_plan plan[2];
} norm_fwd_args;

typedef struct {
    tfan_norm_bwd_params p[2];
    row_plan plan[2];
    /* [partial rows][partial_row_stride] in fp32, or NULL. A resident kernel writes one row for
     * each block or cluster, and a streaming kernel one for each team. A resident kernel's only row
     * may be the result itself, in any dtype. */
    tfan_vector dweight_partials[2], dbias_partials[2];
} norm_bwd_args;

/* The row is normalised as (s - shift - mean) * rstd. */
typedef struct {
    float rstd, mean, shift, unused;
} saved_stats;

/* For both kernels of the backward for few rows. */
typedef struct {
    tfan_norm_bwd_params p[2];
    row_plan plan[2];
    int column_blocks[2];
    saved_stats *stats[2]; /* [rows]; NULL if the row kernel writes any weight gradients itself */
} norm_bwd_few_args;

/* result = the sum of the rows of `partials`, in a fixed order. */
typedef struct {
    tfan_vector result;
    const float *partials;
    int rows, cols, blocks;
} partial_sum;

typedef struct {
    partial_sum sums[4];
} partial_sum_args;

typedef struct {
    tfan_softmax_fwd_params p;
    row_plan plan;
} softmax_fwd_args;

typedef struct {
    tfan_softmax_bwd_params p;
    row_plan plan;
} softmax_bwd_args;

/* What a kernel is compiled for. */
typedef struct {
    tfan_dtype dtype, sum_dtype;
    bool subtract_mean;
    tfan_dtype weight_dtype; /* and the bias's; 0 for kernels that look at it at run time */
} row_kind;

/* Tables end with a row of zeros. */
typedef struct {
    row_kind kind;
    int elements; /* that a thread holds; 0 for a streaming kernel */
    int max_threads;
    const void *kernel;
} row_variant;

EXTERN_C const row_variant norm_fwd_variants[];
EXTERN_C const row_variant norm_bwd_variants[];
EXTERN_C const row_variant norm_bwd_row_variants[];
EXTERN_C const row_variant norm_bwd_column_variants[];
EXTERN_C const row_variant softmax_fwd_variants[];
EXTERN_C const row_variant softmax_bwd_variants[];
EXTERN_C const void *const partial_sum_kernel;

SHARED_FN int64_t partial_row_stride(int64_t cols) { return round_up(cols, COLUMN_PACKET); }

/* Elements in a packet of a row of this dtype. */
SHARED_FN int packet_elements(tfan_dtype dtype) { return 16 / dtype_bytes(dtype); }
