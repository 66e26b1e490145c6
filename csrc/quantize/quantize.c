/* The quantisers: checks a call and hands it to the device's kernels. */
#include "cpu/quantize/quantize.h"
#include "quantize/gpu/launch.h"
#include "quantize/producer.h"

static tfan_status check_size(const char *name, long long rows, long long cols) {
    const double elements = (double)rows * (double)cols;
    REQUIRE(rows >= 0 && cols >= 0 && elements < 0x1p56, TFAN_INVALID,
            "%s has %lld rows of %lld; there must be from 0 to 2^56 elements", name, rows, cols);
    return success();
}

static tfan_status check_copy(const char *name, const tfan_quantized_tensor *t,
                              const tfan_quantized *copy) {
    const long long rows = copy->rows, cols = copy->cols;
    const bool is_mx = t->format == TFAN_E2M1;
    REQUIRE(!copy->hadamard || (is_mx && t->scaling == TFAN_PER_BLOCK), TFAN_INVALID,
            "%s asks for the Hadamard transform with tiles or FP8; only MXFP4 has one, and in it "
            "only 1 x 32 blocks",
            name);
    TRY(check_size(name, rows, cols));
    if (t->scaling == TFAN_PER_ROW) TRY(check_size(name, rows, 1));
    REQUIRE(!is_mx || cols % MX_BLOCK == 0, TFAN_INVALID,
            "%s's cols is %lld; for MXFP4 it must be a multiple of 32", name, cols);
    REQUIRE(!is_mx || !t->gemm_scales || (rows % QUANT_TILE == 0 && cols % QUANT_TILE == 0),
            TFAN_INVALID,
            "%s has %lld rows of %lld; with gemm_scales both must be multiples of 128", name, rows,
            cols);
    return success();
}

tfan_status tfan_check_quantized(const tfan_quantized_tensor *t) {
    REQUIRE(t, TFAN_INVALID, "the quantised tensor must not be NULL");
    REQUIRE((unsigned)t->format <= TFAN_E2M1, TFAN_INVALID_DTYPE,
            "format is %d; it must be a tfan_format", (int)t->format);
    REQUIRE((unsigned)t->scaling <= TFAN_PER_TILE, TFAN_INVALID,
            "scaling is %d; it must be a tfan_scaling", (int)t->scaling);
    REQUIRE(t->format != TFAN_E2M1 || t->scaling >= TFAN_PER_BLOCK, TFAN_INVALID,
            "scaling is %d; for MXFP4 it must be TFAN_PER_BLOCK or TFAN_PER_TILE", (int)t->scaling);
    TRY(check_copy("the plain copy", t, &t->plain));
    return check_copy("the transposed copy", t, &t->transposed);
}

static tfan_status check_result(const char *name, const void *data, bool is_empty) {
    REQUIRE(is_empty || (data && aligned_16(data)), TFAN_INVALID,
            "%s is at %p; it must be aligned to 16 bytes and not NULL", name, data);
    return success();
}

/* Whether the copy, unless it is left out, has room for a source of these sizes. */
static tfan_status check_room(const char *name, const tfan_quantized *copy, long long rows,
                              long long cols) {
    const bool is_empty = copy->rows == 0 || copy->cols == 0;
    REQUIRE(copy->scales || !copy->data || is_empty, TFAN_INVALID,
            "%s has data and no scales; it must have both or neither", name);
    if (!copy->scales) return success();
    REQUIRE(copy->rows >= rows && copy->cols >= cols, TFAN_INVALID,
            "%s has %lld rows of %lld; it must have at least %lld of %lld", name,
            (long long)copy->rows, (long long)copy->cols, rows, cols);
    return check_result(name, copy->data, is_empty);
}

