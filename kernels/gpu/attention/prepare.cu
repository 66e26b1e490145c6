/* The statistics that a main backward kernel reads, and the sink's gradient; see passes.h. */
#include "elements.cuh"
#include "gpu/common/reduce.cuh"
#include "gpu/ptx/math.cuh"
#include "passes.h"
#include "remainder.cuh"

/* lse in base 2, for P = 2^(score - lse). Rows without keys get +inf, so that P is 0. From 2^22 on,
 * an lse's rounding error could leave it well below its largest score and make P overflow, so it
 * is moved up by a few units in the last place. */
DEVICE_FN float lse_for_backward(float lse) {
    const float base_2 = lse * LOG2_E;
    if (lse == -INFINITY) return INFINITY;
    return fabsf(base_2) < 0x1p22f ? base_2 : fmaf(fabsf(base_2), 0x1p-22f, base_2);
}

template <int DIM> DEVICE_FN void clear_dq(const attn_bwd_prepare_args *a, int tile) {
    constexpr int FLOATS = BWD_QUERY_TILE(DIM) * DIM;
    const int thread = (int)threadIdx.x;
    float4 *zeros = (float4 *)(a->dq_fragments + (int64_t)tile * FLOATS);
#pragma unroll
    for (int i = 0; i < FLOATS / 4; i += PASS_THREADS) zeros[i + thread] = make_float4(0, 0, 0, 0);
    if (a->dq_semaphores && thread < SEMAPHORES_PER_TILE)
        a->dq_semaphores[tile * SEMAPHORES_PER_TILE + thread] = 0;
}

/* A block takes one scratch tile of queries. Neighbouring lanes share a row, up to 256 columns at a
 * time. */
template <tfan_dtype T, int DIM>
static __global__ void __launch_bounds__(PASS_THREADS, DIM >= 256 ? 2 : 4)
    attn_bwd_prepare(KERNEL_ARGS(attn_bwd_prepare_args) a) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM), WIDTH = DIM > 256 ? 256 : VALUE_DIM(DIM),
                  ROW_LANES = WIDTH / 8;
    constexpr int PASS_ROWS = PASS_THREADS / ROW_LANES, PASSES = QUERY_TILE / PASS_ROWS;
    const int tile = (int)blockIdx.x, thread = (int)threadIdx.x, flat_head = tile / a.query_tiles;
    const int batch = flat_head / a.heads, head = flat_head % a.heads;
    const int column = thread % ROW_LANES * 8;
    pdl_wait();
    pdl_launch_dependents();
    const attn_span rows =
        span_from_scratch_tile(&a.queries, QUERY_TILE, batch, tile % a.query_tiles);

    const int64_t first_stat = (int64_t)flat_head * a.queries.rows + rows.start;
    packet<T, 8> out[PASSES], dout[PASSES];
    eight_remainders remainders[PASSES];
    const auto load_columns = [&](int first) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const int row = pass * PASS_ROWS + thread / ROW_LANES;
            const auto row_of = [&](const tfan_attn_tensor *t) {
                return element_at(t->data, T,
                                  attn_offset(t, batch, rows.start + row, head) + first);
            };
            out[pass] = dout[pass] = {}, remainders[pass] = {};
            if (row >= rows.length || first >= a.dim_v) continue;
            out[pass] = load_packet_once<T>(row_of(&a.out), true);
            dout[pass] = load_packet<T, 8>(row_of(&a.dout), 0, true);
            if (a.remainder)
                remainders[pass] = load_remainders(
                    a.remainder + (first_stat + row) * remainder_row_bytes(a.dim_v), first);
        }
    };
    load_columns(column);

    float *stats = a.stats + (int64_t)tile * 2 * QUERY_TILE;
    if (thread < QUERY_TILE)
        stats[stat_place(thread)] = thread < rows.length
                                        ? lse_for_backward(a.lse[first_stat + thread]) - a.log2_gain
                                        : INFINITY;
    if (a.dq_fragments && tile < a.zeroed_tiles) {
        clear_dq<DIM>(&a, tile);
        if (a.second_set && tile % a.query_tiles >= a.first_twice_summed)
            clear_dq<DIM>(&a, a.second_set + tile);
    }
    if (tile == 0)
        for (int i = thread; i < a.counter_count; i += PASS_THREADS) a.counters[i] = 0;

    float sums[PASSES] = {};
#pragma unroll
    for (int first = 0; first < VALUE_DIM(DIM); first += WIDTH) {
        if (first > 0) load_columns(first + column);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            float values[8], gradients[8];
            unpack(values, out[pass], remainders[pass]);
            unpack(gradients, dout[pass]);
#pragma unroll
            for (int i = 0; i < 8; i++) sums[pass] = fmaf(values[i], gradients[i], sums[pass]);
        }
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int row = pass * PASS_ROWS + thread / ROW_LANES;
        float sum = lane_reduction<SUM>(sums[pass], ROW_LANES);
        /* A row without keys ignores its dlse, which a loss on an lse of -inf can make NaN. */
        const bool has_dlse = a.dlse && row < rows.length && a.lse[first_stat + row] != -INFINITY;
        if (has_dlse) sum -= a.dlse[first_stat + row];
        if (column == 0) stats[QUERY_TILE + stat_place(row)] = sum * a.inverse_gain;
    }
}

DEVICE_FN bool is_real_in_pack(const batch_side *side, int row) {
    const attn_span span =
        side_span(side, attn_sequence_at(side->sequences.offsets, side->count, row));
    return row < span.start + span.length;
}

/* dsink = -sum over a head's rows of exp(sink - lse) * row sum. A block takes one head. Statistics
 * that go BY_ROWS of a pack include its padding. */
template <bool BY_ROWS>
static __global__ void __launch_bounds__(PASS_THREADS) attn_dsink(KERNEL_ARGS(attn_dsink_args) a) {
    const int head = (int)blockIdx.x, thread = (int)threadIdx.x;
    const int tiles = a.batch * a.query_tiles, tiles_at_once = PASS_THREADS / a.query_tile;
    const int row = thread % a.query_tile;
    pdl_wait();
    pdl_launch_dependents();

    const float sink = __fmul_rn(a.sink[head], LOG2_E);
    float sum = 0;
#pragma unroll 8
    for (int i = thread / a.query_tile; i < tiles; i += tiles_at_once) {
        if (BY_ROWS && !is_real_in_pack(&a.queries, i * a.query_tile + row)) continue;
        const int64_t tile =
            ((int64_t)(i / a.query_tiles) * a.heads + head) * a.query_tiles + i % a.query_tiles;
        const float *lse = a.stats + tile * 2 * a.query_tile + (BY_ROWS ? stat_place(row) : row);
        sum = fmaf(fast_exp2(sink - *lse), -lse[a.query_tile], sum);
    }
    sum = block_reduction<SUM, PASS_THREADS>(sum);
    if (thread == 0) a.dsink[head] = sum;
}

const void *const attn_dsink_kernel = (const void *)attn_dsink<false>;
const void *const attn_dsink_by_rows_kernel = (const void *)attn_dsink<true>;

#define VARIANT(T, DIM) {T, DIM, (const void *)attn_bwd_prepare<T, DIM>}
#define VARIANTS(T)                                                                                \
    VARIANT(T, 64), VARIANT(T, 128), VARIANT(T, 192), VARIANT(T, 256), VARIANT(T, 512)

const attn_prepare_variant attn_prepare_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
