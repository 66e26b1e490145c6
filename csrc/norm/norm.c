/* RMSNorm and LayerNorm: checks a call and hands it to the device's kernels. */
#include "shared/norm.h"
#include "core/scratch.h"

#include <float.h>

#include "checks.h"
#include "norm/gpu/launch.h"
#include "rows/checks.h"

tfan_status tfan_check_eps(const char *name, double eps) {
    REQUIRE(name, TFAN_INVALID, "name must not be NULL");
    REQUIRE(eps >= 0 && eps <= FLT_MAX, TFAN_INVALID,
            "%s is %g; it must be finite and not negative", name, eps);
    return success();
}

static tfan_status check_count(const void *p, int count, const tfan_device *device) {
    TRY(check_call(p, device));
    REQUIRE(count == 1 || count == 2, TFAN_INVALID, "count is %d; it must be 1 or 2", count);
    return success();
}

static tfan_status check_norm(const tfan_norm *norm, const tfan_norm *first) {
    TRY(check_row_shape(&norm->shape));
    TRY(check_dtype("weight", norm->weight.dtype));
    TRY(tfan_check_eps("eps", norm->eps));
    REQUIRE(norm->subtract_mean == first->subtract_mean, TFAN_INVALID,
            "one call takes two RMSNorms or two LayerNorms, not one of each");
    return success();
}

/* The sum may be kept in fp32 beside 16-bit activations. */
static tfan_status check_sum_dtype(const char *name, tfan_dtype sum, const char *like,
                                   tfan_dtype activations) {
    TRY(check_dtype(name, sum));
    REQUIRE(sum == activations || sum == TFAN_F32, TFAN_INVALID_DTYPE,
            "%s is %s; it must be %s, like %s%s", name, dtype_name(sum), dtype_name(activations),
            like, activations == TFAN_F32 ? "" : ", or float32");
    return success();
}

tfan_status check_norm_fwd(const tfan_norm_fwd_params *p, const tfan_norm_fwd_params *first) {
    const tfan_row_shape *shape = &p->norm.shape;
    TRY(check_norm(&p->norm, &first->norm));
    TRY(check_rows(p == first ? "x" : "x2", &p->x, shape, "x1", first->x.dtype));
    TRY(check_rows("y", &p->y, shape, "x", p->x.dtype));
    if (p->residual.data || p->sum.data) {
        TRY(check_sum_dtype("residual", p->residual.dtype, "x", p->x.dtype));
        TRY(check_rows("residual", &p->residual, shape, "sum", p->sum.dtype));
        TRY(check_rows("sum", &p->sum, shape, "residual", p->residual.dtype));
    }
    REQUIRE(norm_sum_dtype(p) == norm_sum_dtype(first), TFAN_INVALID_DTYPE,
            "two norms in one call must have sums of one dtype");
    if (p->bias.data) {
        REQUIRE(p->norm.subtract_mean, TFAN_UNSUPPORTED, "RMSNorm takes no bias");
        TRY(check_dtype("bias", p->bias.dtype));
    }
    return success();
}

tfan_status check_norm_bwd(const tfan_norm_bwd_params *p, const tfan_norm_bwd_params *first) {
    const tfan_row_shape *shape = &p->norm.shape;
    TRY(check_norm(&p->norm, &first->norm));
    TRY(check_rows("dy", &p->dy, shape, "the first norm's", first->dy.dtype));
    TRY(check_rows("s", &p->s, shape, "the first norm's", first->s.dtype));
    TRY(check_sum_dtype("s", p->s.dtype, "dy", p->dy.dtype));
    REQUIRE(p->norm.subtract_mean || !p->dbias.data, TFAN_UNSUPPORTED, "RMSNorm takes no dbias");
    REQUIRE(p->norm.weight.data || !p->dweight.data || p->norm.shape.cols == 0, TFAN_INVALID,
            "dweight is set and weight is NULL; a norm without a weight has no such gradient");
    if (p->dsum.data) TRY(check_rows("dsum", &p->dsum, shape, "s", p->s.dtype));
    if (p->dx.data) TRY(check_rows("dx", &p->dx, shape, "dy", p->dy.dtype));
    if (p->dresidual.data) TRY(check_rows("dresidual", &p->dresidual, shape, "s", p->s.dtype));
    if (p->dweight.data) TRY(check_dtype("dweight", p->dweight.dtype));
    if (p->dbias.data) TRY(check_dtype("dbias", p->dbias.dtype));
    if (p->accumulation.adds) TRY(check_dtype("rounding", p->accumulation.rounding));
    return success();
}

tfan_status tfan_norm_fwd(const tfan_norm_fwd_params *p, int count, const tfan_device *device) {
    TRY(check_count(p, count, device));
    for (int i = 0; i < count; i++) TRY(check_norm_fwd(&p[i], p));
    if (runs_on_gpu(device)) return norm_fwd_gpu(p, count, device);
    for (int i = 0; i < count; i++) norm_fwd_cpu(&p[i], device);
    return success();
}

static tfan_status norm_bwd(const tfan_norm_bwd_params *p, int count, const tfan_device *device,
                            scratch memory) {
    TRY(check_count(p, count, device));
    for (int i = 0; i < count; i++) TRY(check_norm_bwd(&p[i], p));
    if (runs_on_gpu(device)) return norm_bwd_gpu(p, count, device, memory);
    const size_t first = norm_bwd_cpu_workspace(p), last = norm_bwd_cpu_workspace(&p[count - 1]);
    CLAIM_SCRATCH(memory, first > last ? first : last);
    for (int i = 0; i < count; i++) norm_bwd_cpu(&p[i], device, memory.given.data);
    return success();
}

tfan_status tfan_norm_bwd_workspace(const tfan_norm_bwd_params *p, int count,
                                    const tfan_device *device, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return norm_bwd(p, count, device, (scratch){.size_query = bytes});
}

tfan_status tfan_norm_bwd(const tfan_norm_bwd_params *p, int count, const tfan_device *device,
                          tfan_workspace workspace) {
    return norm_bwd(p, count, device, (scratch){.given = workspace});
}
