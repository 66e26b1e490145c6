/* Grouped products with a GLU. A call takes the first of these routes that the device has:
 * - one kernel;
 * - that kernel without the quantised results, and then the quantiser;
 * - the plain product, a GLU kernel, and the quantiser for what that does not cast itself. */
#include "cpu/gemm/glu.h"

#include "gemm/gpu/glu.h"
#include "job.h"

typedef struct {
    gemm_job asked;
    grouped_glu glu;
    tfan_grouped_fp8 copies[GLU_RESULTS];
} glu_call;

static void **values_of(grouped_glu *glu, int result) {
    return result == RESULT_Y ? &glu->y : &glu->dh;
}

static int64_t cols_of(const grouped_glu *glu, int result) {
    return (int64_t)glu->cols << (result == RESULT_DH);
}

static void *take_matrix(scratch_divider *memory, const grouped_glu *glu, int64_t cols) {
    return take_scratch(memory, glu->rows * cols * dtype_bytes(glu->dtype));
}

/* ---- The second route ---- */

typedef struct {
    tfan_gemm_glu_fwd_params forward;
    tfan_gemm_glu_bwd_params backward;
} epilogues;

static gemm_job without_copies(gemm_job job, void *y, void *dh, epilogues *kept) {
    if (job.glu) {
        kept->forward = (tfan_gemm_glu_fwd_params){.options = job.glu->options, .y = y};
        job.glu = &kept->forward;
    } else {
        kept->backward = *job.glu_bwd;
        kept->backward.weighted_y = y, kept->backward.dh = dh;
        kept->backward.quantized_y = kept->backward.quantized_dh = (tfan_grouped_fp8){0};
        job.glu_bwd = &kept->backward;
    }
    return job;
}

/* A plan is made before there is scratch memory, for which any aligned address can stand. */
static tfan_status plan_without_copies(gemm_plan *plan, const glu_call *call,
                                       const tfan_device *device) {
    static _Alignas(16) char stand_in;
    void *values[] = {call->glu.y, call->glu.dh};
    for (int i = 0; i < GLU_RESULTS; i++)
        if (!values[i] && asks_for_copies(&call->copies[i])) values[i] = &stand_in;
    epilogues kept;
    const gemm_job job = without_copies(call->asked, values[RESULT_Y], values[RESULT_DH], &kept);
    return plan_gemm(plan, &job, device);
}

/* ---- The third ---- */

/* Its c is the forward's h, or the backward's gradient. */
static tfan_gemm_params plain_product(glu_call *call, scratch_divider *memory) {
    tfan_gemm_params gemm = *call->asked.gemm;
    grouped_glu *glu = &call->glu;
    if (call->asked.glu_bwd || !gemm.c.data)
        gemm.c = (tfan_product){
            .data = take_matrix(memory, glu, gemm.n), .dtype = glu->dtype, .stride = gemm.n};
    if (call->asked.glu_bwd) {
        glu->gradient = gemm.c.data;
    } else {
        glu->h = gemm.c.data, glu->h_stride = gemm.c.stride;
    }
    return gemm;
}

static tfan_status plan_copies(grouped_plan *plan, const glu_call *call, int result,
                               scratch_divider *memory) {
    const grouped_glu *glu = &call->glu;
    const tfan_quantize_groups_params p = {.dtype = glu->dtype,
                                           .rows = glu->rows,
                                           .cols = cols_of(glu, result),
                                           .row_stride = cols_of(glu, result),
                                           .col_stride = 1,
                                           .groups = glu->groups,
                                           .y = call->copies[result]};
    return plan_grouped(plan, &p, memory);
}

