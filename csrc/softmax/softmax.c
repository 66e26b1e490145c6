/* Softmax: checks a call and hands it to the device's kernels. */
#include "shared/softmax.h"

#include "rows/checks.h"
#include "softmax/gpu/launch.h"

tfan_status tfan_check_softmax_scale(float scale) {
    REQUIRE(isfinite(scale), TFAN_INVALID, "scale is %g; it must be finite", (double)scale);
    return success();
}

/* Then there is nothing to do, and no limit on the other sizes. */
static bool is_empty(const tfan_row_shape *shape) { return min_i64(shape->rows, shape->cols) == 0; }

tfan_status tfan_softmax_fwd(const tfan_softmax_fwd_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    const tfan_dtype dtype = p->x.dtype;
    TRY(check_rows("x", &p->x, &p->shape, "x", dtype));
    TRY(check_rows("y", &p->y, &p->shape, "x", dtype));
    if (p->bias.data) TRY(check_dtype("bias", p->bias.dtype));
    TRY(tfan_check_softmax_scale(p->scale));
    if (is_empty(&p->shape)) return success();
    TRY(check_row_shape(&p->shape));
    REQUIRE(p->causal_rows >= 0 && p->causal_rows <= INT32_MAX, TFAN_INVALID,
            "a causal matrix has %lld rows; it must have fewer than 2^31",
            (long long)p->causal_rows);
    REQUIRE(p->later_rows >= 0 && p->later_rows <= INT32_MAX, TFAN_INVALID,
            "later_rows is %lld; it must be from 0 to 2^31 - 1", (long long)p->later_rows);
    REQUIRE(p->later_rows == 0 || p->causal_rows > 0, TFAN_INVALID,
            "later_rows is set; it needs causal_rows");
    if (runs_on_gpu(device)) return softmax_fwd_gpu(p, device);
    softmax_fwd_cpu(p, device);
    return success();
}

tfan_status tfan_softmax_bwd(const tfan_softmax_bwd_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    const tfan_dtype dtype = p->y.dtype;
    TRY(check_rows("y", &p->y, &p->shape, "y", dtype));
    TRY(check_rows("dy", &p->dy, &p->shape, "y", dtype));
    if (p->dx.data) TRY(check_rows("dx", &p->dx, &p->shape, "y", dtype));
    if (p->dlogits.data) TRY(check_dtype("dlogits", p->dlogits.dtype));
    TRY(tfan_check_softmax_scale(p->scale));
    if (is_empty(&p->shape)) return success();
    TRY(check_row_shape(&p->shape));
    if (runs_on_gpu(device)) return softmax_bwd_gpu(p, device);
    softmax_bwd_cpu(p, device);
    return success();
}
