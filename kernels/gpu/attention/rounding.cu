/* Rounds q, k and v as attention_fp8.h says. For any GPU.
 *
 * A block of threads holds one block of rows in registers, so memory is read once and written once.
 * DIM / 8 neighbouring threads share a row, with eight elements each. */
#include "elements.cuh"
#include "fp8_gate.cuh"
#include "gpu/common/reduce.cuh"
#include "passes.h"

template <tfan_dtype T, int DIM>
DEVICE_FN void round_block(const attn_rounding_args *a, int block) {
    constexpr int ROW_THREADS = DIM / 8, PASS_ROWS = ROUNDING_THREADS / ROW_THREADS;
    constexpr int PASSES = ATTN_FP8_BLOCK_ROWS / PASS_ROWS;
    const int thread = (int)threadIdx.x;
    const attn_rounding_part *x =
        &a->parts[(block >= a->parts[1].first_block) + (block >= a->parts[2].first_block)];
    const int head = (block - x->first_block) % x->heads,
              tile = (block - x->first_block) / x->heads;
    const int batch = tile / x->tiles;
    const int first_row = thread / ROW_THREADS, column = thread % ROW_THREADS * 8;
    const attn_span rows =
        span_from_scratch_tile(&x->side, ATTN_FP8_BLOCK_ROWS, batch, tile % x->tiles);

    packet<T, 8> packets[PASSES];
    const auto *from = (const packet<T, 8> *)element_at(
        x->from.data, T, attn_offset(&x->from, batch, rows.start + first_row, head) + column);
    const int64_t from_step = x->from.seq_stride / 8 * PASS_ROWS;
    UNROLL for (int i = 0; i < PASSES; i++)
        packets[i] = load_packet<T, 8>(from + i * from_step, 0,
                                       first_row + i * PASS_ROWS < rows.length && column < x->dim);

    const attn_fp8_scale scale =
        attn_fp8_scale_of(block_reduction<MAX, ROUNDING_THREADS>(largest_in(packets)), T);

    auto *to = (packet<T, 8> *)element_at(
        x->to.data, T, attn_offset(&x->to, batch, rows.start + first_row, head) + column);
    const int64_t to_step = x->to.seq_stride / 8 * PASS_ROWS;
    UNROLL for (int i = 0; i < PASSES; i++) {
        const int row = first_row + i * PASS_ROWS;
        /* Padding stays 0 beside a block of NaN. */
        if (row < rows.length) packets[i] = rounded_to_fp8(packets[i], scale);
        store_packet(to + i * to_step, 0, row < rows.room && column < x->dim, packets[i]);
    }
}

template <tfan_dtype T, int DIM>
static __global__ void __launch_bounds__(ROUNDING_THREADS)
    attn_round_fp8(KERNEL_ARGS(attn_rounding_args) a) {
    pdl_wait();
    pdl_launch_dependents();
    if (is_closed(&a.gate)) return;
#pragma unroll 1
    for (unsigned block = blockIdx.x;;) {
        round_block<T, DIM>(&a, (int)block);
        block += gridDim.x;
        if (block >= (unsigned)a.blocks) return;
        __syncthreads(); /* the reduction's memory is used again */
    }
}

#define VARIANT(T, DIM) {T, DIM, (const void *)attn_round_fp8<T, DIM>}
#define VARIANTS(T) VARIANT(T, 64), VARIANT(T, 128), VARIANT(T, 256), VARIANT(T, 512)

/* Only the unfused back end has fp32 on a GPU, and this pass is no part of its cost. */
const attn_rounding_variant attn_rounding_variants[] = {
    VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), VARIANT(TFAN_F32, 512), {}};
