/* The norms' arithmetic for one element, and their CPU kernels.
 *
 * With h the normalised row and g = dy * gain, the backward is
 *     ds = rstd * (g - mean(g) - h * mean(g * h)) + dsum      (RMSNorm has no mean(g))
 *     dweight = sum over rows of dy * h                       dbias = sum over rows of dy */
#pragma once

#include "common.h"
#include "turbofan/norm.h"

/* An absent weight is read as zeros. With ||, nvcc would branch for each element. */
SHARED_FN bool gain_adds_one(const tfan_norm *norm) {
    return norm->zero_centered | !norm->weight.data;
}

/* Adding -0 keeps every bit of a weight, the sign of a zero too. */
SHARED_FN float gain_offset(const tfan_norm *norm) { return gain_adds_one(norm) ? 1.0f : -0.0f; }

SHARED_FN float gain_of(const tfan_norm *norm, float weight) { return weight + gain_offset(norm); }

/* ds without dsum. */
SHARED_FN float norm_gradient(float g, float h, float rstd, float mean_g, float mean_gh) {
    return rstd * (g - mean_g - h * mean_gh);
}

SHARED_FN tfan_dtype norm_sum_dtype(const tfan_norm_fwd_params *p) {
    return p->residual.data ? p->residual.dtype : p->x.dtype;
}

/* The params have been checked. */
void norm_fwd_cpu(const tfan_norm_fwd_params *p, const tfan_device *device);
size_t norm_bwd_cpu_workspace(const tfan_norm_bwd_params *p);
void norm_bwd_cpu(const tfan_norm_bwd_params *p, const tfan_device *device, void *workspace);