static tfan_status check_quantize(const tfan_quantize_params *p) {
    TRY(check_dtype("x", p->dtype));
    TRY(check_size("x", p->rows, p->cols));
    tfan_quantized_tensor y = p->y; /* with no sizes for a copy that is left out */
    if (!y.plain.scales) y.plain.rows = y.plain.cols = 0;
    if (!y.transposed.scales) y.transposed.rows = y.transposed.cols = 0;
    TRY(tfan_check_quantized(&y));
    TRY(check_room("the plain copy", &p->y.plain, p->rows, p->cols));
    TRY(check_room("the transposed copy", &p->y.transposed, p->cols, p->rows));
    REQUIRE(y.scaling != TFAN_PER_TENSOR || y.amax, TFAN_INVALID,
            "amax is NULL; TFAN_PER_TENSOR needs it");
    REQUIRE(y.scaling == TFAN_PER_TENSOR || (!y.amax && !p->given_amax), TFAN_INVALID,
            "amax or given_amax is set; only TFAN_PER_TENSOR has them");
    REQUIRE((unsigned)p->scale_rule <= TFAN_SCALE_CEIL, TFAN_INVALID,
            "scale_rule is %d; it must be a tfan_scale_rule", (int)p->scale_rule);
    REQUIRE(y.format == TFAN_E2M1 || (!p->seed && p->scale_rule == TFAN_SCALE_EVEN), TFAN_INVALID,
            "seed or scale_rule is set; only MXFP4 has them");
    return success();
}

/* The kernels visit every tile of a copy, so an empty one keeps only rows that have a scale. */
static tfan_quantized to_be_written(tfan_quantized copy, tfan_scaling scaling) {
    if (!copy.scales) return (tfan_quantized){0};
    if (copy.cols == 0 && scaling != TFAN_PER_ROW) copy.rows = 0;
    if (copy.rows == 0) copy.cols = 0;
    return copy;
}

static quantize_job job_for(const tfan_quantize_params *p) {
    const tfan_quantized plain = to_be_written(p->y.plain, p->y.scaling);
    const tfan_quantized transposed = to_be_written(p->y.transposed, p->y.scaling);
    quantize_job job = {.p = *p};
    job.exchanged = p->row_stride == 1 && p->col_stride != 1 && p->cols > 1;
    job.p.y.plain = job.exchanged ? transposed : plain;
    job.p.y.transposed = job.exchanged ? plain : transposed;
    if (job.exchanged) {
        job.p.rows = p->cols;
        job.p.cols = p->rows;
        job.p.row_stride = p->col_stride;
        job.p.col_stride = 1;
    }
    if (p->rows == 0 || p->cols == 0) job.p.rows = job.p.cols = 0;
    if (job.p.cols == 1) job.p.col_stride = 1;
    /* With no copy to make, delayed scaling has no pass in which to measure x. */
    if (!has_copies(&job.p.y)) job.p.given_amax = NULL;
    return job;
}

/* Gives the job its line maxima. Returns the memory of those, or of its amax. */
static tfan_workspace take_maxima(quantize_job *job, scratch_divider *memory) {
    const tfan_quantize_params *p = &job->p;
    if (p->y.scaling == TFAN_PER_TENSOR) return (tfan_workspace){p->y.amax, sizeof(float)};
    const int64_t rows = p->y.scaling == TFAN_PER_ROW && p->y.plain.scales ? p->rows : 0;
    const int64_t cols = p->y.scaling == TFAN_PER_ROW && p->y.transposed.scales ? p->cols : 0;
    const int64_t bytes = (rows + cols) * (int64_t)sizeof(uint32_t);
    uint32_t *maxima = take_scratch(memory, bytes);
    if (maxima && rows > 0) job->row_maxima = maxima;
    if (maxima && cols > 0) job->col_maxima = maxima + rows;
    return (tfan_workspace){maxima, (size_t)bytes};
}

static tfan_status run(const quantize_job *job, tfan_workspace maxima, const tfan_device *device) {
    if (runs_on_gpu(device)) return quantize_gpu(job, maxima, device);
    quantize_cpu(job, maxima, device);
    return success();
}

