/* Chooses among the norms' kernels, and gives them their arguments. */
#include "launch.h"

#include "gpu/norm/kernels.h"
#include "rows/gpu/plan.h"

/* With more, the teams of the backward for few rows would not all be on the device at once. */
enum { FEW_ELEMENTS = 1 << 20 };

/* A resident kernel is compiled for one dtype of weights and biases. */
static bool fwd_in_packets(const tfan_norm_fwd_params *p, tfan_dtype weight_dtype) {
    const tfan_dtype dtype = p->x.dtype;
    return rows_in_packets(&p->x, dtype) && rows_in_packets(&p->residual, dtype) &&
           rows_in_packets(&p->y, dtype) && rows_in_packets(&p->sum, dtype) &&
           vector_in_packets(&p->norm.weight, dtype) && vector_in_packets(&p->bias, dtype) &&
           (!p->norm.weight.data || p->norm.weight.dtype == weight_dtype) &&
           (!p->bias.data || p->bias.dtype == weight_dtype);
}

/* Of the first weight or bias. Without any, every dtype that x has kernels for would do. */
static tfan_dtype affine_dtype(const tfan_norm_fwd_params *p, int count) {
    for (int job = 0; job < count; job++) {
        if (p[job].norm.weight.data) return p[job].norm.weight.dtype;
        if (p[job].bias.data) return p[job].bias.dtype;
    }
    return p->x.dtype;
}

static const tfan_rows *fwd_prefetched(const tfan_norm_fwd_params *p) {
    return p->residual.data ? NULL : &p->x;
}

tfan_status norm_fwd_gpu(const tfan_norm_fwd_params *p, int count, const tfan_device *device) {
    const tfan_norm_fwd_params *last = &p[count - 1];
    const tfan_dtype weight_dtype = affine_dtype(p, count);
    const row_request request = {
        .variants = norm_fwd_variants,
        .key = NORM_FWD_KEY(p->x.dtype, norm_sum_dtype(p), p->norm.subtract_mean, weight_dtype),
        .dtype = p->x.dtype,
        .shapes = {&p->norm.shape, count > 1 ? &last->norm.shape : NULL},
        .in_packets = fwd_in_packets(p, weight_dtype) && fwd_in_packets(last, weight_dtype),
        .prefers_large_blocks = p->residual.data != NULL,
        .prefetched = {fwd_prefetched(p), fwd_prefetched(last)}};
    norm_fwd_args args = {.p = {*p, *last}};
    return launch_rows(&request, &args, args.plan, device);
}

static bool bwd_in_packets(const tfan_norm_bwd_params *p) {
    const tfan_dtype dtype = p->dy.dtype;
    return rows_in_packets(&p->s, dtype) && rows_in_packets(&p->dy, dtype) &&
           rows_in_packets(&p->dsum, dtype) && rows_in_packets(&p->dx, dtype) &&
           rows_in_packets(&p->dresidual, dtype) && vector_in_packets(&p->norm.weight, dtype);
}

static tfan_status run_persistent(const tfan_norm_bwd_params *p, int count, row_request request,
                                  const tfan_device *device, scratch memory) {
    request.variants = norm_bwd_variants;
    request.persistent = true;
    request.prefers_many_elements =
        p->norm.subtract_mean && !p->dsum.data && p->s.dtype != TFAN_F32;
    norm_bwd_args args = {0};
    for (int job = 0; job < count; job++) {
        request.prefetched[job] = &p[job].s;
        if (p[job].s.dtype != TFAN_F32) request.also_prefetched[job] = &p[job].dy;
        request.reads_more |= p[job].dsum.data != NULL;
        request.accumulation[job] = p[job].accumulation;
        args.p[job] = p[job];
        args.partials[DWEIGHT][job] = p[job].dweight;
        args.partials[DBIAS][job] = p[job].dbias;
    }
    return launch_rows_and_sum(&request, &args, args.plan, args.partials, device, memory);
}

