/* The norms that quantise their result: in one kernel where sm_90 has a faster one, and else as the
 * norm and then the quantiser. */
#include "norm/gpu/sm90/produce.h"

#include "checks.h"

typedef struct {
    production plan;
    scratch_divider divider;
    gpu_facts facts;
    tfan_rows values; /* where the norm writes its result, if anywhere */
} producer;

/* Rows that lie `stride` apart. */
static tfan_rows matrix_of(void *data, tfan_dtype dtype, int64_t stride,
                           const tfan_row_shape *shape) {
    const uint64_t middle = (uint64_t)stride * (uint64_t)shape->fold[0];
    return (tfan_rows){
        data, dtype, {stride, (int64_t)middle, (int64_t)(middle * (uint64_t)shape->fold[1])}};
}

static tfan_status check_matrix(const tfan_rows *result, const tfan_row_shape *shape) {
    const tfan_rows even = matrix_of(NULL, result->dtype, result->stride[0], shape);
    for (int i = 1; i < 3 && result->data && shape->fold[i - 1]; i++)
        REQUIRE(result->stride[i] == even.stride[i], TFAN_UNSUPPORTED,
                "the result's stride[%d] is %lld; to be quantised it must be %lld, as in a matrix",
                i, (long long)result->stride[i], (long long)even.stride[i]);
    return success();
}

/* `call` is NULL if the fused kernel cannot serve. */
static tfan_status plan(producer *p, const tfan_row_shape *shape, tfan_dtype dtype,
                        const tfan_rows *result, const norm_produce_args *call,
                        const tfan_quantize_request *request, const tfan_device *device) {
    REQUIRE(request, TFAN_INVALID, "request must not be NULL");
    TRY(check_matrix(result, shape));
    if (runs_on_gpu(device)) TRY(gpu_select(device, &p->facts));
    const bool fuses = runs_on_sm90(&p->facts) && call && norm_produce_takes(call, result) &&
                       norm_produce_pays(call, result, request, &p->facts);
    const produced_matrix matrix = {result->data,      dtype, shape->rows, shape->cols,
                                    result->stride[0], false};
    TRY(plan_production(&p->plan, request, matrix, fuses ? PRODUCER_CASTS : PRODUCER_COMPUTES,
                        &p->divider));
    const tfan_quantize_params *planned = &p->plan.job.p;
    p->values = matrix_of((void *)planned->x, dtype, planned->row_stride, shape);
    return success();
}

#define IS_FUSED(p) (runs_on_sm90(&(p).facts) && (p).plan.job.producer != PRODUCER_COMPUTES)

static tfan_status quantize_fwd(const tfan_norm_fwd_params *given,
                                const tfan_quantize_request *request, const tfan_device *device,
                                scratch memory) {
    TRY(check_call(given, device));
    tfan_norm_fwd_params norm = *given;
    if (!norm.y.data) norm.y = norm.x; /* which passes the checks */
    TRY(check_norm_fwd(&norm, &norm));
    norm_produce_args call = {
        .norm = norm.norm, .operands = {norm.x, norm.residual}, .sum = norm.sum, .bias = norm.bias};
    producer p = {.divider.memory = memory.given.data};
    TRY(plan(&p, &norm.norm.shape, norm.x.dtype, &given->y, &call, request, device));
    REQUIRE(given->y.data || p.plan.is_requested || !norm.norm.shape.rows || !norm.norm.shape.cols,
            TFAN_INVALID, "y is NULL and the request is for nothing; one of them must be set");
    if (IS_FUSED(p))
        return norm_produce_sm90(&call, (tfan_accumulation){0}, &p.plan, p.divider, device, memory);

    CLAIM_SCRATCH(memory, p.divider.used);
    norm.y = p.values;
    TRY(tfan_norm_fwd(&norm, 1, device));
    return finish_production(&p.plan, device);
}

static tfan_status quantize_bwd(const tfan_norm_bwd_params *given,
                                const tfan_quantize_request *request, const tfan_device *device,
                                scratch memory) {
    TRY(check_call(given, device));
    tfan_norm_bwd_params norm = *given;
    TRY(check_norm_bwd(&norm, &norm));
    norm_produce_args call = {.norm = norm.norm,
                              .is_backward = true,
                              .operands = {norm.s, norm.dy, norm.dsum},
                              .column_sums = {[DWEIGHT] = norm.dweight, [DBIAS] = norm.dbias}};
    producer p = {.divider.memory = memory.given.data};
    TRY(plan(&p, &norm.norm.shape, norm.dy.dtype, &given->dx, norm.dresidual.data ? NULL : &call,
             request, device));
    if (IS_FUSED(p))
        return norm_produce_sm90(&call, norm.accumulation, &p.plan, p.divider, device, memory);

    /* A query has no scratch memory, so it plans for an address that is aligned alike. */
    _Alignas(16) char stand_in = 0;
    norm.dx = p.values;
    if (memory.size_query && !norm.dx.data && p.plan.is_requested) norm.dx.data = &stand_in;
    tfan_workspace own = {0};
    TRY(tfan_norm_bwd_workspace(&norm, 1, device, &own.bytes));
    own.data = take_scratch(&p.divider, (int64_t)own.bytes);
    CLAIM_SCRATCH(memory, p.divider.used);
    TRY(tfan_norm_bwd(&norm, 1, device, own));
    return finish_production(&p.plan, device);
}

tfan_status tfan_norm_quantize_fwd_workspace(const tfan_norm_fwd_params *p,
                                             const tfan_quantize_request *request,
                                             const tfan_device *device, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return quantize_fwd(p, request, device, (scratch){.size_query = bytes});
}

tfan_status tfan_norm_quantize_fwd(const tfan_norm_fwd_params *p,
                                   const tfan_quantize_request *request, const tfan_device *device,
                                   tfan_workspace workspace) {
    return quantize_fwd(p, request, device, (scratch){.given = workspace});
}

tfan_status tfan_norm_quantize_bwd_workspace(const tfan_norm_bwd_params *p,
                                             const tfan_quantize_request *request,
                                             const tfan_device *device, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return quantize_bwd(p, request, device, (scratch){.size_query = bytes});
}

tfan_status tfan_norm_quantize_bwd(const tfan_norm_bwd_params *p,
                                   const tfan_quantize_request *request, const tfan_device *device,
                                   tfan_workspace workspace) {
    return quantize_bwd(p, request, device, (scratch){.given = workspace});
}
