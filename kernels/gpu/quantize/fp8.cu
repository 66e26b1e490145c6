/* Quantises to FP8, under every recipe and in every format. A block takes one tile. */
#include "gpu/common/store_fp8.cuh"
#include "staging.cuh"

enum { RUN = 16, LINE_RUNS = QUANT_TILE / RUN };

/* `line_maxima` serves TFAN_PER_ROW. */
template <tfan_dtype T, bool TRANSPOSED>
DEVICE_FN void write_copy(const tfan_quantize_params &p, corner tile, fp8_scaling scaling,
                          const uint32_t *line_maxima) {
    constexpr int STEP = QUANT_THREADS / LINE_RUNS;
    const copy_tile part = part_of(&p.y, TRANSPOSED, tile.row, tile.col);
    const int first_line = (int)(threadIdx.x / LINE_RUNS),
              col = (int)(threadIdx.x % LINE_RUNS) * RUN;
    const int64_t cols = part.copy->cols;
    line_scales scales = {};
    if (scaling.by_row && col == 0) scales = line_scales_of(&p.y, part);
    if (p.y.scaling == TFAN_PER_TILE && threadIdx.x == 0)
        store_tile_scale(&p.y, part, scaling.by.scale);

    int64_t index = (part.row + first_line) * cols + part.col + col;
    NO_UNROLL for (int done = 0; done < part.rows; done += STEP, index += STEP * cols) {
        const int line = first_line + done;
        const packet<T, RUN> stored = read_run<T, RUN, TRANSPOSED>(p, tile, line);
        if (scaling.by_row)
            scaling.largest = p.y.scaling == TFAN_PER_ROW
                                  ? line_maxima[line]
                                  : lane_reduction<MAX>(largest_in(stored), LINE_RUNS);
        const fp8_destination to = {.data = (uint8_t *)part.copy->data,
                                    .index = index,
                                    .wanted = line < part.rows,
                                    .count = part.cols - col,
                                    .is_aligned = cols % RUN == 0,
                                    .scales = scales.first,
                                    .scale_index = line * scales.step};
        store_fp8(to, p.y.format, scaling, stored);
    }
}

/* Delayed scaling's report of a tile's maximum. */
DEVICE_FN void report(const tfan_quantize_params &p, uint32_t largest, uint32_t seen) {
    if (reported_amax(largest) > seen) atomicMax((uint32_t *)p.y.amax, reported_amax(largest));
    if (largest >= F32_INFINITY) store_tensor_scale(&p.y, f32_from_bits(F32_NAN));
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_THREADS, 4) quantize_fp8(
    KERNEL_ARGS(quantize_args) a) {
    __shared__ uint32_t row_maxima[QUANT_TILE], col_maxima[QUANT_TILE];
    const tfan_quantize_params &p = a.job.p;
    const corner tile = corner_of(a, blockIdx.x);
    pdl_wait();
    pdl_launch_dependents();
    /* These loads are first used after the tile's, so that all are in flight together. */
    const float given = p.given_amax ? *p.given_amax : 0, measured = p.y.amax ? *p.y.amax : 0;
    const int thread = (int)(threadIdx.x % QUANT_THREADS);
    const bool has_row = a.job.row_maxima && thread < within_tile(p.rows - tile.row);
    const bool has_col = a.job.col_maxima && thread < within_tile(p.cols - tile.col);
    const uint32_t row_maximum = has_row ? a.job.row_maxima[tile.row + thread] : 0;
    const uint32_t col_maximum = has_col ? a.job.col_maxima[tile.col + thread] : 0;

    const bool measures = p.given_amax || p.y.scaling == TFAN_PER_TILE;
    uint32_t largest = stage_tile<T, RUN>(a, tile, measures);
    if (thread < QUANT_TILE) row_maxima[thread] = row_maximum, col_maxima[thread] = col_maximum;
    if (measures) {
        largest = block_reduction<MAX, QUANT_THREADS>(largest);
    } else {
        __syncthreads();
    }

    const bool delayed = is_usable_amax(given);
    const float amax = delayed ? given : p.y.amax ? measured : f32_from_bits(largest);
    const bool saturates = delayed && largest > f32_bits(given);
    const fp8_scaling scaling = {.by_row =
                                     p.y.scaling == TFAN_PER_ROW || p.y.scaling == TFAN_PER_BLOCK,
                                 .by = fp8_divisor_for(p.y.format, amax),
                                 .limit = saturates ? fmaxf(given, SMALLEST_AMAX) : 0};
    if (thread == 0 && delayed) report(p, largest, f32_bits(measured));
    if (thread == 0 && !delayed && p.y.amax && blockIdx.x == 0)
        store_tensor_scale(&p.y, scaling.by.scale);
    if (p.y.plain.scales) write_copy<T, false>(p, tile, scaling, row_maxima);
    if (p.y.transposed.scales) write_copy<T, true>(p, tile, scaling, col_maxima);
}

const void *const quantize_fp8_kernels[] = {(const void *)quantize_fp8<TFAN_F32>,
                                            (const void *)quantize_fp8<TFAN_BF16>,
                                            (const void *)quantize_fp8<TFAN_F16>};
