/* Rounds q, k and v as attention_fp8.h says. For any GPU.
 *
 * A block of threads holds one block of rows in registers, so memory is read once and written once.
 * DIM / 8 neighbouring threads share a row, with eight elements each. */
#include "elements.cuh"
#include "gpu/ptx/memory.cuh"
#include "rounding.h"

/* The largest magnitude so far, as stored bits. */
template <tfan_dtype T> DEVICE_FN uint32_t larger_magnitude(uint32_t largest, uint32_t word) {
    if (T == TFAN_F32) return max(largest, word & 0x7FFFFFFFu);
    return max(largest, max(word & 0x7FFFu, word >> 16 & 0x7FFFu));
}

DEVICE_FN uint32_t largest_in_block(uint32_t value) {
    __shared__ uint32_t of_warps[ROUNDING_THREADS / LANES];
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2)
        value = max(value, __float_as_uint(shuffle_xor(__uint_as_float(value), mask)));
    if (threadIdx.x % LANES == 0) of_warps[threadIdx.x / LANES] = value;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < ROUNDING_THREADS / LANES; warp++) value = max(value, of_warps[warp]);
    return value;
}

template <tfan_dtype T> DEVICE_FN uint32_t rounded_word(uint32_t word, attn_fp8_scale scale) {
    if (T == TFAN_F32) return __float_as_uint(attn_fp8_rounded(__uint_as_float(word), scale));
    return pack_pair<T>(attn_fp8_rounded(low_of_pair<T>(word), scale),
                        attn_fp8_rounded(high_of_pair<T>(word), scale));
}

template <tfan_dtype T, int DIM>
static __global__ void __launch_bounds__(ROUNDING_THREADS)
    attn_round_fp8(KERNEL_ARGS(attn_rounding_args) a) {
    constexpr int ROW_THREADS = DIM / 8, PASS_ROWS = ROUNDING_THREADS / ROW_THREADS;
    constexpr int PASSES = ATTN_FP8_BLOCK_ROWS / PASS_ROWS, PACKETS = T == TFAN_F32 ? 2 : 1;
    const int block = (int)blockIdx.x, thread = (int)threadIdx.x;
    const attn_rounding_part *x =
        &a.parts[(block >= a.parts[1].first_block) + (block >= a.parts[2].first_block)];
    const int head = (block - x->first_block) % x->heads,
              tile = (block - x->first_block) / x->heads;
    const int batch = tile / x->tiles;
    const int first_row = thread / ROW_THREADS, column = thread % ROW_THREADS * 8;
    pdl_wait();
    pdl_launch_dependents();
    const attn_span rows =
        span_from_scratch_tile(&x->side, ATTN_FP8_BLOCK_ROWS, batch, tile % x->tiles);

    uint4 packets[PASSES * PACKETS] = {};
    const uint4 *from = (const uint4 *)element_at(
        x->from.data, T, attn_offset(&x->from, batch, rows.start + first_row, head) + column);
    const int64_t from_step = x->from.seq_stride / 8 * PACKETS * PASS_ROWS;
#pragma unroll
    for (int i = 0; i < PASSES * PACKETS; i++)
        if (first_row + i / PACKETS * PASS_ROWS < rows.length && column < x->dim)
            packets[i] = from[i / PACKETS * from_step + i % PACKETS];

    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < PASSES * PACKETS; i++) {
        largest = larger_magnitude<T>(larger_magnitude<T>(largest, packets[i].x), packets[i].y);
        largest = larger_magnitude<T>(larger_magnitude<T>(largest, packets[i].z), packets[i].w);
    }
    const attn_fp8_scale scale =
        attn_fp8_scale_of(__float_as_uint(widen(largest_in_block(largest), T)), T);

    uint4 *to = (uint4 *)element_at(
        x->to.data, T, attn_offset(&x->to, batch, rows.start + first_row, head) + column);
    const int64_t to_step = x->to.seq_stride / 8 * PACKETS * PASS_ROWS;
#pragma unroll
    for (int i = 0; i < PASSES * PACKETS; i++) {
        const int row = first_row + i / PACKETS * PASS_ROWS;
        uint4 packet = packets[i];
        /* Padding stays 0 beside a block of NaN. */
        if (row < rows.length)
            packet = make_uint4(rounded_word<T>(packet.x, scale), rounded_word<T>(packet.y, scale),
                                rounded_word<T>(packet.z, scale), rounded_word<T>(packet.w, scale));
        if (row < rows.room && column < x->dim) to[i / PACKETS * to_step + i % PACKETS] = packet;
    }
}

#define VARIANT(T, DIM) {T, DIM, (const void *)attn_round_fp8<T, DIM>}
#define VARIANTS(T) VARIANT(T, 64), VARIANT(T, 128), VARIANT(T, 256)

/* Only the unfused back end has fp32 on a GPU, and this pass is no part of its cost. */
const attn_rounding_variant attn_rounding_variants[] = {
    VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), VARIANT(TFAN_F32, 256), {}};
