/* A block reads a tile of x, each thread a batch of its rows at a time. Maxima are
 * magnitude_bits(). */
#pragma once

#include "gpu/common/reduce.cuh"
#include "gpu/common/staged_tile.cuh"
#include "kernels.h"

enum { BATCH = 8 };

DEVICE_FN corner corner_of(const quantize_args &a, uint32_t tile) {
    const uint32_t column = tile >> a.band_log2, in_band = tile - (column << a.band_log2);
    const uint32_t band = (uint32_t)__umul64hi(2 * column, a.inverse_across);
    const uint32_t down = (band << a.band_log2) + in_band, across = column - band * a.tiles_across;
    return {(int64_t)down * QUANT_TILE, (int64_t)across * QUANT_TILE};
}

/* The first `count` elements, and then zeros. */
template <tfan_dtype T>
DEVICE_FN x_packet<T> gather_packet(const void *first, int64_t stride, int count) {
    x_packet<T> gathered = {};
    UNROLL for (int i = 0; i < PACKET<T>; i++)
        if (i < count) place_element(&gathered, i, first, i * stride);
    return gathered;
}

/* The thread's packet of the tile's rows from `row` on. What lies outside x is zero. */
template <tfan_dtype T>
DEVICE_FN void load_batch(x_packet<T> (&batch)[BATCH], const quantize_args &a, corner tile,
                          int row) {
    const tfan_quantize_params &p = a.job.p;
    const int col = my_packet<T>() * PACKET<T>;
    const void *first =
        element_at(p.x, T, (tile.row + row) * p.row_stride + (tile.col + col) * p.col_stride);
    const int64_t rows = p.rows - tile.row - row, cols = p.cols - tile.col - col;
    if (a.in_packets && rows >= BATCH && cols >= PACKET<T>) {
        UNROLL for (int i = 0; i < BATCH; i++)
            batch[i] = load_packet<T, PACKET<T>>(element_at(first, T, i * p.row_stride), 0, true);
    } else {
        UNROLL for (int i = 0; i < BATCH; i++)
            batch[i] = gather_packet<T>(element_at(first, T, i * p.row_stride), p.col_stride,
                                        i < rows ? within_tile(cols) : 0);
    }
}

/* Needs a barrier after it. If it `measures`, returns the maximum of what this thread loaded. */
template <tfan_dtype T, int N>
DEVICE_FN uint32_t stage_tile(const quantize_args &a, corner tile, bool measures) {
    uint32_t stored = 0;
    NO_UNROLL for (int done = 0; done < THREAD_ROWS<T>; done += BATCH) {
        const int row = my_row_group<T>() * THREAD_ROWS<T> + done;
        x_packet<T> batch[BATCH];
        load_batch<T>(batch, a, tile, row);
        if (is_staged<T>()) stage_packets<T, N>(block_shared_memory(), row, batch);
        if (!measures) continue;
        UNROLL for (const x_packet<T> &loaded : batch)
            stored = larger_stored<T>(stored, largest_stored(loaded));
    }
    return widened_maximum<T>(stored);
}
