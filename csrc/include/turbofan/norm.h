/* Norms. */
#ifndef TURBOFAN_NORM_H
#define TURBOFAN_NORM_H

#include "quantize.h"
#include "rows.h"

/* In fp32, over each row, with gain = weight, or 1 + weight when zero-centred, or 1 without one:
 *     s = x, or x + residual rounded to the residual's dtype
 *     c = s - mean(s) for LayerNorm, s for RMSNorm
 *     y = c / sqrt(mean(c^2) + eps) * gain + bias */
typedef struct {
    tfan_row_shape shape;
    tfan_vector weight; /* optional */
    float eps;
    bool subtract_mean; /* LayerNorm rather than RMSNorm */
    bool zero_centered;
} tfan_norm;

typedef struct {
    tfan_norm norm;
    tfan_rows x;
    tfan_rows residual; /* optional; x's dtype or fp32 */
    tfan_vector bias;   /* optional, LayerNorm only */
    tfan_rows y;        /* result in x's dtype; may be x itself */
    tfan_rows sum;      /* result s, given with residual and in its dtype; may be residual itself */
} tfan_norm_fwd_params;

/* The row statistics are computed again from s, so the forward saves nothing else. Weight and bias
 * gradients are the same bits on every run on one model of device. */
typedef struct {
    tfan_norm norm;
    tfan_rows s;         /* the forward's sum, or its x if it had none; dy's dtype or fp32 */
    tfan_rows dy;        /* gradient of y */
    tfan_rows dsum;      /* gradient of sum, in s's dtype; optional */
    tfan_rows dx;        /* result in dy's dtype; optional */
    tfan_rows dresidual; /* the same values in s's dtype; optional */
    tfan_vector dweight; /* optional, and only with a weight */
    tfan_vector dbias;   /* optional, LayerNorm only */
    tfan_accumulation accumulation; /* of those two */
} tfan_norm_bwd_params;

/* Every call checks its eps so: it is finite in fp32, and not negative. A failure calls it `name`.
 */
TFAN_API tfan_status tfan_check_eps(const char *name, double eps);

/* `p` points to `count` norms, 1 or 2. Two must agree in their kind and in the dtypes of their
 * rows, and share one GPU launch. */
TFAN_API tfan_status tfan_norm_fwd(const tfan_norm_fwd_params *p, int count,
                                   const tfan_device *device);
TFAN_API tfan_status tfan_norm_bwd_workspace(const tfan_norm_bwd_params *p, int count,
                                             const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_norm_bwd(const tfan_norm_bwd_params *p, int count,
                                   const tfan_device *device, tfan_workspace workspace);

/* One norm that also quantises y, or dx, as a matrix of the norm's rows. That result itself may
 * then be NULL. If it is given, its rows are evenly spaced, whatever the fold. A row may be summed
 * in another order than above, which does not depend on the copies that are wanted. */
TFAN_API tfan_status tfan_norm_quantize_fwd_workspace(const tfan_norm_fwd_params *p,
                                                      const tfan_quantize_request *request,
                                                      const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_norm_quantize_fwd(const tfan_norm_fwd_params *p,
                                            const tfan_quantize_request *request,
                                            const tfan_device *device, tfan_workspace workspace);
TFAN_API tfan_status tfan_norm_quantize_bwd_workspace(const tfan_norm_bwd_params *p,
                                                      const tfan_quantize_request *request,
                                                      const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_norm_quantize_bwd(const tfan_norm_bwd_params *p,
                                            const tfan_quantize_request *request,
                                            const tfan_device *device, tfan_workspace workspace);

#endif
