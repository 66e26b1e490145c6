/* Writes the FP8 copies of a band's staged tile, for the grouped quantiser and for kernels that
 * compute their tiles.
 *
 * Gathered rows come from L2, and a GLU's backward makes five copies, so instruction issue would
 * limit fp8_tile.cuh's writer, which finds a scale for each run. Here a lane finds that of one
 * whole line, and its warp then casts those lines, with no barrier. */
#pragma once

#include "fp8_tile.cuh"
#include "shared/bands.h"

/* The whole warp calls it. Each lane probes a group, so two rounds search a thousand. */
DEVICE_FN band find_band(const tfan_groups &groups, int rows, int number) {
    uint32_t group = 0;
    for (uint32_t span = (uint32_t)groups.count; span > 1;) {
        span = (span + LANES - 1) / LANES;
        const int probe = min((int)(group + lane_index() * span), (int)groups.count - 1);
        const bool has_begun = first_band(rows_of_group(&groups, rows, probe), probe) <= number;
        group = warp_reduction<MAX>(has_begun ? (uint32_t)probe : group);
    }
    return band_of_group(&groups, rows, (int)group, number);
}

template <typename V> DEVICE_FN V from_lane(V value, int lane) {
    return shuffle_xor(value, lane ^ lane_index());
}

/* Lanes start at different packets, and so in different banks. */
template <tfan_dtype T> DEVICE_FN uint32_t largest_in_row(const uint8_t *staged, uint32_t row) {
    const uint32_t first = row * ROW_BYTES<T> + row % 8 * PACKET_BYTES;
    uint32_t stored = 0;
    UNROLL for (int i = 0; i < ROW_PACKETS<T>; i++) {
        const uint8_t *from = staged + (first ^ i % 8 * PACKET_BYTES) + i / 8 * 8 * PACKET_BYTES;
        stored = larger_stored<T>(stored, largest_stored(*(const x_packet<T> *)from));
    }
    return widened_maximum<T>(stored);
}

/* Lanes have neighbouring columns. Those that share a packet divide the rows between them. */
template <tfan_dtype T> DEVICE_FN uint32_t largest_in_column(const uint8_t *staged, uint32_t col) {
    constexpr int N = PACKET<T>, ROWS = QUANT_TILE / N;
    uint32_t words[4] = {};
    UNROLL for (int run = 0; run < ROWS; run += RUN) {
        const uint8_t *first = staged + staged_at<T, RUN>(col % N * ROWS + run, col / N);
        UNROLL for (int i = 0; i < RUN; i++) {
            const x_packet<T> row = *(const x_packet<T> *)(first + i * ROW_BYTES<T>);
            UNROLL for (int j = 0; j < 4; j++)
                words[j] = larger_stored<T>(words[j], row.words[j]);
        }
    }
    /* Each step halves the words that a lane keeps, down to the one with its own column. */
    UNROLL for (int half = 2, mask = N / 2; half > 0; half /= 2, mask /= 2) {
        UNROLL for (int i = 0; i < half; i++) {
            const uint32_t low = words[i], high = words[half + i];
            words[i] = larger_stored<T>(col & mask ? high : low,
                                        shuffle_xor(col & mask ? low : high, mask));
        }
    }
    if (T == TFAN_F32) return words[0];
    const uint32_t pair = larger_stored<T>(words[0], shuffle_xor(words[0], 1));
    return magnitude_bits(low_of_pair<T>(pair >> col % 2 * 16));
}

template <tfan_dtype T> DEVICE_FN uint32_t largest_in_tile(const uint8_t *staged) {
    uint32_t largest = 0;
    NO_UNROLL for (int row = lane_index(); row < QUANT_TILE; row += LANES)
        largest = max(largest, largest_in_row<T>(staged, row));
    return warp_reduction<MAX>(largest);
}

/* The lines of this warp, each lane having the divisor of one. */
template <tfan_dtype T, bool TRANSPOSED>
DEVICE_FN void cast_lines(uint8_t *codes, tfan_format format, band_lines lines,
                          const uint8_t *staged, fp8_divisor own) {
    constexpr int STEP = LANES / LINE_RUNS;
    const uint32_t first = threadIdx.x % QUANT_TILE / LANES * LANES, run = threadIdx.x % LINE_RUNS;
    uint32_t line = first + threadIdx.x % LANES / LINE_RUNS;
    const uint32_t wanted = (int)run * RUN < lines.length ? lines.count : 0;
    int64_t index = lines.first_code + (int64_t)line * lines.stride + run * RUN;
    NO_UNROLL for (int done = 0; done < LANES;
                    done += STEP, line += STEP, index += (int64_t)STEP * lines.stride) {
        const packet<T, RUN> stored = TRANSPOSED ? read_column_run<T, RUN>(staged, line, run)
                                                 : read_row_run<T, RUN>(staged, line, run);
        const int owner = (int)(line % LANES);
        const fp8_divisor by = {from_lane(own.scale, owner), from_lane(own.reciprocal, owner)};
        store_fp8({.data = codes,
                   .index = index,
                   .wanted = line < wanted,
                   .count = RUN,
                   .is_aligned = true},
                  format, {.by = by}, stored);
    }
}

/* A tile, staged in runs of RUN with zeros outside the band. */
struct band_tile {
    band of;
    int col;
    const uint8_t *staged;
    uint32_t largest; /* TFAN_PER_TILE only */
};

/* QUANT_TILE neighbouring threads call it, after a barrier. They write the tile's part of one
 * copy, if the job has that, or in a pass that `measures` they raise its maxima. */
template <tfan_dtype T>
DEVICE_FN void finish_band_copy(const grouped_job &job, const band_tile &tile, bool transposed,
                                bool measures) {
    const tfan_fp8_copy copy = *copy_of(&job, transposed);
    uint32_t *maxima = job.maxima[transposed];
    if (!copy.scales || (measures && !maxima)) return;
    const band_lines lines = lines_of_tile(&job.p, tile.of, tile.col, transposed);
    const int line = (int)(threadIdx.x % QUANT_TILE);
    const int64_t scale = lines.first_scale + line * lines.scale_step;
    const bool has_scale = line < lines.count || lines.scale_step == 0;
    const uint32_t known = maxima && has_scale ? maxima[scale] : tile.largest;
    uint32_t largest = known;
    if (measures || job.p.y.scaling == TFAN_PER_BLOCK)
        largest = transposed ? largest_in_column<T>(tile.staged, line)
                             : largest_in_row<T>(tile.staged, line);
    if (measures) {
        if (lines.scale_step == 0) largest = warp_reduction<MAX>(largest);
        if (largest > known && (lines.scale_step || lane_index() == 0))
            atomicMax(&maxima[scale], largest);
        return;
    }
    const fp8_divisor own = fp8_divisor_for(job.p.y.format, f32_from_bits(largest));
    if (line < lines.scales) copy.scales[scale] = own.scale;
    if (transposed) {
        cast_lines<T, true>((uint8_t *)copy.data, job.p.y.format, lines, tile.staged, own);
    } else {
        cast_lines<T, false>((uint8_t *)copy.data, job.p.y.format, lines, tile.staged, own);
    }
}
