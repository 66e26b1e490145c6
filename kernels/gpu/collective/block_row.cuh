/* A row that a block holds in registers: moving it and quantising it. Which thread has a column
 * depends on the width alone, so a row's sums get the same bits on every rank. */
#pragma once

#include "exchange.cuh"
#include "gpu/common/reduce.cuh"
#include "gpu/common/rmsnorm.cuh"
#include "gpu/common/store_fp8.cuh"

/* This thread's part. Columns past the row's end are zeros. */
template <tfan_dtype T> struct block_row {
    packet<T, PEER_PACKET> packets[PEER_PACKETS];
};

typedef float packet_values[PEER_PACKET];

DEVICE_FN int column_of(int packet_index) {
    return (int)(packet_index * blockDim.x + threadIdx.x) * PEER_PACKET;
}

template <tfan_dtype T> DEVICE_FN void *row_at(const void *data, int64_t row, int64_t stride) {
    return element_at(data, T, row * stride);
}

template <tfan_dtype T> DEVICE_FN block_row<T> load_row(const void *from, int cols) {
    block_row<T> row;
    UNROLL for (int i = 0; i < PEER_PACKETS; i++)
        row.packets[i] = load_packet<T, PEER_PACKET>(from, column_of(i), column_of(i) < cols);
    return row;
}

template <tfan_dtype T> DEVICE_FN void prefetch_row(const void *from, int cols) {
    UNROLL for (int i = 0; i < PEER_PACKETS; i++)
        if (column_of(i) < cols) prefetch_to_l2(element_at(from, T, column_of(i)));
}

template <tfan_dtype T> DEVICE_FN void store_row(void *to, int cols, const block_row<T> &row) {
    UNROLL for (int i = 0; i < PEER_PACKETS; i++)
        store_packet(to, column_of(i), column_of(i) < cols, row.packets[i]);
}

/* Zeros for an absent operand. */
template <tfan_dtype T> DEVICE_FN block_row<T> load_row(const tfan_rows &from, int row, int cols) {
    if (!from.data) return {};
    return load_row<T>(row_at<T>(from.data, row, from.stride[0]), cols);
}

template <tfan_dtype T>
DEVICE_FN void store_row(const tfan_rows &to, int row, int cols, const block_row<T> &values) {
    if (to.data) store_row(row_at<T>(to.data, row, to.stride[0]), cols, values);
}

/* Writes the row `offset` bytes into every other rank's inbox. */
template <tfan_dtype T>
DEVICE_FN void send_to_all(const exchange_plan &plan, uint64_t shot, int64_t offset, int cols,
                           const block_row<T> &row) {
    NO_UNROLL for (int step = 1; step < plan.ranks; step++)
        store_row(inbox_of(plan, rank_after(plan, step), shot) + offset, cols, row);
}

/* The row's first `cols` columns, as a form of E4M3 in blocks, with gemm_scales. */
template <tfan_dtype T>
DEVICE_FN void store_quantized(const tfan_quantized_tensor &to, int row, int cols,
                               const block_row<T> &y) {
    const tfan_quantized &copy = to.plain;
    if (!copy.data) return;
    const tfan_format format = to.format == TFAN_E4M3 ? TFAN_E4M3 : TFAN_E4M3_FNUZ;
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        const int column = column_of(i);
        const uint32_t largest = lane_reduction<MAX>(column < cols ? largest_in(y.packets[i]) : 0u,
                                                     FP8_BLOCK / PEER_PACKET);
        const fp8_destination place = {.data = (uint8_t *)copy.data,
                                       .index = (int64_t)row * cols + column,
                                       .wanted = column < cols,
                                       .count = PEER_PACKET,
                                       .is_aligned = true,
                                       .scales = column % FP8_BLOCK ? NULL : (float *)copy.scales,
                                       .scale_index = row + column / FP8_BLOCK * copy.rows};
        store_fp8(place, format, {.by_row = true, .largest = largest}, y.packets[i]);
    }
}
