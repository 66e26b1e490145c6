#include "launch.h"

#include "core/gpu/runtime.h"
#include "gpu/quantize/kernels.h"

/* Whether the job means the same on rows of any length that holds whole blocks. */
static bool can_be_recut(const tfan_quantize_params *p) {
    const bool is_dense = p->col_stride == 1 && (p->row_stride == p->cols || p->rows == 1);
    const bool is_padded =
        p->y.plain.scales && (p->y.plain.rows > p->rows || p->y.plain.cols > p->cols);
    if (!is_dense || is_padded || p->y.transposed.scales || p->rows * p->cols < QUANT_TILE)
        return false;
    if (p->y.scaling == TFAN_PER_TENSOR) return true;
    const int64_t in_tiles = p->y.format == TFAN_E2M1 ? p->rows * p->cols : p->cols;
    return p->y.scaling == TFAN_PER_BLOCK && !p->y.gemm_scales && in_tiles % QUANT_TILE == 0;
}

static quantize_job recut(const quantize_job *job, int64_t first, int64_t rows, int64_t cols) {
    quantize_job piece = *job;
    tfan_quantize_params *p = &piece.p;
    p->x = element_at(p->x, p->dtype, first);
    p->rows = rows;
    p->cols = p->row_stride = cols;
    if (p->y.plain.scales) {
        p->y.plain.data = (uint8_t *)p->y.plain.data + first;
        p->y.plain.rows = rows;
        p->y.plain.cols = cols;
    }
    return piece;
}

/* Rows as wide as a tile keep every thread busy, however narrow, flat or ragged x is. A tensorwise
 * job may leave a last short row, which is a second piece. Returns how many there are. */
static int split(const quantize_job *job, quantize_job pieces[2]) {
    pieces[0] = *job;
    if (!can_be_recut(&job->p)) return 1;
    const int64_t elements = job->p.rows * job->p.cols, rest = elements % QUANT_TILE;
    pieces[0] = recut(job, 0, elements / QUANT_TILE, QUANT_TILE);
    if (rest == 0) return 1;
    pieces[1] = recut(job, elements - rest, 1, rest);
    return 2;
}

/* In a transposed MXFP4 copy, a tile writes half a cache line of data and an eighth of a sector of
 * scales to each row. Bands make the tiles that complete them run at the same time. */
static int band_log2_for(const tfan_quantize_params *p, tile_grid grid) {
    enum { BAND_LOG2 = 4 };
    const bool has_bands =
        p->y.format == TFAN_E2M1 && p->y.transposed.scales && grid.down >> BAND_LOG2;
    return has_bands ? BAND_LOG2 : 0;
}

static tfan_status args_for(const quantize_job *job, tile_grid grid, quantize_args *args) {
    const tfan_quantize_params *p = &job->p;
    const int band_log2 = band_log2_for(p, grid);
    const int64_t down = round_up(grid.down, 1 << band_log2);
    REQUIRE((double)down * (double)grid.across <= INT32_MAX, TFAN_UNSUPPORTED,
            "the call has %lld x %lld tiles; a launch can have 2^31 - 1", (long long)down,
            (long long)grid.across);
    const bool rows_aligned = p->rows == 1 || p->row_stride * dtype_bytes(p->dtype) % 16 == 0;
    *args = (quantize_args){.job = *job,
                            .tiles = (uint32_t)(down * grid.across),
                            .tiles_across = (uint32_t)grid.across,
                            .band_log2 = band_log2,
                            .inverse_across = (uint64_t)(INT64_MAX / max_i64(grid.across, 1)) + 1,
                            .in_packets = p->col_stride == 1 && aligned_16(p->x) && rows_aligned};
    return success();
}

static tfan_status make_persistent(gpu_launch *launch, const tfan_device *device) {
    int resident = 0;
    TRY(gpu_resident_blocks(launch, device, &resident));
    launch->blocks = max_i64(1, min_i64(launch->blocks, resident));
    return success();
}

static tfan_status measure(const quantize_job *job, const tfan_device *device) {
    quantize_args args;
    TRY(args_for(job, tiles_of_source(&job->p), &args));
    gpu_launch launch = {.kernel = line_amax_kernels[job->p.dtype],
                         .args = &args,
                         .blocks = args.tiles,
                         .threads = QUANT_THREADS};
    if (job->p.y.scaling == TFAN_PER_TENSOR) {
        launch.kernel = tensor_amax_kernels[job->p.dtype];
        TRY(make_persistent(&launch, device));
    }
    return gpu_run(&launch, device);
}

