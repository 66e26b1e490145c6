/* A block reads a tile of x, and finds maxima in it.
 *
 * Neighbouring threads take the neighbouring 16-byte packets of a row, and each thread takes that
 * packet of several rows in a row, a batch at a time. Maxima are magnitude_bits(). */
#pragma once

#include "gpu/common/packet.cuh"
#include "gpu/ptx/packed.cuh"
#include "kernels.h"

enum { BATCH = 8, QUANT_WARPS = QUANT_THREADS / LANES };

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
            batch[i] = *(const x_packet<T> *)element_at(first, T, i * p.row_stride);
    } else {
        UNROLL for (int i = 0; i < BATCH; i++)
            batch[i] = gather_packet<T>(element_at(first, T, i * p.row_stride), p.col_stride,
                                        i < rows ? within_tile(cols) : 0);
    }
}

/* Maxima in x's dtype: a word holds one, or in 16 bits two, whose signs mean nothing. */
template <tfan_dtype T> DEVICE_FN uint32_t larger_stored(uint32_t maximum, uint32_t word) {
    return T == TFAN_F32 ? max(maximum, word & ~F32_SIGN) : larger_of_pairs<T>(maximum, word);
}

template <tfan_dtype T, int N> DEVICE_FN uint32_t largest_stored(const packet<T, N> &stored) {
    uint32_t even = T == TFAN_F32 ? stored.words[0] & ~F32_SIGN : stored.words[0];
    uint32_t odd = T == TFAN_F32 ? stored.words[1] & ~F32_SIGN : stored.words[1];
    UNROLL for (int i = 2; i < packet<T, N>::WORDS; i += 2) {
        even = larger_stored<T>(even, stored.words[i]);
        odd = larger_stored<T>(odd, stored.words[i + 1]);
    }
    return larger_stored<T>(even, odd);
}

template <tfan_dtype T> DEVICE_FN uint32_t widened_maximum(uint32_t stored) {
    if (T == TFAN_F32) return stored;
    return magnitude_bits(low_of_pair<T>(larger_of_pairs<T>(stored, stored >> 16)));
}

template <tfan_dtype T, int N> DEVICE_FN uint32_t largest_in(const packet<T, N> &stored) {
    return widened_maximum<T>(largest_stored(stored));
}

/* Over each WIDTH neighbouring lanes. */
template <int WIDTH> DEVICE_FN uint32_t largest_of_lanes(uint32_t maximum) {
    UNROLL for (int distance = 1; distance < WIDTH; distance *= 2)
        maximum = max(maximum, f32_bits(shuffle_xor(f32_from_bits(maximum), distance)));
    return maximum;
}

/* Has a barrier. A kernel calls it once. */
DEVICE_FN uint32_t largest_of_block(uint32_t maximum) {
    __shared__ uint32_t by_warp[QUANT_WARPS];
    maximum = largest_of_lanes<LANES>(maximum);
    if (threadIdx.x % LANES == 0) by_warp[threadIdx.x / LANES] = maximum;
    __syncthreads();
    UNROLL for (const uint32_t other : by_warp)
        maximum = max(maximum, other);
    return maximum;
}

DEVICE_FN void store_tensor_scale(const tfan_quantize_params &p, float scale) {
    if (p.plain.scales) *(float *)p.plain.scales = scale;
    if (p.transposed.scales) *(float *)p.transposed.scales = scale;
}
