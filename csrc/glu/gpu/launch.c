#include "launch.h"

#include "gpu/glu/kernels.h"
#include "rows/gpu/plan.h"

/* The packets' kernel divides by multiplying, which limits the sizes. */
static bool is_in_packets(const glu_job *job) {
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    const double rows = (double)job->shape.rows, cols = (double)job->shape.cols;
    return job->shape.cols % packet_elements(dtype) == 0 && rows * cols * cols < 0x1p66 &&
           rows_in_packets(&job->inputs[GATE], dtype) && rows_in_packets(&job->inputs[UP], dtype) &&
           rows_in_packets(&job->dy, dtype) && aligned_16(job->bias) &&
           aligned_16(job->results[GATE]) && aligned_16(job->results[UP]);
}

static int64_t tiles_down(const glu_job *job) { return ceil_div(job->shape.rows, QUANT_TILE); }

tfan_status plan_glu_gpu(glu_gpu_plan *plan, const glu_job *job, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    const int tiles = job->is_backward ? SIDES : 1;
    plan->in_packets = is_in_packets(job);
    plan->in_tiles = plan->in_packets && dtype != TFAN_F32 && job->shape.fold[0] == 0;
    if (plan->in_tiles) plan->tile_bytes = tiles * staged_bytes(dtype, facts.shared_bytes / tiles);
    /* A backward's second tile starts half a row on, which has to suit the copies' tiles. */
    const bool has_whole_tiles = !job->is_backward || job->shape.cols % QUANT_TILE == 0;
    if (plan->tile_bytes > 0) plan->most = has_whole_tiles ? PRODUCER_CASTS : PRODUCER_MEASURES;
    if (job->dbias)
        plan->partials_bytes =
            tiles_down(job) * partial_row_stride(result_cols(job)) * (int64_t)sizeof(float);
    return success();
}

tfan_status glu_gpu(const glu_gpu_plan *plan, const glu_job *job, const quantize_job *quantize,
                    float *partials, const tfan_device *device) {
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    const int64_t cols = job->shape.cols;
    const bool produces = quantize->producer != PRODUCER_COMPUTES;
    glu_args args = {.job = *job, .partials = partials};
    gpu_launch launch = {.args = &args, .threads = GLU_THREADS, .pdl = true};
    if (produces || (job->dbias && plan->in_tiles)) {
        args.quantize = *quantize;
        args.across = (uint32_t)ceil_div(cols, QUANT_TILE);
        launch.kernel =
            produces ? glu_tiles_kernels[job->is_backward][dtype] : glu_sums_kernels[dtype];
        launch.blocks = tiles_down(job) * args.across;
        launch.shared_bytes = produces ? plan->tile_bytes : 0;
    } else if (plan->in_packets && !job->dbias) {
        args.across = (uint32_t)(cols / packet_elements(dtype));
        args.inverse_across = (uint64_t)(INT64_MAX / max_i64(args.across, 1)) + 1;
        launch.kernel = glu_packets_kernels[job->is_backward][dtype];
        launch.blocks = ceil_div(job->shape.rows * args.across, GLU_THREADS);
    } else {
        args.across = (uint32_t)ceil_div(cols, COLUMN_SPAN);
        launch.kernel = glu_elements_kernels[job->is_backward];
        launch.blocks = tiles_down(job) * args.across;
    }
    TRY(gpu_run(&launch, device));
    const partial_sum_args dbias = {{{.result = {job->dbias, dtype},
                                      .partials = partials,
                                      .rows = (int)tiles_down(job),
                                      .cols = result_cols(job)}}};
    return job->dbias ? add_up_partials(dbias, device) : success();
}