static tfan_status write_copies(const quantize_job *job, const tfan_device *device,
                                const gpu_facts *facts) {
    const tfan_quantize_params *p = &job->p;
    if (!has_copies(&p->y)) return success();
    quantize_args args;
    TRY(args_for(job, tiles_of_copies(&p->y), &args));
    gpu_launch launch = {.kernel = p->y.format == TFAN_E2M1
                                       ? quantize_mxfp4_kernels[p->dtype][p->seed != NULL]
                                       : quantize_fp8_kernels[p->dtype],
                         .args = &args,
                         .blocks = args.tiles,
                         .threads = QUANT_THREADS,
                         .shared_bytes = staged_bytes(p->dtype, facts->shared_bytes),
                         .pdl = true};
    if (job->producer == PRODUCER_CASTS) {
        launch.kernel = finish_delayed_kernels[p->dtype];
        TRY(make_persistent(&launch, device));
    }
    return gpu_run(&launch, device);
}

tfan_status quantize_gpu(const quantize_job *job, tfan_workspace maxima,
                         const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    quantize_job pieces[2];
    const int count = split(job, pieces);
    if (maxima.bytes > 0 && job->producer == PRODUCER_COMPUTES) {
        TRY(gpu_zero(maxima.data, maxima.bytes, device));
        for (int i = 0; i < count; i++) TRY(measure(&pieces[i], device));
    }
    for (int i = 0; i < count; i++) TRY(write_copies(&pieces[i], device, &facts));
    return success();
}

tfan_status quantize_groups_gpu(const grouped_job *job, bool measures, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const tfan_quantize_groups_params *p = &job->p;
    const tile_grid grid = tiles_of_bands(p);
    const int size = dtype_bytes(p->dtype);
    const bool rows_are_whole = (p->cols | p->row_stride | p->group_stride) % (16 / size) == 0;
    const quantize_groups_args args = {.job = *job,
                                       .measures = measures,
                                       .in_packets =
                                           p->col_stride == 1 && aligned_16(p->x) && rows_are_whole,
                                       .tiles_across = (uint32_t)grid.across};
    const gpu_launch launch = {.kernel = quantize_groups_kernels[p->dtype],
                               .args = &args,
                               .blocks = grid.down * grid.across,
                               .threads = QUANT_TILE,
                               .shared_bytes = QUANT_TILE * QUANT_TILE * size,
                               .pdl = true};
    return gpu_run(&launch, device);
}

tfan_status zero_maxima_gpu(tfan_workspace maxima, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    return gpu_zero(maxima.data, maxima.bytes, device);
}

tfan_status dequantize_gpu(const dequantize_job *job, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const tfan_quantized *x = &job->x.plain;
    const int packet = 16 / dtype_bytes(job->dtype);
    const bool shares_scale = job->x.scaling == TFAN_PER_TENSOR || x->cols % packet == 0;
    const dequantize_args args = {.job = *job,
                                  .map = scale_map_of(&job->x),
                                  .in_packets = shares_scale && (uintptr_t)x->data % 8 == 0};
    const gpu_launch launch = {
        .kernel = dequantize_kernels[job->dtype][job->x.format],
        .args = &args,
        .blocks = ceil_div(x->rows * x->cols, QUANT_THREADS * DEQUANT_PACKETS * packet),
        .threads = QUANT_THREADS,
        .pdl = true};
    return gpu_run(&launch, device);
}

static tfan_status run_on_history(const void *kernel, const void *p, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const gpu_launch launch = {
        .kernel = kernel, .args = p, .blocks = 1, .threads = HISTORY_THREADS};
    return gpu_run(&launch, device);
}

tfan_status amax_predict_gpu(const tfan_amax_predict_params *p, const tfan_device *device) {
    return run_on_history(predict_amaxes_kernel, p, device);
}

tfan_status amax_record_gpu(const tfan_amax_record_params *p, const tfan_device *device) {
    return run_on_history(record_amaxes_kernel, p, device);
}
