/* A row that a block holds in registers: moving it, normalising it and quantising it. The order of
 * every sum depends on the width alone, so a row gets the same bits on every rank. */
#pragma once

#include "exchange.cuh"
#include "gpu/common/packet.cuh"
#include "gpu/ptx/convert.cuh"
#include "gpu/ptx/math.cuh"

enum { SCALED_COLUMNS = 128 };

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

DEVICE_FN float sum_of_squares(const packet_values &values) {
    float sum = 0;
    UNROLL for (const float value : values)
        sum = fmaf(value, value, sum);
    return sum;
}

DEVICE_FN float sum_of_warp(float value) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2)
        value += shuffle_xor(value, mask);
    return value;
}

/* Calls alternate between two sets of slots, by `turn`, so one barrier each is enough. */
template <int N> DEVICE_FN void sum_over_block(float (&values)[N], uint32_t *turn) {
    static_assert(PEER_MAX_THREADS <= LANES * LANES, "a lane takes one warp's sum");
    __shared__ float slots[2][N][PEER_MAX_THREADS / LANES];
    const uint32_t lane = threadIdx.x % LANES, set = (*turn)++ % 2;
    UNROLL for (int i = 0; i < N; i++) {
        const float sum = sum_of_warp(values[i]);
        if (lane == 0) slots[set][i][threadIdx.x / LANES] = sum;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++)
        values[i] = sum_of_warp(lane < blockDim.x / LANES ? slots[set][i][lane] : 0);
}

DEVICE_FN float inverse_rms(const tfan_norm &norm, float squares) {
    return rsqrtf(fmaf(squares, fast_reciprocal((float)(int)norm.shape.cols), norm.eps));
}

/* `column` counts from the norm's first. */
DEVICE_FN void load_gain(packet_values &gain, const tfan_norm &norm, int column) {
    load_values(gain, norm.weight.data, norm.weight.dtype, column, column < (int)norm.shape.cols);
    UNROLL for (float &value : gain)
        value += norm.zero_centered ? 1.0f : -0.0f;
}

template <tfan_dtype T>
DEVICE_FN packet<T, PEER_PACKET> normalised(const packet_values &s, float rstd,
                                            const packet_values &gain) {
    packet_values y;
    UNROLL for (int i = 0; i < PEER_PACKET; i++)
        y[i] = s[i] * rstd * gain[i];
    return rounded<T>(y);
}

DEVICE_FN uint32_t encode_e4m3(tfan_format format, const float *four) {
    if (format == TFAN_E4M3) return pack_fp8x4<TFAN_E4M3>(four[0], four[1], four[2], four[3]);
    uint32_t codes = 0;
    UNROLL for (int i = 0; i < 4; i++)
        codes |= (uint32_t)fp8_encode(TFAN_E4M3_FNUZ, four[i]) << 8 * i;
    return codes;
}

/* Of the row's first `cols` columns. */
template <tfan_dtype T>
DEVICE_FN void store_quantized(const tfan_block_fp8 &to, int row, int cols, const block_row<T> &y) {
    if (!to.data) return;
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        const int column = column_of(i);
        packet_values values;
        unpack(values, y.packets[i]);
        uint32_t largest = 0;
        UNROLL for (const float value : values)
            largest = max(largest, column < cols ? magnitude_bits(value) : 0u);
        UNROLL for (int mask = 1; mask < SCALED_COLUMNS / PEER_PACKET; mask *= 2)
            largest = max(largest, f32_bits(shuffle_xor(f32_from_bits(largest), mask)));
        if (column >= cols) continue;

        const float scale = fp8_scale(to.format, f32_from_bits(largest)), reciprocal = 1 / scale;
        UNROLL for (float &value : values)
            value = quotient(value, scale, reciprocal);
        *(uint2 *)((uint8_t *)to.data + (int64_t)row * cols + column) =
            make_uint2(encode_e4m3(to.format, values), encode_e4m3(to.format, values + 4));
        if (column % SCALED_COLUMNS == 0)
            to.scales[row + column / SCALED_COLUMNS * to.scale_stride] = scale;
    }
}
