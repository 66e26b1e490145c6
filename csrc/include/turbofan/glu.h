/* Gated linear units. */
#ifndef TURBOFAN_GLU_H
#define TURBOFAN_GLU_H

#include "quantize.h"
#include "rows.h"

typedef enum {
    TFAN_SILU,      /* g * sigmoid(alpha * g) */
    TFAN_GELU,      /* g * Phi(g), the normal distribution function */
    TFAN_GELU_TANH, /* its approximation by tanh */
} tfan_activation;

/* y = activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset), in fp32. A value past the
 * limit gets no gradient. */
typedef struct {
    tfan_activation activation;
    float alpha; /* positive; 1 unless the activation is TFAN_SILU */
    float limit; /* 0 for none */
    float offset;
} tfan_glu_options;

/* The inputs of both passes. All tensors of a call have gate's dtype.
 *
 * A packed row has 2 * cols elements: the gate's and then up's, or alternating if `interleaved`. */
typedef struct {
    tfan_row_shape shape; /* y's; at most 2^29 columns */
    tfan_rows gate, up;
    bool interleaved; /* `gate` then has packed rows, and `up` is absent */
    const void *bias; /* optional: a packed row, which is added first */
    tfan_glu_options options;
} tfan_glu;

typedef struct {
    tfan_glu glu;
    void *y;                         /* dense result; optional beside `quantized` */
    tfan_quantize_request quantized; /* of y */
} tfan_glu_fwd_params;

/* Results are dense and optional. A call has either the first two, or those that are packed. */
typedef struct {
    tfan_glu glu;
    tfan_rows dy;
    void *dgate, *dup;
    void *dh; /* both gradients, in packed rows. It may be the input, if that lies alike */
    bool dh_is_scratch;              /* it spares workspace, and may be left as it is */
    tfan_quantize_request quantized; /* of dh */
    void *dbias; /* the fp32 sum of dh's rows, in a fixed order; it needs dh or `quantized` */
} tfan_glu_bwd_params;

TFAN_API tfan_status tfan_check_glu_options(const tfan_glu_options *options);

/* Only `quantized` and `dbias` need a workspace. */
TFAN_API tfan_status tfan_glu_fwd_workspace(const tfan_glu_fwd_params *p, const tfan_device *device,
                                            size_t *bytes);
TFAN_API tfan_status tfan_glu_fwd(const tfan_glu_fwd_params *p, const tfan_device *device,
                                  tfan_workspace workspace);
TFAN_API tfan_status tfan_glu_bwd_workspace(const tfan_glu_bwd_params *p, const tfan_device *device,
                                            size_t *bytes);
TFAN_API tfan_status tfan_glu_bwd(const tfan_glu_bwd_params *p, const tfan_device *device,
                                  tfan_workspace workspace);

#endif
