/* Gated linear units: checks a call and hands it to the device's kernels. */
#include "cpu/glu/glu.h"

#include <float.h>

#include "glu/gpu/launch.h"
#include "rows/checks.h"

tfan_status tfan_check_glu_options(const tfan_glu_options *options) {
    REQUIRE(options, TFAN_INVALID, "options must not be NULL");
    const double alpha = options->alpha, limit = options->limit, offset = options->offset;
    REQUIRE((unsigned)options->activation <= TFAN_GELU_TANH, TFAN_INVALID,
            "activation is %d; it must be a tfan_activation", (int)options->activation);
    REQUIRE(alpha > 0 && alpha <= FLT_MAX / 2, TFAN_INVALID,
            "alpha is %g; it must be positive and finite", alpha);
    REQUIRE(alpha == 1 || options->activation == TFAN_SILU, TFAN_INVALID,
            "alpha is %g; it must be 1 unless the activation is silu", alpha);
    REQUIRE(limit >= 0 && limit <= FLT_MAX, TFAN_INVALID,
            "limit is %g; it must be positive and finite", limit);
    REQUIRE(isfinite(offset), TFAN_INVALID, "offset is %g; it must be finite", offset);
    return success();
}

static bool is_empty(const tfan_row_shape *shape) { return min_i64(shape->rows, shape->cols) == 0; }

static tfan_status check_glu(const tfan_glu *glu) {
    const tfan_dtype dtype = glu->gate.dtype;
    TRY(check_rows("gate", &glu->gate, &glu->shape, "gate", dtype));
    if (!glu->interleaved) TRY(check_rows("up", &glu->up, &glu->shape, "gate", dtype));
    REQUIRE(!glu->interleaved || !glu->up.data, TFAN_INVALID,
            "up is set; with interleaved, gate holds both");
    return tfan_check_glu_options(&glu->options);
}

static glu_job job_for(const tfan_glu *glu) {
    return (glu_job){.shape = glu->shape,
                     .inputs = {glu->gate, glu->interleaved ? glu->gate : glu->up},
                     .interleaved = glu->interleaved,
                     .bias = glu->bias,
                     .formula = glu_formula_for(&glu->options, glu->bias)};
}

/* The request is for the job's first result. */
static tfan_status run(glu_job *job, const tfan_quantize_request *request, bool is_scratch,
                       const tfan_device *device, scratch memory) {
    const tfan_row_shape *shape = &job->shape;
    const bool writes_rows = !is_empty(shape) && (job->results[GATE] || job->results[UP]);
    /* An empty call has no limit on its other size. */
    if (!writes_rows && !job->dbias && !is_requested(request)) {
        CLAIM_SCRATCH(memory, 0);
        return success();
    }
    TRY(check_row_shape(shape));
    REQUIRE(shape->cols <= 1 << 29, TFAN_INVALID,
            "the last dimension is %lld; it must be at most 2^29", (long long)shape->cols);

    glu_gpu_plan gpu = {0};
    if (runs_on_gpu(device)) TRY(plan_glu_gpu(&gpu, job, device));
    const produced_matrix result = {job->results[GATE], job->inputs[GATE].dtype, shape->rows,
                                    result_cols(job),   result_cols(job),        is_scratch};
    scratch_divider divider = {.memory = memory.given.data};
    production plan;
    TRY(plan_production(&plan, request, result, gpu.most, &divider));
    float *partials = take_scratch(&divider, gpu.partials_bytes);
    CLAIM_SCRATCH(memory, divider.used);

    job->results[GATE] = (void *)plan.job.p.x;
    if (job->packs) job->results[UP] = job->results[GATE];
    TRY(begin_production(&plan, device));
    if (runs_on_gpu(device)) {
        TRY(glu_gpu(&gpu, job, &plan.job, partials, device));
    } else {
        glu_cpu(job, device);
    }
    return finish_production(&plan, device);
}

static tfan_status forward(const tfan_glu_fwd_params *p, const tfan_device *device,
                           scratch memory) {
    TRY(check_call(p, device));
    TRY(check_glu(&p->glu));
    REQUIRE(p->y || is_requested(&p->quantized) || is_empty(&p->glu.shape), TFAN_INVALID,
            "y is NULL; it must be set unless it is to be quantised");
    glu_job job = job_for(&p->glu);
    job.results[GATE] = p->y;
    return run(&job, &p->quantized, false, device, memory);
}

static tfan_status backward(const tfan_glu_bwd_params *p, const tfan_device *device,
                            scratch memory) {
    TRY(check_call(p, device));
    TRY(check_glu(&p->glu));
    TRY(check_rows("dy", &p->dy, &p->glu.shape, "gate", p->glu.gate.dtype));
    const bool has_dh = p->dh || is_requested(&p->quantized);
    REQUIRE(has_dh || !p->dbias || is_empty(&p->glu.shape), TFAN_INVALID,
            "dbias is set; it needs dh or quantized");
    glu_job job = job_for(&p->glu);
    job.is_backward = true;
    job.dy = p->dy;
    job.packs = has_dh || p->dbias;
    REQUIRE(!job.packs || (!p->dgate && !p->dup), TFAN_INVALID,
            "dgate or dup is set beside a packed result; a call has one kind or the other");
    job.results[GATE] = job.packs ? p->dh : p->dgate;
    job.results[UP] = p->dup;
    job.dbias = p->dbias;
    return run(&job, &p->quantized, p->dh_is_scratch, device, memory);
}

tfan_status tfan_glu_fwd_workspace(const tfan_glu_fwd_params *p, const tfan_device *device,
                                   size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return forward(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_glu_fwd(const tfan_glu_fwd_params *p, const tfan_device *device,
                         tfan_workspace workspace) {
    return forward(p, device, (scratch){.given = workspace});
}

tfan_status tfan_glu_bwd_workspace(const tfan_glu_bwd_params *p, const tfan_device *device,
                                   size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return backward(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_glu_bwd(const tfan_glu_bwd_params *p, const tfan_device *device,
                         tfan_workspace workspace) {
    return backward(p, device, (scratch){.given = workspace});
}
