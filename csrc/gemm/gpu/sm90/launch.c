#include "launch.h"

#include "maps.h"
#include "rows/gpu/plan.h"

static bool is_fp8(const tfan_gemm_params *p) { return p->a.scales; }

/* The columns of the job's results. */
static int64_t cols_of(const gemm_job *job) { return job->glu ? job->gemm->n / 2 : job->gemm->n; }

static int64_t tiles_across(const tfan_gemm_params *p) { return ceil_div(p->n, TILE_COLS); }

/* ---- What it takes ---- */

/* As a tensor map's must be. */
static bool suits_tma(int64_t stride, tfan_dtype dtype) {
    return stride >= 0 && stride < (1ll << 37) && stride * dtype_bytes(dtype) % 16 == 0;
}

static bool takes_factor(const tfan_gemm_params *p, factor_side side) {
    const tfan_factor *factor = side == FACTOR_A ? &p->a : &p->b;
    if (!aligned_16(factor->data)) return false;
    if (factor->scales) return !fp8_is_fnuz(factor->format);
    const bool is_stack = p->ragged == TFAN_RAGGED_M && side == FACTOR_B;
    const bool transposed = is_transposed(p, side);
    const int64_t stride = transposed ? factor->depth_stride : factor->stride;
    /* Gathered rows go in whole packets, with strides of 32 bits. */
    const int64_t length = side == FACTOR_B ? p->n : transposed ? p->m : p->k;
    const bool suits_gather = length % 8 == 0 && stride < (1 << 30);
    return factor->dtype != TFAN_F32 && (transposed ? factor->stride : factor->depth_stride) == 1 &&
           suits_tma(stride, factor->dtype) && (!factor->gather || suits_gather) &&
           (!is_stack || suits_tma(factor->group_stride, factor->dtype));
}

static bool has_copies(const tfan_grouped_fp8 *t) {
    return t->plain.scales || t->transposed.scales;
}

static bool takes_glu(const tfan_gemm_glu_fwd_params *glu, const tfan_gemm_params *p) {
    const tfan_grouped_fp8 *q = &glu->quantized_y;
    const bool quantizes = is_fp8(p) && q->format == TFAN_E4M3 && q->scaling == TFAN_PER_BLOCK &&
                           !q->transposed.scales && p->n % TILE_COLS == 0;
    /* A panel of up's rows has one scale. */
    const bool suits_scales =
        !is_fp8(p) || p->b.scaling != TFAN_PER_TILE || p->n / 2 % PANEL_ROWS == 0;
    return p->c.dtype != TFAN_F32 && aligned_16(glu->y) && suits_scales &&
           (!has_copies(q) || quantizes);
}

static bool takes_glu_bwd(const tfan_gemm_glu_bwd_params *bwd, const tfan_gemm_params *p) {
    return !is_fp8(p) && p->c.dtype != TFAN_F32 && aligned_16(bwd->h) && aligned_16(bwd->dh) &&
           aligned_16(bwd->weighted_y) && !has_copies(&bwd->quantized_dh) &&
           !has_copies(&bwd->quantized_y);
}

bool sm90_takes_gemm(const gemm_job *job, const gpu_facts *facts) {
    const tfan_gemm_params *p = job->gemm;
    const bool takes_c = aligned_16(p->c.data) && suits_tma(p->c.stride, p->c.dtype) &&
                         (p->ragged == TFAN_RAGGED_M || suits_tma(p->c.group_stride, p->c.dtype));
    return min_i64(facts->max_cluster, facts->sms) >= GEMM_CLUSTER &&
           !(p->zeros_rest && p->accumulates) && cols_of(job) % 8 == 0 &&
           takes_factor(p, FACTOR_A) && takes_factor(p, FACTOR_B) && aligned_16(p->bias) &&
           (!is_fp8(p) || (uintptr_t)p->b.scales % 8 == 0) &&
           (job->glu_bwd ? takes_glu_bwd(job->glu_bwd, p) : takes_c) &&
           (!job->glu || takes_glu(job->glu, p));
}

/* ---- The launch ---- */

typedef struct {
    uint32_t *counter;
    float *partials; /* of dweights, if rows span several tiles */
    size_t bytes;
} gemm_scratch;

static gemm_scratch scratch_of(const gemm_job *job, void *memory) {
    const bool has_partials = job->glu_bwd && job->glu_bwd->dweights && tiles_across(job->gemm) > 1;
    const int64_t floats =
        has_partials ? tiles_across(job->gemm) * partial_row_stride(job->gemm->m) : 0;
    scratch_divider divider = {.memory = memory};
    uint32_t *counter = take_scratch(&divider, sizeof *counter);
    float *partials = take_scratch(&divider, floats * (int64_t)sizeof *partials);
    return (gemm_scratch){counter, partials, divider.used};
}

int64_t sm90_gemm_scratch_bytes(const gemm_job *job) {
    return (int64_t)scratch_of(job, NULL).bytes;
}

