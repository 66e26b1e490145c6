/* Merges the partial results of a forward whose keys were split or whose heads were folded. */
#include <math.h>

#include "gpu/attention/fp8_gate.cuh"
#include "gpu/attention/remainder.cuh"
#include "gpu/attention/sm90/fragment.cuh"
#include "gpu/attention/softmax.cuh"

/* A warp takes one query, and a lane eight of its columns. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(PASS_THREADS) attn_fwd_combine(
    KERNEL_ARGS(attn_combine_args) a) {
    const int64_t rows = (int64_t)a.queries.count * a.heads * a.queries.rows;
    const int64_t row = (int64_t)blockIdx.x * PASS_WARPS + threadIdx.x / LANES;
    const int flat_head = (int)(row / a.queries.rows), query = (int)(row % a.queries.rows);
    const int batch = flat_head / a.heads, head = flat_head % a.heads, column = 8 * lane_index();
    pdl_wait();
    if (is_closed(&a.gate) || row >= rows || column >= a.dim_v) return;

    const bool is_real = query < side_span(&a.queries, batch).length;
    const int splits = is_real ? a.partials.splits : 0;
    const float sink = is_real && a.sink ? a.sink[head] : -INFINITY;
    float top = fmaxf(sink, -FLT_MAX);
#pragma unroll 8
    for (int split = 0; split < splits; split++)
        top = fmaxf(top, a.partials.lse[split * rows + row]);

    float sum = fast_exp2((sink - top) * LOG2_E), out[8] = {};
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
        const int64_t index = split * rows + row;
        const float weight = fast_exp2((a.partials.lse[index] - top) * LOG2_E);
        const float4 *part = (const float4 *)(a.partials.out + index * a.partial_dim + column);
        const float4 low = part[0], high = part[1];
        const float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        sum += weight;
#pragma unroll
        for (int i = 0; i < 8; i++) out[i] = fmaf(weight, values[i], out[i]);
    }

    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    scale_rows(out, factor, factor);
    const packet<T, 8> stored = rounded<T>(out);
    store_packet(element_at(a.out.data, T, attn_offset(&a.out, batch, query, head)), column, true,
                 stored);
    float values[8];
    unpack(values, stored);
    if (a.remainder)
        write_remainders(a.remainder + row * remainder_row_bytes(a.dim_v), a.dim_v, column, 8, out,
                         values, T);
    if (column == 0) a.lse[row] = fmaf(__log2f(sum), LN_2, top);
}

const void *const attn_combine_bf16_kernel = (const void *)attn_fwd_combine<TFAN_BF16>;
const void *const attn_combine_f16_kernel = (const void *)attn_fwd_combine<TFAN_F16>;
