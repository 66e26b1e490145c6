/* What the launcher and the kernels of sm_90's GEMM agree on.
 *
 * A block makes tiles of 128 x 256, in steps that are 128 bytes deep. A step's factors are six
 * panels of 64 rows by 128 bytes, two of a and four of b. A panel's rows are the factor's, or if
 * that is transposed they go along its depth. Results leave in such panels too.
 *
 * TMA clips a box only at the edges of its tensor. To clip at a group's, a matrix is given as a
 * window that slides: the tensor [position][row of the box][column], whose two strides are the
 * same. A box that starts some rows outside its window then loses so many. */
#pragma once

#include "gpu/sm90/hardware.h"
#include "shared/gemm.h"
#include "shared/glu.h"

enum {
    TILE_ROWS = 128,
    TILE_COLS = 256,
    HALF_COLS = TILE_COLS / 2,
    PANEL_ROWS = 64,
    GEMM_THREADS = 3 * WARPGROUP,
    GEMM_CLUSTER = 2,
};

typedef enum {
    GEMM_RAGGED_M,   /* 16-bit factors */
    GEMM_RAGGED_K,   /* the same, both transposed */
    GEMM_FP8,        /* a step has a scale for each of a's rows and b's panels */
    GEMM_FP8_BLOCKS, /* and for each of b's rows */
    GEMM_KINDS
} gemm_kind;

typedef enum { EPILOGUE_PLAIN, EPILOGUE_GLU, EPILOGUE_GLU_BWD } gemm_epilogue;

/* RESULT_GATE is also a plain epilogue's c. The backward's are dh's halves and weighted_y. */
enum { RESULT_GATE = GATE, RESULT_UP = UP, RESULT_Y, RESULT_FP8, RESULTS };

typedef struct {
    tensor_map map; /* unless it is gathered */
    bool is_transposed;

    /* As factor_scales. */
    const float *scales;
    uint32_t by_group, by_row, by_block;
} gemm_factor;

/* Only a is ever gathered. */
typedef struct {
    const int32_t *sources; /* NULL if it is not */
    const char *data;
    uint32_t rows, stride_bytes, row_bytes;
} gemm_gather;

typedef struct {
    gemm_factor factors[FACTORS];
    tensor_map results[RESULTS], h;
    bool writes[RESULTS];
    int result_cols;
    gemm_gather gather;

    tfan_ragged ragged;
    tfan_groups groups;
    int m, n, k;
    /* A tile's second half lies `half_step` rows of b after its first. Under EPILOGUE_GLU those are
     * the gate's and up's, and a tile gives half as many columns. */
    int tile_cols, half_step, tiles_across;
    bool zeros_rest, accumulates, sums_in_fp32, a_is_e5m2;
    bool transposes;   /* GEMM_RAGGED_K only: c is [n, m] */
    uint32_t *counter; /* starts at 0, and hands out the units after each cluster's first */

    gemm_epilogue epilogue;
    const void *bias;
    const float *column_scales; /* b's, if they are rowwise */
    glu_formula formula;
    float *y_scales;
    const float *weights;
    float *dweights; /* [tiles_across][dweights_stride] */
    int64_t dweights_stride;
} gemm_args;

typedef struct {
    const void *kernel;
    int shared_bytes;
} gemm_variant;

/* By whether the 16-bit type is fp16 or else bf16. */
EXTERN_C const gemm_variant gemm_sm90_variants[2][GEMM_KINDS];
