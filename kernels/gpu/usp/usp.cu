/* Merges the blocks of a ring, and makes the tables that depend on what only the device knows. */
#include "gpu/common/packet.cuh"
#include "kernels.h"

DEVICE_FN int64_t thread_number() { return (int64_t)blockIdx.x * USP_THREADS + threadIdx.x; }

/* Zeros for a part that does not cover the row. */
template <tfan_dtype T, int COLUMNS>
DEVICE_FN packet<T, COLUMNS> load_part(const tfan_attn_part *part, merge_row row, int column) {
    if (!part_covers(part, row)) return {};
    return load_packet<T, COLUMNS>(part_row(part, T, row), column, true);
}

template <int COLUMNS>
DEVICE_FN void add_part(float (&sum)[COLUMNS], float weight, const float (&values)[COLUMNS]) {
    UNROLL for (int i = 0; i < COLUMNS; i++)
        sum[i] = fmaf(weight, values[i], sum[i]);
}

/* All of a thread's values are on their way before it waits for any lse. */
template <tfan_dtype T, int COLUMNS>
static __global__ void __launch_bounds__(USP_THREADS) attn_merge(
    KERNEL_ARGS(tfan_attn_merge_params) p) {
    const int64_t row_threads = p.dim / COLUMNS;
    const merge_row row = merge_row_at(&p, thread_number() / row_threads);
    const int column = (int)(thread_number() % row_threads) * COLUMNS;
    pdl_wait();
    if (row.batch >= p.batch) return;

    packet<T, COLUMNS> parts[TFAN_MERGED_PARTS];
    UNROLL for (int i = 0; i < TFAN_MERGED_PARTS; i++)
        parts[i] = load_part<T, COLUMNS>(&p.parts[i], row, column);
    const packet<TFAN_F32, COLUMNS> earlier = load_part<TFAN_F32, COLUMNS>(&p.earlier, row, column);
    float weights[MERGE_TERMS], values[COLUMNS], sum[COLUMNS] = {}, exact[COLUMNS] = {};
    merge_weights(weights, &p, row, column == 0);
    UNROLL for (int i = 0; i < MERGE_TERMS; i++) {
        if (i < TFAN_MERGED_PARTS)
            unpack(values, parts[i % TFAN_MERGED_PARTS]);
        else
            unpack(values, earlier);
        add_part(sum, weights[i], values);
        add_part_remainders(values, &p, merge_term(&p, i), row, column, COLUMNS);
        add_part(exact, weights[i], values);
    }
    UNROLL for (int i = 0; i < COLUMNS; i++)
        sum[i] = p.remainder ? sum[i] : exact[i];

    const int64_t offset = attn_offset(&p.out, row.batch, row.position, row.head) + column;
    if (p.out_dtype == TFAN_F32)
        store_packet(element_at(p.out.data, TFAN_F32, offset), 0, true, rounded<TFAN_F32>(sum));
    else
        store_packet(element_at(p.out.data, T, offset), 0, true, rounded<T>(sum));
    if (!p.remainder) return;
    if (p.out_dtype != TFAN_F32) unpack(sum, rounded<T>(sum));
    write_merged_remainders(&p, row, column, COLUMNS, exact, sum);
}

static __global__ void __launch_bounds__(USP_THREADS) usp_describe(
    KERNEL_ARGS(usp_describe_args) a) {
    pdl_wait();
    usp_describe_entry(&a, thread_number());
}

static __global__ void __launch_bounds__(USP_THREADS) usp_order(KERNEL_ARGS(usp_order_args) a) {
    pdl_wait();
    if (thread_number() < a.held_rows) usp_order_row(&a, (int)thread_number());
}

#define VARIANT(T, COLUMNS) {T, COLUMNS, (const void *)attn_merge<T, COLUMNS>}
#define VARIANTS(T) VARIANT(T, 8), VARIANT(T, 1)

const attn_merge_variant attn_merge_variants[] = {
    VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), VARIANTS(TFAN_F32), {}};
const void *const usp_describe_kernel = (const void *)usp_describe;
const void *const usp_order_kernel = (const void *)usp_order;