static tfan_status quantize(const tfan_quantize_params *p, const tfan_device *device,
                            scratch memory) {
    TRY(check_call(p, device));
    TRY(check_quantize(p));
    REQUIRE(p->x || p->rows == 0 || p->cols == 0, TFAN_INVALID, "x must not be NULL");
    quantize_job job = job_for(p);
    scratch_divider divider = {.memory = memory.given.data};
    const tfan_workspace maxima = take_maxima(&job, &divider);
    CLAIM_SCRATCH(memory, p->y.scaling == TFAN_PER_ROW ? maxima.bytes : 0);
    return run(&job, maxima, device);
}

tfan_status tfan_quantize_workspace(const tfan_quantize_params *p, const tfan_device *device,
                                    size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return quantize(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_quantize(const tfan_quantize_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return quantize(p, device, (scratch){.given = workspace});
}

tfan_status tfan_dequantize(const tfan_dequantize_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_dtype("y", p->dtype));
    const tfan_quantized codes = {(void *)p->data, (void *)p->scales, p->rows, p->cols, false};
    const dequantize_job job = {.x = {.format = p->format, .scaling = p->scaling, .plain = codes},
                                .y = p->y,
                                .dtype = p->dtype};
    TRY(tfan_check_quantized(&job.x));
    if (p->rows == 0 || p->cols == 0) return success();
    REQUIRE(p->data && p->scales, TFAN_INVALID, "data and scales must not be NULL");
    TRY(check_result("y", p->y, false));
    if (runs_on_gpu(device)) return dequantize_gpu(&job, device);
    dequantize_cpu(&job, device);
    return success();
}

/* ---- Producers ---- */

static producer_role role_for(const tfan_quantize_params *p, producer_role most) {
    if (p->y.format == TFAN_E2M1 || p->rows == 0 || p->cols == 0) return PRODUCER_COMPUTES;
    if (p->y.scaling <= TFAN_PER_ROW && !p->given_amax)
        return most == PRODUCER_COMPUTES ? most : PRODUCER_MEASURES;
    const tile_grid source = tiles_of_source(p), copies = tiles_of_copies(&p->y);
    const bool covers_copies = copies.down == source.down && copies.across == source.across;
    return most == PRODUCER_CASTS && p->dtype != TFAN_F32 && covers_copies ? most
                                                                           : PRODUCER_COMPUTES;
}

tfan_status plan_production(production *plan, const tfan_quantize_request *request,
                            produced_matrix x, producer_role most, scratch_divider *memory) {
    const tfan_quantize_params p = {.x = x.data,
                                    .dtype = x.dtype,
                                    .rows = x.rows,
                                    .cols = x.cols,
                                    .row_stride = x.data ? x.row_stride : x.cols,
                                    .col_stride = 1,
                                    .y = request->y,
                                    .given_amax = request->given_amax,
                                    .scale_rule = request->scale_rule,
                                    .seed = request->seed};
    *plan = (production){.job.p = p, .is_requested = is_requested(request)};
    if (!plan->is_requested) return success();
    TRY(check_quantize(&p));
    quantize_job *job = &plan->job;
    *job = job_for(&p);
    job->producer = role_for(&job->p, most);
    job->keeps_values = x.data && !x.is_scratch;
    plan->maxima = take_maxima(job, memory);
    if (!x.data && (job->producer != PRODUCER_CASTS || p.given_amax))
        job->p.x = take_scratch(memory, x.rows * x.cols * dtype_bytes(x.dtype));
    return success();
}

tfan_status begin_production(const production *plan, const tfan_device *device) {
    if (runs_on_gpu(device) && plan->job.producer != PRODUCER_COMPUTES && plan->maxima.bytes > 0)
        return zero_maxima_gpu(plan->maxima, device);
    return success();
}

tfan_status finish_production(const production *plan, const tfan_device *device) {
    const bool is_done = plan->job.producer == PRODUCER_CASTS && !plan->job.p.given_amax;
    return !plan->is_requested || is_done ? success() : run(&plan->job, plan->maxima, device);
}
