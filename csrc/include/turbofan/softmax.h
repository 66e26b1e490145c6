/* Softmax. */
#ifndef TURBOFAN_SOFTMAX_H
#define TURBOFAN_SOFTMAX_H

#include "rows.h"

/* y = softmax(scale * x + bias) over each row's visible columns, in fp32. Hidden columns, and rows
 * with none visible, get 0. A bias at or below -1e9, or at its dtype's minimum, hides its column.
 */
typedef struct {
    tfan_row_shape shape;
    tfan_rows x;
    tfan_rows mask; /* optional; bytes, whatever its dtype says: 0 hides a column */
    tfan_rows bias; /* optional */
    tfan_rows y;    /* result in x's dtype */
    float scale;
    /* Rows form matrices of this many, in which row i sees column j <= i + cols - causal_rows. */
    int64_t causal_rows;
    /* For a slice of causal matrices: how many rows follow it. Each hides one more column. */
    int64_t later_rows;
} tfan_softmax_fwd_params;

/* dlogits = y * (dy - sum(y * dy)), the gradient of scale * x + bias. */
typedef struct {
    tfan_row_shape shape;
    tfan_rows y, dy;
    tfan_rows dx;      /* result scale * dlogits, in y's dtype; optional */
    tfan_rows dlogits; /* result in any dtype; optional */
    float scale;
} tfan_softmax_bwd_params;

/* Every call checks its scale so: it is finite. */
TFAN_API tfan_status tfan_check_softmax_scale(float scale);

TFAN_API tfan_status tfan_softmax_fwd(const tfan_softmax_fwd_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_softmax_bwd(const tfan_softmax_bwd_params *p, const tfan_device *device);

#endif