static bool needs_column_kernel(const tfan_norm_bwd_params *p) {
    if (!p->dweight.data && !p->dbias.data) return false;
    const bool is_aligned =
        p->accumulation.adds || (aligned_16(p->dweight.data) && aligned_16(p->dbias.data));
    return p->norm.shape.rows != 1 || !is_aligned;
}

/* The kernels for few rows only write. So a result that accumulates is one row of partial sums. */
static partial_sum write_aside(tfan_vector *result, const tfan_norm_bwd_params *p,
                               scratch_divider *divider) {
    if (!result->data || !p->accumulation.adds) return (partial_sum){0};
    const int cols = (int)p->norm.shape.cols;
    float *row = take_scratch(divider, partial_row_stride(cols) * (int64_t)sizeof(float));
    const partial_sum sum = {.result = *result,
                             .partials = row,
                             .rows = 1,
                             .cols = cols,
                             .accumulation = p->accumulation};
    *result = (tfan_vector){row, TFAN_F32};
    return sum;
}

static tfan_status run_few_rows(const tfan_norm_bwd_params *p, int count, row_launch planned,
                                int key, const tfan_device *device, scratch memory) {
    norm_bwd_few_args args = {.p = {p[0], p[count - 1]},
                              .plan = {planned.plan[0], planned.plan[1]}};
    partial_sum_args sums = {0};
    scratch_divider divider = {.memory = memory.given.data};
    for (int job = 0; job < count; job++) {
        sums.sums[DWEIGHT * ROW_JOBS + job] = write_aside(&args.p[job].dweight, &p[job], &divider);
        sums.sums[DBIAS * ROW_JOBS + job] = write_aside(&args.p[job].dbias, &p[job], &divider);
        if (!needs_column_kernel(&p[job])) continue;
        args.column_blocks[job] = (int)ceil_div(p[job].norm.shape.cols, COLUMN_SPAN);
        args.stats[job] =
            take_scratch(&divider, p[job].norm.shape.rows * (int64_t)sizeof(saved_stats));
    }
    CLAIM_SCRATCH(memory, divider.used);

    planned.launch.args = &args;
    TRY(gpu_run(&planned.launch, device));
    const gpu_launch columns = {.kernel = first_kernel(norm_bwd_column_variants, key),
                                .args = &args,
                                .blocks = (int64_t)args.column_blocks[0] + args.column_blocks[1],
                                .threads = COLUMN_THREADS,
                                .pdl = true};
    TRY(gpu_run(&columns, device));
    return add_up_partials(sums, device);
}

tfan_status norm_bwd_gpu(const tfan_norm_bwd_params *p, int count, const tfan_device *device,
                         scratch memory) {
    const row_request request = {.variants = norm_bwd_row_variants,
                                 .key = NORM_KEY(p->dy.dtype, p->s.dtype, p->norm.subtract_mean),
                                 .dtype = p->dy.dtype,
                                 .shapes = {&p[0].norm.shape, count > 1 ? &p[1].norm.shape : NULL},
                                 .in_packets = bwd_in_packets(p) && bwd_in_packets(&p[count - 1])};
    const int64_t rows = max_i64(p[0].norm.shape.rows, p[count - 1].norm.shape.rows);
    const int64_t cols = max_i64(p[0].norm.shape.cols, p[count - 1].norm.shape.cols);
    if (rows <= FEW_ROWS && rows * cols <= FEW_ELEMENTS) {
        row_launch planned;
        const tfan_status status = plan_rows(&request, device, &planned);
        /* Rows that fit in one block get their weight gradients from it, with no second launch. */
        if (status.code == TFAN_OK && (planned.launch.blocks > 1 || rows == 1))
            return run_few_rows(p, count, planned, request.key, device, memory);
        if (status.code != TFAN_OK && status.code != TFAN_UNSUPPORTED) return status;
    }
    return run_persistent(p, count, request, device, memory);
}
