/* wgmma on the FP8 tiles of q, k, v and dout; fp8_tiles in kernels.h has their layout. */
#pragma once

#include <float.h>

#include "gpu/sm90/descriptors.cuh"
#include "kernels.h"

/* What a product of q and k is multiplied by. It is never 0, which would turn hidden scores into
 * NaN. */
DEVICE_FN float fp8_score_factor(float query_factor, float key_scale) {
    return fmaf(query_factor, key_scale, FLT_MIN);
}

/* wgmma_tiles_nt for the half of an FP8 tile `a` that is this warpgroup's. */
template <int N, int DIM>
DEVICE_FN void wgmma_fp8_tiles_nt(float *d, const void *a, int warpgroup, const void *b) {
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

/* wgmma_tiles_rs for an FP8 tile of values, which is stored by columns. */
template <int DIM>
DEVICE_FN void wgmma_fp8_tiles_rs(float *d, const uint32_t *weights, const void *b) {
    constexpr int WIDTH = DIM == 64 ? 64 : 128;
    const uint32_t right = tile_descriptor<DIM>(b);
#pragma unroll
    for (int step = 0; step < FP8_TILE_ROWS / 32; step++)
#pragma unroll
        for (int column = 0; column < DIM; column += WIDTH)
            wgmma_rs_e4m3<WIDTH>(d + column / 2, weights + 4 * step,
                                 right + column_step<DIM>(step) + row_step(column / 16), true);
}
