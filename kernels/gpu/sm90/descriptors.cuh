/* Tiles in shared memory with the 128-byte swizzle, as TMA writes them: their addresses, their
 * wgmma descriptors, and products of whole tiles.
 *
 * A tile of R rows lies as panels of 128 bytes' worth of columns: row r of panel p starts at byte
 * (p * R + r) * 128, and its eight 16-byte chunks are XORed with r % 8. Tiles are 1024-byte
 * aligned. */
#pragma once

#include "gpu/ptx/mma.cuh"
#include "gpu/ptx/wgmma.cuh"
#include "hardware.h"

/* ---- Addresses ---- */

/* The offset of a row's byte within a panel. */
DEVICE_FN int swizzled(int row, int byte) { return row * PANEL_ROW_BYTES + (byte ^ row % 8 * 16); }

/* A lane's address, for ldmatrix and stmatrix, in the first 16 columns of 16 rows of a
 * 16-bit tile; and from that its address in a later 16, if the tile has TILE_ROWS. */
DEVICE_FN uint32_t matrix_row(const void *rows, unsigned lane) {
    return shared_address(rows) + lane % 16 * PANEL_ROW_BYTES + (lane / 16 ^ lane % 8) * 16;
}

template <int TILE_ROWS> DEVICE_FN uint32_t matrix_step(uint32_t first, int step) {
    return (first ^ step % 4 * 32) + step / 4 * TILE_ROWS * PANEL_ROW_BYTES;
}

/* Writes 16 packed rows into a shared tile of TILE_ROWS, from `rows` on. */
template <int TILE_ROWS, int COUNT>
DEVICE_FN void stage_rows(void *rows, const uint32_t (&pairs)[COUNT], unsigned lane) {
    const uint32_t first = matrix_row(rows, lane);
#pragma unroll
    for (int step = 0; step < COUNT / 4; step++)
        stmatrix(matrix_step<TILE_ROWS>(first, step), pairs + 4 * step);
}

/* ---- Descriptors ---- */

/* The low word of a matrix descriptor: the address, and the distance between panels. */
template <int ROWS> DEVICE_FN uint32_t tile_descriptor(const void *tile) {
    return shared_address(tile) % (1 << 18) / 16 + (ROWS * PANEL_ROW_BYTES / 16 << 16);
}

/* Descriptor offsets of a step of 32 bytes along a tile's columns, and of 16 along its rows. */
template <int ROWS> DEVICE_FN uint32_t column_step(int step) {
    return (step % 4 * 32 + step / 4 * ROWS * PANEL_ROW_BYTES) / 16;
}

DEVICE_FN uint32_t row_step(int step) { return step * PANEL_ROW_BYTES; }

/* ---- Products of 16-bit tiles. These start wgmmas; the caller fences, commits and waits. ---- */

/* d[64][N] = a[64][K] . transpose(b[N][K]), where a is 64 rows of a tile of A_ROWS. */
template <tfan_dtype T, int N, int K, int A_ROWS>
DEVICE_FN void wgmma_tiles_nt(float *d, const void *a, const void *b) {
    const uint32_t left = tile_descriptor<A_ROWS>(a), right = tile_descriptor<N>(b);
#pragma unroll
    for (int step = 0; step < K / 16; step++)
        wgmma_ss<T, N, 0>(d, left + column_step<A_ROWS>(step), right + column_step<N>(step),
                          step > 0);
}

/* d[64][N] += a[64][K] . b[K][N], with a packed in registers. */
template <tfan_dtype T, int K, int N>
DEVICE_FN void wgmma_tiles_rs(float *d, const uint32_t *a, const void *b) {
    const uint32_t right = tile_descriptor<K>(b);
#pragma unroll
    for (int step = 0; step < K / 16; step++) {
        wgmma_rs<T, N == 64 ? 64 : 128, 1>(d, a + 4 * step, right + row_step(step), true);
        if constexpr (N > 128)
            wgmma_rs<T, N - 128, 1>(d + 64, a + 4 * step,
                                    right + row_step(step) + column_step<K>(8), true);
    }
}

/* d[64][64] = transpose(a[K][64]) . b[K][64], for one panel of each; or += to `add`. */
template <tfan_dtype T, int K>
DEVICE_FN void wgmma_tiles_tn(float *d, const void *a, const void *b, bool add = false) {
    const uint32_t left = tile_descriptor<K>(a), right = tile_descriptor<K>(b);
#pragma unroll
    for (int step = 0; step < K / 16; step++)
        wgmma_ss<T, 64, 1>(d, left + row_step(step), right + row_step(step), add || step > 0);
}