static tfan_status describe_glu(gemm_args *args, const gemm_job *job) {
    const tfan_gemm_glu_fwd_params *glu = job->glu;
    const tfan_product *h = &job->gemm->c;
    args->epilogue = EPILOGUE_GLU;
    args->tile_cols = HALF_COLS;
    args->half_step = args->result_cols;
    args->formula = glu_formula_for(&glu->options, false);
    args->y_scales = glu->quantized_y.plain.scales;
    TRY(map_halves(args, h->data, h->dtype, h->stride));
    TRY(map_rows(args, RESULT_Y, glu->y, h->dtype, args->result_cols));
    return map_fp8_rows(args, args->y_scales ? glu->quantized_y.plain.data : NULL);
}

static tfan_status describe_glu_bwd(gemm_args *args, const gemm_job *job, float *partials) {
    const tfan_gemm_glu_bwd_params *bwd = job->glu_bwd;
    const tfan_dtype dtype = job->gemm->c.dtype;
    args->epilogue = EPILOGUE_GLU_BWD;
    args->formula = glu_formula_for(&bwd->options, false);
    args->weights = bwd->weights;
    args->dweights = partials ? partials : bwd->dweights;
    args->dweights_stride = partial_row_stride(args->m);
    TRY(map_h(args, bwd->h));
    TRY(map_halves(args, bwd->dh, dtype, 2 * job->gemm->n));
    return map_rows(args, RESULT_Y, bwd->weighted_y, dtype, args->result_cols);
}

static gemm_variant variant_for(const tfan_gemm_params *p) {
    const gemm_kind kind = !is_fp8(p) ? (p->ragged == TFAN_RAGGED_M ? GEMM_RAGGED_M : GEMM_RAGGED_K)
                           : p->b.scaling == TFAN_PER_BLOCK ? GEMM_FP8_BLOCKS
                                                            : GEMM_FP8;
    return gemm_sm90_variants[(is_fp8(p) ? p->c.dtype : p->a.dtype) == TFAN_F16][kind];
}

/* However the rows are grouped. */
static int64_t most_units(const tfan_gemm_params *p) {
    const int64_t groups = p->groups.count + p->zeros_rest, down = ceil_div(p->m, TILE_ROWS);
    const int64_t all_down =
        p->ragged == TFAN_RAGGED_K ? groups * down : min_i64(groups - 1 + down, p->m);
    return (all_down * tiles_across(p) + groups) / GEMM_CLUSTER;
}

/* Gathering costs far more than TMA, and a's tile is the smaller. So if b is gathered, the kernel
 * multiplies the two the other way round, and stores the transpose. */
static tfan_gemm_params with_a_gathered(const tfan_gemm_params *p) {
    tfan_gemm_params turned = *p;
    if (p->b.gather) turned.a = p->b, turned.b = p->a, turned.m = p->n, turned.n = p->m;
    return turned;
}

tfan_status run_gemm_sm90(const gemm_job *job, void *memory, const tfan_device *device) {
    const tfan_gemm_params product = with_a_gathered(job->gemm), *p = &product;
    const gemm_scratch parts = scratch_of(job, memory);
    gemm_args args = {.ragged = p->ragged,
                      .groups = p->groups,
                      .m = (int)p->m,
                      .n = (int)p->n,
                      .k = (int)p->k,
                      .result_cols = (int)cols_of(job),
                      .transposes = job->gemm->b.gather,
                      .tile_cols = TILE_COLS,
                      .half_step = HALF_COLS,
                      .tiles_across = (int)tiles_across(p),
                      .zeros_rest = p->zeros_rest,
                      .accumulates = p->accumulates,
                      .sums_in_fp32 = p->c.dtype == TFAN_F32,
                      .a_is_e5m2 = p->a.format == TFAN_E5M2,
                      .counter = parts.counter,
                      .bias = p->bias,
                      .column_scales =
                          is_fp8(p) && p->b.scaling == TFAN_PER_ROW ? p->b.scales : NULL};
    TRY(describe_factor(&args, p, FACTOR_A));
    TRY(describe_factor(&args, p, FACTOR_B));
    TRY(job->glu       ? describe_glu(&args, job)
        : job->glu_bwd ? describe_glu_bwd(&args, job, parts.partials)
                       : map_product(&args, &p->c));

    const gemm_variant variant = variant_for(p);
    gpu_launch launch = {.kernel = variant.kernel,
                         .args = &args,
                         .threads = GEMM_THREADS,
                         .shared_bytes = variant.shared_bytes,
                         .cluster = GEMM_CLUSTER,
                         .pdl = true};
    int resident = 0;
    TRY(gpu_resident_blocks(&launch, device, &resident));
    launch.blocks = GEMM_CLUSTER * min_i64(resident / GEMM_CLUSTER, most_units(p));
    TRY(gpu_zero(parts.counter, sizeof *parts.counter, device));
    TRY(gpu_run(&launch, device));
    if (!parts.partials) return success();
    const partial_sum dweights = {.result = {job->glu_bwd->dweights, TFAN_F32},
                                  .partials = parts.partials,
                                  .rows = args.tiles_across,
                                  .cols = args.m};
    return add_up_partials((partial_sum_args){{dweights}}, device);
}
