/* What the plan and the kernels of any operator over rows agree on.
 *
 * A team of threads works on one row. A resident kernel reads the row once, in 16-byte packets, and
 * keeps it in registers. A streaming kernel takes any width and alignment, and reads single
 * elements once for each pass. In a persistent kernel of either kind a team takes every n-th row,
 * and can keep partial sums down the columns. */
#pragma once

#include "shared/rows.h"

enum {
    /* A launch serves one or two matrices: the first job takes its plan's blocks, and the second
     * any that are left. */
    ROW_JOBS = 2,
    ROW_MAX_THREADS = 512,
    ROW_FEW_THREADS = 256,                  /* for kernels whose threads need more registers */
    TEAM_MAX_THREADS = 8 * ROW_MAX_THREADS, /* in the largest cluster */
    TEAM_MAX_VALUES = 4,                    /* that one reduction combines */
    /* Shared memory starts with two barriers. The reduction slots follow. */
    TEAM_BARRIER_BYTES = 16,
};

typedef struct {
    int blocks;       /* that work on these rows; a multiple of the launch's cluster size */
    int team_log2;    /* a team has 2^team_log2 threads in each of its blocks */
    int cluster_log2; /* and spans 2^cluster_log2 blocks, which is 1 or the launch's cluster size */
    int rows_ahead;   /* how far ahead teams ask L2 for rows; 0 for not at all */
    bool asks_for_both; /* of a persistent kernel's operands, and not only for the first */
    bool pools_teams;   /* a block adds up its teams' partial sums */
} row_plan;

/* A table lists, for each key, its streaming kernel and then its resident ones by rising
 * `elements`. It ends with a row of zeros. */
typedef struct {
    int key;      /* what the kernel is compiled for, in its family's own code */
    int elements; /* that a thread holds; 0 for a streaming kernel */
    int max_threads;
    const void *kernel;
} row_variant;

/* Elements in a packet of a row of this dtype. */
SHARED_FN int packet_elements(tfan_dtype dtype) { return 16 / dtype_bytes(dtype); }

/* ---- Sums down columns ---- */

enum {
    COLUMN_SUMS = 2, /* the most that a job has */
    /* A block that makes one has COLUMN_ROWS rows of threads, each with one packet. */
    COLUMN_PACKET = 4,
    COLUMN_SPAN = 64,
    COLUMN_ROWS = 16,
    COLUMN_LOADS = 8, /* that a thread has in flight over partial sums */
    COLUMN_THREADS = COLUMN_ROWS * COLUMN_SPAN / COLUMN_PACKET,
};

/* Where a persistent kernel leaves its partial sums: [rows][partial_row_stride] in fp32, or NULL. A
 * resident kernel writes one row for each block or cluster, and a streaming kernel one for each
 * team. A resident kernel's only row may be the result itself, in any dtype. */
typedef tfan_vector row_partials[COLUMN_SUMS][ROW_JOBS];

SHARED_FN int64_t partial_row_stride(int64_t cols) { return round_up(cols, COLUMN_PACKET); }

/* result = the sum of the rows of `partials`, in a fixed order. */
typedef struct {
    tfan_vector result;
    const float *partials;
    int rows, cols, blocks;
    int span; /* a block's columns: COLUMN_SPAN, or fewer so that more threads share tall ones */
    tfan_accumulation accumulation;
} partial_sum;

typedef struct {
    partial_sum sums[COLUMN_SUMS * ROW_JOBS];
} partial_sum_args;

EXTERN_C const void *const partial_sum_kernel;
