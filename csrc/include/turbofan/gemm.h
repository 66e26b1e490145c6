/* Matrix products over groups of rows, with gathered factors and fused epilogues. */
#ifndef TURBOFAN_GEMM_H
#define TURBOFAN_GEMM_H

#include "glu.h"
#include "groups.h"

/* Element (i, k) of a factor, where k is summed over, is at i * stride + k * depth_stride. */
typedef struct {
    const void *data;
    tfan_dtype dtype;
    int64_t stride, depth_stride;
    int64_t group_stride; /* between the matrices of a stack */

    /* Optional, along the dimension that is in groups: row r is the data's row gather[r], or zeros
     * if that is not from 0 to source_rows - 1. */
    const int32_t *gather;
    int64_t source_rows;

    /* With scales, `data` is a copy of a tfan_grouped_fp8, and the dtype and strides are not read.
     * Of a gathered one, only a plain copy of source_rows will do, by rows or blocks. */
    const float *scales;
    tfan_format format;
    tfan_scaling scaling;
} tfan_factor;

/* Its rows are dense. */
typedef struct {
    void *data;
    tfan_dtype dtype;
    int64_t stride, group_stride;
} tfan_product;

typedef enum {
    /* c[i, j] = sum over k of a[i, k] * b[g][j, k] + bias[g][j], for each row i of each group g */
    TFAN_RAGGED_M,
    /* c[g][i, j] = sum over the rows k of group g of a[i, k] * b[j, k], which for none is 0 */
    TFAN_RAGGED_K,
} tfan_ragged;

/* Sums are in fp32, in an order that the sizes fix. Rows in no group are never part of one.
 *
 * The factors have one dtype, and c has that or fp32. Or both are FP8, b being E4M3 (or its FNUZ
 * form), and c has any dtype. Then they have one scaling, except that a stack has tiles for blocks.
 * At most one factor is gathered. */
typedef struct {
    tfan_ragged ragged;
    tfan_groups groups;
    int64_t m, n, k; /* each at most 2^30 */
    tfan_factor a, b;
    tfan_product c;
    bool accumulates; /* adds to c, after rounding to its dtype */

    /* TFAN_RAGGED_M only. */
    const void *bias; /* optional: dense [count][n], in c's dtype */
    bool zeros_rest;  /* c's rows in no group become 0; otherwise they are not written */
} tfan_gemm_params;

/* The next two are TFAN_RAGGED_M, with neither `accumulates` nor `zeros_rest`. Their other matrices
 * are dense, in c's dtype, and rows in no group are not written.
 *
 * y = glu(h), for the product h = c, rounded to its dtype, whose rows have the gate's half first.
 */
typedef struct {
    tfan_gemm_params gemm; /* c.data is optional */
    tfan_glu_options options;
    void *y;                      /* [m, n / 2]; optional beside `quantized_y` */
    tfan_grouped_fp8 quantized_y; /* optional: of y, rounded to its dtype */
} tfan_gemm_glu_fwd_params;

/* The backward of weights[i] * glu(h)[i], whose gradient is the product. Each result is optional.
 */
typedef struct {
    tfan_gemm_params gemm; /* with no bias; of c, only the dtype is read */
    tfan_glu_options options;
    const void *h;        /* [m, 2 * n] */
    const float *weights; /* [m] */
    void *dh;             /* [m, 2 * n] */
    void *weighted_y;     /* [m, n]: the forward's result again, for the next weight's gradient */
    float *dweights;      /* [m]; rows in no group get unspecified values */
    tfan_grouped_fp8 quantized_dh, quantized_y; /* of those two, rounded to their dtype */
} tfan_gemm_glu_bwd_params;

TFAN_API tfan_status tfan_gemm_workspace(const tfan_gemm_params *p, const tfan_device *device,
                                         size_t *bytes);
TFAN_API tfan_status tfan_gemm(const tfan_gemm_params *p, const tfan_device *device,
                               tfan_workspace workspace);

TFAN_API tfan_status tfan_gemm_glu_fwd_workspace(const tfan_gemm_glu_fwd_params *p,
                                                 const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_gemm_glu_fwd(const tfan_gemm_glu_fwd_params *p, const tfan_device *device,
                                       tfan_workspace workspace);
TFAN_API tfan_status tfan_gemm_glu_bwd_workspace(const tfan_gemm_glu_bwd_params *p,
                                                 const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_gemm_glu_bwd(const tfan_gemm_glu_bwd_params *p, const tfan_device *device,
                                       tfan_workspace workspace);

#endif
