/* A tile's sums on their way to c. They pass through shared memory, a strip of each warp at a time,
 * so that threads write whole packets of c's rows. */
#pragma once

#include "gpu/common/packet.cuh"
#include "gpu/common/patch.cuh"
#include "kernels.h"

using tile_sums = patch<GEMM_TILE, GEMM_TILE, GEMM_THREADS / LANES, 2>;

struct __align__(16) staged_strips {
    static constexpr int ROWS = 16 * tile_sums::WARPS_DOWN;
    float at[ROWS][GEMM_TILE + 8];
};

template <int N>
DEVICE_FN void add_stored(float (&sums)[N], const void *row, tfan_dtype dtype, int column) {
    float terms[N];
    load_values(terms, row, dtype, column, true);
    UNROLL for (int i = 0; i < N; i++)
        sums[i] += terms[i];
}

/* Each thread takes N columns at a time. */
template <int N>
DEVICE_FN void store_strips(const tfan_product &c, const gemm_tile &tile, const tile_target &target,
                            const staged_strips *staged, int strip) {
    constexpr int ACROSS = GEMM_TILE / N;
    const int column = (int)(threadIdx.x % ACROSS) * N;
#pragma unroll 1
    for (int i = (int)(threadIdx.x / ACROSS); i < staged_strips::ROWS; i += GEMM_THREADS / ACROSS) {
        const int row = i / 16 * tile_sums::ROWS + 16 * strip + i % 16;
        if (row >= tile.rows[FACTOR_A].count || column >= tile.rows[FACTOR_B].count) return;
        void *to = element_at(target.corner, c.dtype, row * c.stride);
        float sums[N];
        load_values(sums, staged->at[i], TFAN_F32, column, true);
        if (target.bias) add_stored(sums, target.bias, c.dtype, column);
        if (target.accumulates) {
            if (c.dtype == TFAN_BF16) unpack(sums, rounded<TFAN_BF16>(sums));
            if (c.dtype == TFAN_F16) unpack(sums, rounded<TFAN_F16>(sums));
            add_stored(sums, to, c.dtype, column);
        }
        store_values(to, c.dtype, column, true, sums);
    }
}

/* No thread may still be using the memory of `staged`. */
DEVICE_FN void store_sums(const tfan_gemm_params *p, const gemm_tile &tile, const tile_sums &sums,
                          staged_strips *staged) {
    const tile_target target = target_of(p, &tile);
    const bool in_packets = ((uintptr_t)target.corner | (uintptr_t)target.bias) % 16 == 0 &&
                            (p->c.stride | tile.rows[FACTOR_B].count) % 8 == 0;
    const int row = first_row(sums) / tile_sums::STRIPS + thread_row();
    const int column = first_column(sums) + thread_column();
    /* The loop stays rolled, to have one copy of the stores' code. */
#pragma unroll 1
    for (int turn = 0; turn < tile_sums::STRIPS; turn++) {
        UNROLL for (int strip = 0; strip < tile_sums::STRIPS; strip++) {
            if (strip != turn) continue;
            UNROLL for (int i = 0; i < tile_sums::COUNT; i++)
                staged->at[row + 8 * register_half(i)][column + register_column(i)] =
                    sums.strips[strip][i];
        }
        __syncthreads();
        if (in_packets)
            store_strips<8>(p->c, tile, target, staged, turn);
        else
            store_strips<1>(p->c, tile, target, staged, turn);
        __syncthreads();
    }
}
