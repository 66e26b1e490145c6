#include "launch.h"

#include "rows/gpu/plan.h"

/* With more, the teams of the backward for few rows would not all be on the device at once. */
enum { FEW_ELEMENTS = 1 << 20 };

static bool fwd_in_packets(const tfan_norm_fwd_params *p, row_kind kind) {
    return rows_in_packets(&p->x, kind.dtype) && rows_in_packets(&p->residual, kind.dtype) &&
           rows_in_packets(&p->y, kind.dtype) && rows_in_packets(&p->sum, kind.dtype) &&
           vector_in_packets(&p->norm.weight, kind.dtype) &&
           vector_in_packets(&p->bias, kind.dtype) && p->norm.weight.dtype == kind.weight_dtype &&
           (!p->bias.data || p->bias.dtype == kind.weight_dtype);
}

static const tfan_rows *fwd_prefetched(const tfan_norm_fwd_params *p) {
    return p->residual.data ? NULL : &p->x;
}

tfan_status norm_fwd_gpu(const tfan_norm_fwd_params *p, int count, const tfan_device *device) {
    const row_kind kind = {p->x.dtype, p->residual.data ? p->residual.dtype : p->x.dtype,
                           p->norm.subtract_mean, p->norm.weight.dtype};
    const row_request request = {.variants = norm_fwd_variants,
                                 .kind = kind,
                                 .adds_residual = p->residual.data != NULL,
                                 .prefetched = {fwd_prefetched(p), fwd_prefetched(&p[count - 1])},
                                 .shapes = {&p[0].norm.shape, count > 1 ? &p[1].norm.shape : NULL},
                                 .in_packets = fwd_in_packets(p, kind) &&
                                               fwd_in_packets(&p[count - 1], kind)};
    row_launch planned;
    TRY(plan_rows(&request, device, &planned));
    const norm_fwd_args args = {{p[0], p[count - 1]}, {planned.plan[0], planned.plan[1]}};
    planned.launch.args = &args;
    return gpu_run(&planned.launch, device);
}

static bool bwd_in_packets(const tfan_norm_bwd_params *p) {
    const tfan_dtype dtype = p->dy.dtype;
    return rows_in_packets(&p->s, dtype) && rows_in_packets(&p->dy, dtype) &&
           rows_in_packets(&p->dsum, dtype) && rows_in_packets(&p->dx, dtype) &&
           rows_in_packets(&p->dresidual, dtype) && vector_in_packets(&p->norm.weight, dtype);
}

/* All zeros where there is nothing to add up: the gradient is not wanted, or one block has all of
 * it. */
static partial_sum plan_partial_sum(const tfan_vector *result, const tfan_row_shape *shape,
                                    const row_launch *planned, int job) {
    const row_plan *plan = &planned->plan[job];
    const int64_t teams = (int64_t)plan->blocks * (planned->launch.threads >> plan->team_log2);
    const int rows =
        plan->pools_teams ? plan->blocks : (int)min_i64(teams >> plan->cluster_log2, shape->rows);
    if (!result->data || (rows == 1 && !planned->streaming && aligned_16(result->data)))
        return (partial_sum){0};
    return (partial_sum){.result = *result,
                         .rows = rows,
                         .cols = (int)shape->cols,
                         .blocks = (int)ceil_div(shape->cols, COLUMN_SPAN)};
}

