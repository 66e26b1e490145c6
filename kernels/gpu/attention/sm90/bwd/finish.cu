/* Rounds the backward's fp32 sums; see attn_bwd_finish_args. */
#include "gpu/attention/sm90/fragment.cuh"

/* A warp takes one fragment. The last ones go first: they are the likeliest to be in L2 still. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(PASS_THREADS)
    attn_bwd_finish(KERNEL_ARGS(attn_bwd_finish_args) a) {
    __shared__ __align__(1024) uint8_t staging[PASS_WARPS][FRAGMENT_ROWS * PANEL_ROW_BYTES];
    const int warp = warp_index();
    const int64_t fragment = (int64_t)(gridDim.x - 1 - blockIdx.x) * PASS_WARPS + warp;
    /* A tile has a multiple of four fragments, which spares a 64-bit division. */
    const unsigned four = (unsigned)(fragment / 4),
                   tile_fours = a.tile_rows / (4 * FRAGMENT_ROWS) * a.panels;
    const int tile = (int)(four / tile_fours);
    const unsigned place = four % tile_fours * 4 + warp % 4;
    const int row = (int)(place / a.panels * FRAGMENT_ROWS),
              column = (int)(place % a.panels * PANEL);
    const int flat_head = tile / a.tiles, batch = flat_head / a.heads;
    pdl_wait();
    if (fragment >= a.fragment_count) return;
    const attn_span rows = span_from_scratch_tile(&a.side, a.tile_rows, batch, tile % a.tiles);
    if (row >= rows.room) return;
    if (a.first_unrounded && rows.room >= a.tile_rows &&
        tile < a.first_unrounded[tile % a.dq_warps])
        return;

    float values[32] = {};
    const int splits = tile % a.tiles < a.first_split_tile ? 1 : a.splits;
    for (int split = 0; split < splits; split++) {
        const float *from = a.fragments + (split * a.fragment_count + fragment) * FRAGMENT_FLOATS;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float4 four = __ldcs((const float4 *)from + i * LANES + lane_index());
            values[4 * i] += four.x;
            values[4 * i + 1] += four.y;
            values[4 * i + 2] += four.z;
            values[4 * i + 3] += four.w;
        }
    }
    scale_rows(values, a.factor, a.factor);
    store_rows<T, FRAGMENT_ROWS>(rows_at(&a.tensor, {rows.start + row, flat_head % a.heads, batch},
                                         rows.room - row, a.dim, column),
                                 values, staging[warp]);
}

const void *const attn_finish_sm90_bf16_kernel = (const void *)attn_bwd_finish<TFAN_BF16>;
const void *const attn_finish_sm90_f16_kernel = (const void *)attn_bwd_finish<TFAN_F16>;
