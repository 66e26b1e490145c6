/* Which columns of a softmax row are visible, and the CPU kernels. */
#pragma once

#include <math.h>

#include "common.h"
#include "turbofan/softmax.h"

/* One past the last column that the causal mask leaves to this row. */
SHARED_FN int softmax_visible_columns(const tfan_softmax_fwd_params *p, int64_t row) {
    if (p->causal_rows == 0) return (int)p->shape.cols;
    const int64_t position =
        row <= UINT32_MAX ? (uint32_t)row % (uint32_t)p->causal_rows : row % p->causal_rows;
    return (int)max_i64(position + p->shape.cols - p->causal_rows - p->later_rows + 1, 0);
}

/* Additive padding masks use a large negative number for "hidden". Stored as bfloat16, -1e9 rounds
 * to -998244352, so the line is drawn there. */
SHARED_FN float hiding_bias(tfan_dtype dtype) {
    return dtype == TFAN_F16 ? -65504.0f : dtype == TFAN_BF16 ? -998244352.0f : -1e9f;
}

SHARED_FN float add_bias(float logit, float bias, tfan_dtype dtype) {
    return bias <= hiding_bias(dtype) ? -INFINITY : logit + bias;
}

/* The params have been checked. */
void softmax_fwd_cpu(const tfan_softmax_fwd_params *p, const tfan_device *device);
void softmax_bwd_cpu(const tfan_softmax_bwd_params *p, const tfan_device *device);
