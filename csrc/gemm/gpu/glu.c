#include "glu.h"

#include "rows/gpu/plan.h"

enum { STAGED_BYTES = GLU_BAND_TILES * GLU_TILE_BYTES };

static int64_t tiles_across(const grouped_glu *job) { return ceil_div(job->cols, QUANT_TILE); }

tfan_status plan_grouped_glu_gpu(grouped_glu_plan *plan, const grouped_glu *job, bool is_backward,
                                 const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const bool in_packets = job->cols % packet_elements(job->dtype) == 0 && aligned_16(job->h) &&
                            aligned_16(job->y) && aligned_16(job->dh);
    plan->in_bands = is_backward && job->dtype != TFAN_F32 && job->rows > 0 && job->cols > 0 &&
                     in_packets && STAGED_BYTES < facts.shared_bytes;
    plan->casts[RESULT_Y] = plan->in_bands;
    /* dh's second tile starts half a row on, which has to suit the copies' tiles. */
    plan->casts[RESULT_DH] = plan->in_bands && job->cols % QUANT_TILE == 0;
    if (plan->in_bands && job->dweights)
        plan->partials_bytes =
            tiles_across(job) * partial_row_stride(job->rows) * (int64_t)sizeof(float);
    return success();
}

static tfan_status run_bands(const glu_band_args *args, const tfan_device *device) {
    const grouped_glu *job = &args->job;
    const gpu_launch launch = {.kernel = grouped_glu_bands_kernels[job->dtype],
                               .args = args,
                               .blocks =
                                   band_count(job->rows, job->groups.count) * args->tiles_across,
                               .threads = GLU_BAND_THREADS,
                               .shared_bytes = STAGED_BYTES,
                               .pdl = true};
    return gpu_run(&launch, device);
}

static tfan_status run_rows(const grouped_glu *job, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const gpu_launch launch = {.kernel = grouped_glu_rows_kernel,
                               .args = job,
                               .blocks = ceil_div(job->rows, GLU_ROW_THREADS / facts.lanes),
                               .threads = GLU_ROW_THREADS,
                               .pdl = true};
    return gpu_run(&launch, device);
}

tfan_status grouped_glu_gpu(const grouped_glu_plan *plan, const grouped_glu *job,
                            const grouped_plan copies[GLU_RESULTS], float *partials,
                            const tfan_device *device) {
    if (!plan->in_bands) return run_rows(job, device);
    glu_band_args args = {.job = *job, .tiles_across = (uint32_t)tiles_across(job)};
    for (int i = 0; i < GLU_RESULTS; i++) {
        if (!plan->casts[i]) continue;
        args.copies[i] = copies[i].job;
        args.measures |= copies[i].maxima.bytes > 0;
        TRY(zero_grouped_maxima(&copies[i], device));
    }
    if (args.measures) {
        args.job.y = args.job.dh = NULL;
        TRY(run_bands(&args, device));
    }
    args.job = *job, args.measures = false, args.partials = partials;
    TRY(run_bands(&args, device));
    const partial_sum_args dweights = {{{.result = {job->dweights, TFAN_F32},
                                         .partials = partials,
                                         .rows = (int)args.tiles_across,
                                         .cols = job->rows}}};
    return partials ? add_up_partials(dweights, device) : success();
}
