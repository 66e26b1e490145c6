/* The memory-bound passes before and after the backward's main kernel; see kernels.h. */
#include "fragment.cuh"

/* lse in base 2, for P = 2^(score - lse). Rows without keys get +inf, so that P is 0. From 2^22 on,
 * an lse's rounding error could leave it well below its largest score and make P overflow, so it
 * is moved up by a few units in the last place. */
DEVICE_FN float lse_for_backward(float lse) {
    const float base_2 = lse * LOG2_E;
    if (lse == -INFINITY) return INFINITY;
    return fabsf(base_2) < 0x1p22f ? base_2 : fmaf(fabsf(base_2), 0x1p-22f, base_2);
}

template <tfan_dtype T> DEVICE_FN float dot_of_pairs(uint32_t a, uint32_t b, float sum) {
    sum = fmaf(low_of_pair<T>(a), low_of_pair<T>(b), sum);
    return fmaf(high_of_pair<T>(a), high_of_pair<T>(b), sum);
}

/* A block takes one query tile; DIM / 8 neighbouring lanes share a row. */
template <tfan_dtype T, int DIM>
static __global__ void __launch_bounds__(BWD_PASS_THREADS)
    attn_bwd_prepare(KERNEL_ARGS(attn_bwd_prepare_args) a) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM), ROW_LANES = DIM / 8;
    constexpr int PASS_ROWS = BWD_PASS_THREADS / ROW_LANES, PASSES = QUERY_TILE / PASS_ROWS;
    const int tile = (int)blockIdx.x, thread = (int)threadIdx.x;
    const int flat_head = tile / a.query_tiles, first_query = tile % a.query_tiles * QUERY_TILE;
    const int batch = flat_head / a.heads, head = flat_head % a.heads;
    const int column = thread % ROW_LANES * 8;
    wait_for_earlier_kernels();
    let_later_kernels_start();

    uint4 out[PASSES] = {}, dout[PASSES] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int query = first_query + pass * PASS_ROWS + thread / ROW_LANES;
        if (query < a.seq_q && column < a.dim_v) {
            out[pass] = __ldcs((const uint4 *)((const uint16_t *)a.out.data + column +
                                               attn_offset(&a.out, batch, query, head)));
            dout[pass] = *(const uint4 *)((const uint16_t *)a.dout.data + column +
                                          attn_offset(&a.dout, batch, query, head));
        }
    }

    const int64_t first_stat = (int64_t)flat_head * a.seq_q + first_query;
    float *stats = a.stats + (int64_t)tile * 2 * QUERY_TILE;
    if (thread < QUERY_TILE)
        stats[thread] = first_query + thread < a.seq_q
                            ? lse_for_backward(a.lse[first_stat + thread])
                            : INFINITY;
    if (a.dq_fragments) {
        float4 *zeros = (float4 *)(a.dq_fragments + (int64_t)tile * QUERY_TILE * DIM);
#pragma unroll
        for (int i = 0; i < QUERY_TILE * DIM / 4; i += BWD_PASS_THREADS)
            zeros[i + thread] = make_float4(0, 0, 0, 0);
    }
    if (a.units_taken && tile == 0 && thread == 0) *a.units_taken = 0;

#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int row = pass * PASS_ROWS + thread / ROW_LANES;
        float sum = dot_of_pairs<T>(out[pass].x, dout[pass].x, 0);
        sum = dot_of_pairs<T>(out[pass].y, dout[pass].y, sum);
        sum = dot_of_pairs<T>(out[pass].z, dout[pass].z, sum);
        sum = dot_of_pairs<T>(out[pass].w, dout[pass].w, sum);
#pragma unroll
        for (int mask = 1; mask < ROW_LANES; mask *= 2) sum += shuffle_xor(sum, mask);
        /* A row without keys ignores its dlse, which a loss on an lse of -inf can make NaN. */
        const bool has_dlse =
            a.dlse && first_query + row < a.seq_q && a.lse[first_stat + row] != -INFINITY;
        if (column == 0) stats[QUERY_TILE + row] = has_dlse ? sum - a.dlse[first_stat + row] : sum;
    }
}

/* A warp takes one fragment. The last ones go first: they are the likeliest to be in L2 still. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(BWD_PASS_THREADS)
    attn_bwd_finish(KERNEL_ARGS(attn_bwd_finish_args) a) {
    constexpr int WARPS = BWD_PASS_THREADS / LANES;
    __shared__ __align__(1024) uint8_t staging[WARPS][FRAGMENT_ROWS * PANEL_ROW_BYTES];
    const int warp = (int)threadIdx.x / LANES;
    const int64_t fragment = (int64_t)(gridDim.x - 1 - blockIdx.x) * WARPS + warp;
    const int64_t row = fragment / a.panels * FRAGMENT_ROWS;
    const int flat_head = (int)(row / a.padded_seq), column = (int)(fragment % a.panels) * PANEL;
    const tile_origin origin = {(int)(row % a.padded_seq), flat_head % a.heads,
                                flat_head / a.heads};
    wait_for_earlier_kernels();
    if (fragment >= a.fragment_count || origin.row >= a.seq) return;

    float values[32] = {};
    for (int split = 0; split < a.splits; split++) {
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
    global_rows to = rows_at(&a.tensor, origin, a.seq, a.dim - column);
    to.first += column;
    store_rows<T, FRAGMENT_ROWS>(to, values, staging[warp]);
}

#define VARIANT(T, DIM)                                                                            \
    {T, DIM, (const void *)attn_bwd_prepare<T, DIM>, (const void *)attn_bwd_finish<T>}

const attn_bwd_pass_variant attn_bwd_sm90_pass_variants[] = {
    VARIANT(TFAN_BF16, 64),
    VARIANT(TFAN_BF16, 128),
    VARIANT(TFAN_F16, 64),
    VARIANT(TFAN_F16, 128),
    {},
};
