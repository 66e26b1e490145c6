/* Rounds the portable backward's fp32 sums; see attn_bwd_finish_args. */
#include "gpu/ptx/memory.cuh"
#include "kernels.h"
#include "tiles.cuh"

/* The last sums go first: they are the likeliest to be in L2 still. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(FINISH_THREADS)
    portable_finish(KERNEL_ARGS(attn_bwd_finish_args) a) {
    constexpr int ROWS = FINISH_STRIPS * FRAGMENT_ROWS;
    __shared__ shared_tile<ROWS, PANEL> staging;
    const unsigned block = gridDim.x - 1 - blockIdx.x, tile_blocks = a.tile_rows / ROWS * a.panels;
    const int tile = (int)(block / tile_blocks), width = a.panels * PANEL;
    const int row = (int)(block % tile_blocks / a.panels * ROWS),
              column = (int)(block % a.panels * PANEL);
    const int flat_head = tile / a.tiles, batch = flat_head / a.heads;
    pdl_wait();
    const attn_span rows = span_from_scratch_tile(&a.side, a.tile_rows, batch, tile % a.tiles);
    if (row >= rows.room) return;

    patch<ROWS, PANEL, FINISH_THREADS / LANES> sums = {};
    const float *first =
        a.fragments + ((int64_t)tile * a.tile_rows + row) * width + column * FRAGMENT_ROWS;
    for (int split = 0; split < a.splits; split++, first += a.fragment_count * FRAGMENT_FLOATS)
        for_scratch_places(sums, first, width, [](float *values, const float *from) {
            const float_run run = *(const float_run *)from;
            for (int i = 0; i < ATOMIC_FLOATS; i++) values[i] += run.at[i];
        });
    stage<T>(&staging, sums, a.factor);
    __syncthreads();
    store_tile<FINISH_THREADS>(rows_at(&a.tensor, {rows.start + row, flat_head % a.heads, batch},
                                       rows.room - row, a.dim, column),
                               &staging);
}

const void *const attn_finish_portable_bf16_kernel = (const void *)portable_finish<TFAN_BF16>;
const void *const attn_finish_portable_f16_kernel = (const void *)portable_finish<TFAN_F16>;
