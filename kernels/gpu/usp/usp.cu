/* Merges the blocks of a ring, and makes the tables that depend on what only the device knows. */
#include "gpu/ptx/convert.cuh"
#include "gpu/ptx/memory.cuh"
#include "gpu/vendor.h"
#include "kernels.h"

DEVICE_FN int64_t thread_number() { return (int64_t)blockIdx.x * USP_THREADS + threadIdx.x; }

/* Elements in their stored form. A run of 16 bytes or more is aligned to 16. */
template <tfan_dtype T, int COLUMNS> struct stored_run {
    enum { BYTES = COLUMNS * (T == TFAN_F32 ? 4 : 2), WORDS = (BYTES + 3) / 4 };
    alignas(BYTES < 16 ? 4 : 16) uint32_t words[WORDS];
};

/* Zeros for a part that does not cover the row. */
template <tfan_dtype T, int COLUMNS>
DEVICE_FN stored_run<T, COLUMNS> load_run(const tfan_attn_part *part, merge_row row, int column) {
    stored_run<T, COLUMNS> run = {};
    if (!part_covers(part, row)) return run;
    const void *from = element_at(part_row(part, T, row), T, column);
    if (stored_run<T, COLUMNS>::BYTES > 2) return *(const stored_run<T, COLUMNS> *)from;
    run.words[0] = *(const uint16_t *)from;
    return run;
}

template <tfan_dtype T, int COLUMNS>
DEVICE_FN void add_run(float (&sum)[COLUMNS], float weight, stored_run<T, COLUMNS> run) {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
        const uint32_t word = run.words[T == TFAN_F32 ? i : i / 2];
        const float value = T == TFAN_F32 ? __uint_as_float(word)
                            : i % 2       ? high_of_pair<T>(word)
                                          : low_of_pair<T>(word);
        sum[i] = fmaf(weight, value, sum[i]);
    }
}

template <tfan_dtype T, int COLUMNS>
DEVICE_FN void store_run(void *to, const float (&sum)[COLUMNS]) {
    stored_run<T, COLUMNS> run;
#pragma unroll
    for (int i = 0; i < stored_run<T, COLUMNS>::WORDS; i++)
        run.words[i] = T == TFAN_F32
                           ? __float_as_uint(sum[i])
                           : pack_pair<T>(sum[2 * i % COLUMNS], sum[(2 * i + 1) % COLUMNS]);
    if (stored_run<T, COLUMNS>::BYTES > 2)
        *(stored_run<T, COLUMNS> *)to = run;
    else
        *(uint16_t *)to = (uint16_t)run.words[0];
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

    stored_run<T, COLUMNS> runs[TFAN_MERGED_PARTS];
#pragma unroll
    for (int i = 0; i < TFAN_MERGED_PARTS; i++)
        runs[i] = load_run<T, COLUMNS>(&p.parts[i], row, column);
    const stored_run<TFAN_F32, COLUMNS> earlier =
        load_run<TFAN_F32, COLUMNS>(&p.earlier, row, column);
    float weights[MERGE_TERMS], sum[COLUMNS] = {};
    merge_weights(weights, &p, row, column == 0);
#pragma unroll
    for (int i = 0; i < TFAN_MERGED_PARTS; i++) add_run(sum, weights[i], runs[i]);
    add_run(sum, weights[TFAN_MERGED_PARTS], earlier);

    const int64_t offset = attn_offset(&p.out, row.batch, row.position, row.head) + column;
    if (p.out_dtype == TFAN_F32)
        store_run<TFAN_F32>(element_at(p.out.data, TFAN_F32, offset), sum);
    else
        store_run<T>(element_at(p.out.data, T, offset), sum);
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
