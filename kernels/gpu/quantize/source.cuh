/* A block reads a tile of x.
 *
 * Neighbouring threads take the neighbouring 16-byte packets of a row, and each thread takes that
 * packet of several rows in a row, a batch at a time. Maxima are magnitude_bits(). */
#pragma once

#include "gpu/common/reduce.cuh"
#include "kernels.h"

enum { BATCH = 8 };

template <tfan_dtype T> constexpr int ROW_PACKETS = QUANT_TILE / PACKET<T>;
template <tfan_dtype T> constexpr int ROW_GROUPS = QUANT_THREADS / ROW_PACKETS<T>;
template <tfan_dtype T> constexpr int THREAD_ROWS = QUANT_TILE / ROW_GROUPS<T>;
template <tfan_dtype T> using x_packet = packet<T, PACKET<T>>;

template <tfan_dtype T> DEVICE_FN int my_packet() { return (int)(threadIdx.x % ROW_PACKETS<T>); }
template <tfan_dtype T> DEVICE_FN int my_row_group() { return (int)(threadIdx.x / ROW_PACKETS<T>); }

struct corner {
    int64_t row, col;
};

DEVICE_FN corner corner_of(const quantize_args &a, uint32_t tile) {
    const uint32_t column = tile >> a.band_log2, in_band = tile - (column << a.band_log2);
    const uint32_t band = (uint32_t)__umul64hi(2 * column, a.inverse_across);
    const uint32_t down = (band << a.band_log2) + in_band, across = column - band * a.tiles_across;
    return {(int64_t)down * QUANT_TILE, (int64_t)across * QUANT_TILE};
}

/* Sets element i, which is zero so far, to from[index]. */
template <tfan_dtype T, int N>
DEVICE_FN void place_element(packet<T, N> *stored, int i, const void *from, int64_t index) {
    if (T == TFAN_F32) {
        stored->words[i] = ((const uint32_t *)from)[index];
    } else {
        stored->words[i / 2] |= (uint32_t)((const uint16_t *)from)[index] << i % 2 * 16;
    }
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
