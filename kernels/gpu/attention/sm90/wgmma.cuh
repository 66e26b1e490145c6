/* Warpgroup matrix products on tiles laid out as in pipeline.cuh.
 *
 * A product has 64 rows, of which each warp of the warpgroup holds a strip (layout.cuh). */
#pragma once

#include "gpu/sm90/pipeline.cuh"

/* The low word of a matrix descriptor: the address, and the distance between panels. */
template <int ROWS> DEVICE_FN uint32_t tile_descriptor(const void *tile) {
    return shared_address(tile) % (1 << 18) / 16 + (ROWS * PANEL_ROW_BYTES / 16 << 16);
}

/* Descriptor offsets of a step of 16 along a tile's columns, and along its rows. */
template <int ROWS> DEVICE_FN uint32_t column_step(int step) {
    return (step % 4 * 32 + step / 4 * ROWS * PANEL_ROW_BYTES) / 16;
}

DEVICE_FN uint32_t row_step(int step) { return step * PANEL_ROW_BYTES; }

/* d[64][N] = a[64][DIM] . transpose(b[N][DIM]), where a is 64 rows of a tile of A_ROWS. */
template <tfan_dtype T, int N, int DIM, int A_ROWS>
DEVICE_FN void start_row_products(float *d, const void *a, const void *b) {
    const uint32_t left = tile_descriptor<A_ROWS>(a), right = tile_descriptor<N>(b);
#pragma unroll
    for (int step = 0; step < DIM / 16; step++)
        wgmma_ss<T, N, 0>(d, left + column_step<A_ROWS>(step), right + column_step<N>(step),
                          step > 0);
}

/* d[64][DIM] += weights[64][ROWS] . b[ROWS][DIM], with the weights packed in registers. */
template <tfan_dtype T, int ROWS, int DIM>
DEVICE_FN void start_weighted_sum(float *d, const uint32_t *weights, const void *b) {
    const uint32_t right = tile_descriptor<ROWS>(b);
#pragma unroll
    for (int step = 0; step < ROWS / 16; step++) {
        wgmma_rs<T, DIM == 64 ? 64 : 128, 1>(d, weights + 4 * step, right + row_step(step), true);
        if constexpr (DIM > 128)
            wgmma_rs<T, DIM - 128, 1>(d + 64, weights + 4 * step,
                                      right + row_step(step) + column_step<ROWS>(8), true);
    }
}

/* d[64][64] = transpose(a[ROWS][64]) . b[ROWS][64], for one panel of each; or += to `add`. */
template <tfan_dtype T, int ROWS>
DEVICE_FN void start_column_products(float *d, const void *a, const void *b, bool add = false) {
    const uint32_t left = tile_descriptor<ROWS>(a), right = tile_descriptor<ROWS>(b);
#pragma unroll
    for (int step = 0; step < ROWS / 16; step++)
        wgmma_ss<T, 64, 1>(d, left + row_step(step), right + row_step(step), add || step > 0);
}

/* start_row_products for the half of an FP8 tile `a` that is this warpgroup's; see fp8_tiles. */
template <int N, int DIM>
DEVICE_FN void start_fp8_row_products(float *d, const void *a, int warpgroup, const void *b) {
    static_assert(N == FP8_TILE_ROWS || DIM == 128, "only then is half a tile dense");
    constexpr int ROWS = FP8_TILE_ROWS, HALF_BYTES = DIM == 64 ? 64 : 64 * PANEL_ROW_BYTES;
    const uint32_t left = tile_descriptor<ROWS>(a) + warpgroup * (HALF_BYTES / 16);
    const uint32_t right = tile_descriptor<ROWS>(b);
#pragma unroll
    for (int step = 0; step < DIM / 32; step++) {
        const uint32_t offset = column_step<ROWS>(step);
        if constexpr (DIM == 64) {
            wgmma_ss_e4m3<64>(d, left + offset, right + offset, step > 0);
            wgmma_ss_e4m3<64>(d + 32, left + offset, right + offset + HALF_BYTES / 16, step > 0);
        } else {
            wgmma_ss_e4m3<N>(d, left + offset, right + offset, step > 0);
        }
    }
}

/* start_weighted_sum for an FP8 tile of values, which is stored by columns. */
template <int DIM>
DEVICE_FN void start_fp8_weighted_sum(float *d, const uint32_t *weights, const void *b, bool add) {
    constexpr int WIDTH = DIM == 64 ? 64 : 128;
    const uint32_t right = tile_descriptor<DIM>(b);
#pragma unroll
    for (int step = 0; step < FP8_TILE_ROWS / 32; step++)
#pragma unroll
        for (int column = 0; column < DIM; column += WIDTH)
            wgmma_rs_e4m3<WIDTH>(d + column / 2, weights + 4 * step,
                                 right + column_step<DIM>(step) + row_step(column / 16),
                                 add || step > 0);
}