static tfan_status run(glu_call call, const tfan_device *device, scratch memory) {
    grouped_glu *glu = &call.glu;
    scratch_divider divider = {.memory = memory.given.data};
    grouped_plan copies[GLU_RESULTS];
    for (int i = 0; i < GLU_RESULTS; i++) TRY(plan_copies(&copies[i], &call, i, &divider));

    gemm_plan product;
    TRY(plan_gemm(&product, &call.asked, device));
    if (product.on_sm90) {
        CLAIM_SCRATCH(memory, (size_t)product.scratch_bytes);
        return run_gemm(&product, &call.asked, memory.given.data, device);
    }

    TRY(plan_without_copies(&product, &call, device));
    const bool is_fused = product.on_sm90;
    grouped_glu_plan gpu = {0};
    if (runs_on_gpu(device) && !is_fused)
        TRY(plan_grouped_glu_gpu(&gpu, glu, call.asked.glu_bwd, device));
    for (int i = 0; i < GLU_RESULTS; i++) {
        void **values = values_of(glu, i);
        if (gpu.casts[i] || !asks_for_copies(&call.copies[i])) continue;
        if (!*values) *values = take_matrix(&divider, glu, cols_of(glu, i));
        copies[i].job.p.x = *values;
    }
    epilogues kept;
    tfan_gemm_params plain;
    gemm_job job = {.gemm = &plain};
    if (is_fused) {
        job = without_copies(call.asked, glu->y, glu->dh, &kept);
    } else {
        plain = plain_product(&call, &divider);
        TRY(plan_gemm(&product, &job, device));
    }
    void *product_memory = take_scratch(&divider, product.scratch_bytes);
    float *partials = take_scratch(&divider, gpu.partials_bytes);
    CLAIM_SCRATCH(memory, divider.used);

    TRY(run_gemm(&product, &job, product_memory, device));
    if (runs_on_gpu(device) && !is_fused) {
        TRY(grouped_glu_gpu(&gpu, glu, copies, partials, device));
    } else if (!is_fused) {
        grouped_glu_cpu(glu, device);
    }
    for (int i = 0; i < GLU_RESULTS; i++)
        if (!gpu.casts[i]) TRY(run_grouped(&copies[i], device));
    return success();
}

/* ---- The entry points ---- */

/* Fills in what both passes have. */
static tfan_status describe(grouped_glu *glu, const tfan_gemm_params *p,
                            const tfan_glu_options *options, int64_t cols) {
    REQUIRE(p->ragged == TFAN_RAGGED_M && !p->accumulates && !p->zeros_rest, TFAN_INVALID,
            "a product with a GLU must be TFAN_RAGGED_M, with neither accumulates nor zeros_rest");
    REQUIRE(cols <= 1 << 29, TFAN_INVALID, "n is %lld; it must be at most 2^29", (long long)cols);
    TRY(tfan_check_glu_options(options));
    glu->groups = p->groups, glu->rows = (int)p->m, glu->cols = (int)cols, glu->dtype = p->c.dtype;
    glu->formula = glu_formula_for(options, false);
    return success();
}

static tfan_status forward(const tfan_gemm_glu_fwd_params *p, const tfan_device *device,
                           scratch memory) {
    TRY(check_call(p, device));
    const tfan_gemm_params *gemm = &p->gemm;
    TRY(check_gemm(gemm, device));
    if (gemm->c.data) TRY(check_gemm_result(gemm));
    REQUIRE(gemm->n % 2 == 0, TFAN_INVALID, "n is %lld; it must be even, for the gate and up",
            (long long)gemm->n);
    REQUIRE(p->y || asks_for_copies(&p->quantized_y) || gemm->m == 0 || gemm->n == 0, TFAN_INVALID,
            "y is NULL; it must be set unless it is to be quantised");
    glu_call call = {
        .asked = {.gemm = gemm, .glu = p}, .glu.y = p->y, .copies[RESULT_Y] = p->quantized_y};
    TRY(describe(&call.glu, gemm, &p->options, gemm->n / 2));
    return run(call, device, memory);
}

static tfan_status backward(const tfan_gemm_glu_bwd_params *p, const tfan_device *device,
                            scratch memory) {
    TRY(check_call(p, device));
    const tfan_gemm_params *gemm = &p->gemm;
    TRY(check_gemm(gemm, device));
    REQUIRE(!gemm->bias, TFAN_INVALID, "bias is set; a GLU's backward has none");
    REQUIRE((p->h && p->weights) || gemm->m == 0 || gemm->n == 0, TFAN_INVALID,
            "h and weights must not be NULL");
    glu_call call = {.asked = {.gemm = gemm, .glu_bwd = p},
                     .glu = {.h = p->h,
                             .h_stride = 2 * gemm->n,
                             .weights = p->weights,
                             .y = p->weighted_y,
                             .dh = p->dh,
                             .dweights = p->dweights},
                     .copies = {[RESULT_Y] = p->quantized_y, [RESULT_DH] = p->quantized_dh}};
    TRY(describe(&call.glu, gemm, &p->options, gemm->n));
    return run(call, device, memory);
}

tfan_status tfan_gemm_glu_fwd_workspace(const tfan_gemm_glu_fwd_params *p,
                                        const tfan_device *device, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return forward(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_gemm_glu_fwd(const tfan_gemm_glu_fwd_params *p, const tfan_device *device,
                              tfan_workspace workspace) {
    return forward(p, device, (scratch){.given = workspace});
}

tfan_status tfan_gemm_glu_bwd_workspace(const tfan_gemm_glu_bwd_params *p,
                                        const tfan_device *device, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return backward(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_gemm_glu_bwd(const tfan_gemm_glu_bwd_params *p, const tfan_device *device,
                              tfan_workspace workspace) {
    return backward(p, device, (scratch){.given = workspace});
}