static tfan_status run_persistent(const tfan_norm_bwd_params *p, int count, row_request request,
                                  const tfan_device *device, scratch memory) {
    request.variants = norm_bwd_variants;
    request.persistent = true;
    for (int job = 0; job < count; job++)
        request.prefetched[job] = p[job].dsum.data ? NULL : &p[job].s;
    row_launch planned;
    TRY(plan_rows(&request, device, &planned));

    /* Sums 0 and 1 are the jobs' weight gradients, and 2 and 3 their bias gradients. */
    norm_bwd_args args = {0};
    partial_sum_args partials = {0};
    for (int job = 0; job < count; job++) {
        args.p[job] = p[job];
        args.plan[job] = planned.plan[job];
        args.dweight_partials[job] = p[job].dweight;
        args.dbias_partials[job] = p[job].dbias;
        partials.sums[job] = plan_partial_sum(&p[job].dweight, &p[job].norm.shape, &planned, job);
        partials.sums[2 + job] = plan_partial_sum(&p[job].dbias, &p[job].norm.shape, &planned, job);
    }
    int64_t offsets[5] = {0};
    gpu_launch add_up = {
        .kernel = partial_sum_kernel, .args = &partials, .threads = COLUMN_THREADS, .pdl = true};
    for (int i = 0; i < 4; i++) {
        offsets[i + 1] =
            offsets[i] + partials.sums[i].rows * partial_row_stride(partials.sums[i].cols);
        add_up.blocks += partials.sums[i].blocks;
    }
    CLAIM_SCRATCH(memory, sizeof(float) * offsets[4]);

    for (int i = 0; i < 4; i++) {
        if (!partials.sums[i].result.data) continue;
        float *rows = offsets[i + 1] > offsets[i] ? (float *)memory.given.data + offsets[i] : NULL;
        partials.sums[i].partials = rows;
        (i < 2 ? args.dweight_partials : args.dbias_partials)[i % 2] =
            (tfan_vector){rows, TFAN_F32};
    }
    planned.launch.args = &args;
    TRY(gpu_run(&planned.launch, device));
    return gpu_run(&add_up, device);
}

static bool needs_column_kernel(const tfan_norm_bwd_params *p) {
    if (!p->dweight.data && !p->dbias.data) return false;
    return p->norm.shape.rows != 1 || !aligned_16(p->dweight.data) || !aligned_16(p->dbias.data);
}

static tfan_status run_few_rows(const tfan_norm_bwd_params *p, int count, row_launch planned,
                                row_kind kind, const tfan_device *device, scratch memory) {
    norm_bwd_few_args args = {.p = {p[0], p[count - 1]},
                              .plan = {planned.plan[0], planned.plan[1]}};
    int64_t saved_rows[2] = {0, 0};
    for (int job = 0; job < count; job++) {
        if (!needs_column_kernel(&p[job])) continue;
        args.column_blocks[job] = (int)ceil_div(p[job].norm.shape.cols, COLUMN_SPAN);
        saved_rows[job] = p[job].norm.shape.rows;
    }
    CLAIM_SCRATCH(memory, sizeof(saved_stats) * (saved_rows[0] + saved_rows[1]));
    saved_stats *stats = memory.given.data;
    if (saved_rows[0] > 0) args.stats[0] = stats;
    if (saved_rows[1] > 0) args.stats[1] = stats + saved_rows[0];

    planned.launch.args = &args;
    TRY(gpu_run(&planned.launch, device));
    const gpu_launch columns = {.kernel = kernel_of_kind(norm_bwd_column_variants, kind),
                                .args = &args,
                                .blocks = (int64_t)args.column_blocks[0] + args.column_blocks[1],
                                .threads = COLUMN_THREADS,
                                .pdl = true};
    return gpu_run(&columns, device);
}

tfan_status norm_bwd_gpu(const tfan_norm_bwd_params *p, int count, const tfan_device *device,
                         scratch memory) {
    const row_request request = {.variants = norm_bwd_row_variants,
                                 .kind = {p->dy.dtype, p->s.dtype, p->norm.subtract_mean, 0},
                                 .shapes = {&p[0].norm.shape, count > 1 ? &p[1].norm.shape : NULL},
                                 .in_packets = bwd_in_packets(p) && bwd_in_packets(&p[count - 1])};
    const int64_t rows = max_i64(p[0].norm.shape.rows, p[count - 1].norm.shape.rows);
    const int64_t cols = max_i64(p[0].norm.shape.cols, p[count - 1].norm.shape.cols);
    if (rows <= FEW_ROWS && rows * cols <= FEW_ELEMENTS) {
        row_launch planned;
        const tfan_status status = plan_rows(&request, device, &planned);
        /* Rows that fit in one block get their weight gradients from it, with no second launch. */
        if (status.code == TFAN_OK && (planned.launch.blocks > 1 || rows == 1))
            return run_few_rows(p, count, planned, request.kind, device, memory);
        if (status.code != TFAN_OK && status.code != TFAN_UNSUPPORTED) return status;
    }
    return run_persistent(p, count, request, device, memory);
}
