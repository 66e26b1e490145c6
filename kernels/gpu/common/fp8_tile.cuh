/* Writes both FP8 copies of a staged tile, for the quantiser and for producers, which compute their
 * tiles. The whole block makes each call, after a barrier. Maxima are magnitude_bits(). */
#pragma once

#include "reduce.cuh"
#include "staged_tile.cuh"
#include "store_fp8.cuh"

enum { RUN = 16, LINE_RUNS = QUANT_TILE / RUN };

/* `line_maxima` serves TFAN_PER_ROW. */
template <tfan_dtype T, bool TRANSPOSED>
DEVICE_FN void write_copy(const tfan_quantize_params &p, const uint8_t *staged, corner tile,
                          fp8_scaling scaling, const uint32_t *line_maxima) {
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
        const packet<T, RUN> stored = read_run<T, RUN, TRANSPOSED>(p, staged, tile, line);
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

/* `largest` is the tile's, wherever `amax` is not known to cover it. */
DEVICE_FN fp8_scaling scaling_of_tile(const tfan_quantized_tensor &y, float amax, bool is_given,
                                      uint32_t largest) {
    const bool saturates = is_given && largest > f32_bits(amax);
    return {.by_row = y.scaling == TFAN_PER_ROW || y.scaling == TFAN_PER_BLOCK,
            .by = fp8_divisor_for(y.format, amax),
            .limit = saturates ? fmaxf(amax, SMALLEST_AMAX) : 0};
}

/* One thread reports a part's maximum. */
DEVICE_FN void raise_amax(const tfan_quantized_tensor &y, uint32_t largest) {
    atomicMax((uint32_t *)y.amax, reported_amax(largest));
}

/* ---- Producers; see csrc/quantize/producer.h ---- */

template <tfan_dtype T, bool TRANSPOSED>
DEVICE_FN void raise_line_maxima(const quantize_job &job, const uint8_t *staged, corner tile) {
    const int64_t first = TRANSPOSED ? tile.col : tile.row;
    const int lines = within_tile((TRANSPOSED ? job.p.cols : job.p.rows) - first);
    uint32_t *maxima = (TRANSPOSED ? job.col_maxima : job.row_maxima) + first;
    NO_UNROLL for (int done = 0; done < lines; done += QUANT_THREADS / LINE_RUNS) {
        const int line = done + (int)(threadIdx.x / LINE_RUNS);
        const uint32_t largest = lane_reduction<MAX>(
            largest_in(read_run<T, RUN, TRANSPOSED>(job.p, staged, tile, line)), LINE_RUNS);
        if (threadIdx.x % LINE_RUNS == 0 && line < lines) atomicMax(&maxima[line], largest);
    }
}

/* What the kernel has to do, which under delayed scaling only the device can tell. */
struct producer_duties {
    float given_amax;
    bool casts;         /* it writes the copies, and else only measures */
    bool writes_values; /* to job.p.x */
};

DEVICE_FN producer_duties duties_of(const quantize_job &job) {
    const float given = job.p.given_amax ? *job.p.given_amax : 0;
    const bool casts = job.p.y.scaling >= TFAN_PER_BLOCK || is_usable_amax(given);
    return {given, casts, job.keeps_values || !casts};
}

/* Does all that is left to do for a tile that was staged in runs of RUN, with zeros outside the
 * matrix. `largest` is the whole tile's. */
template <tfan_dtype T>
DEVICE_FN void finish_tile(const quantize_job &job, producer_duties duties, const uint8_t *staged,
                           corner tile, uint32_t largest) {
    const tfan_quantize_params &p = job.p;
    if (p.y.amax && threadIdx.x == 0) raise_amax(p.y, largest);
    if (job.row_maxima) raise_line_maxima<T, false>(job, staged, tile);
    if (job.col_maxima) raise_line_maxima<T, true>(job, staged, tile);
    if (!duties.casts || p.y.scaling == TFAN_PER_ROW) return;
    const float amax = p.y.amax ? duties.given_amax : f32_from_bits(largest);
    const fp8_scaling scaling = scaling_of_tile(p.y, amax, p.y.amax, largest);
    if (p.y.plain.scales) write_copy<T, false>(p, staged, tile, scaling, nullptr);
    if (p.y.transposed.scales) write_copy<T, true>(p, staged, tile, scaling, nullptr);
}
