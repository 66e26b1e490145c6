/* Where the elements of a strip are: one warp's 16 rows of a tensor-core accumulator, held as an
 * array in each lane. Register i of lane l has, with NVIDIA's mma.sync and wgmma,
 *
 *     row l / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (l % 4) + i % 2
 *
 * and with AMD's MFMA, transposed,
 *
 *     row l % 16, column 16 * (i / 4) + 4 * (l / 16) + i % 4
 *
 * Packed in pairs, the registers of 16 columns are a left operand of a following product. */
#pragma once

#include "gpu/ptx/convert.cuh"
#include "gpu/vendor.h"
#include "reduce.cuh"

enum {
    LANE_ROWS = LANES == 32 ? 2 : 1,
    LOWER_ROW = LANE_ROWS - 1,
    COLUMN_RUN = 4 / LANE_ROWS,         /* neighbouring columns in one lane */
    SQUARE_REGISTERS = 16 * 16 / LANES, /* for 16 columns of a strip */
    SQUARE_PAIRS = SQUARE_REGISTERS / 2,
};

/* Register i is row thread_row() + 8 * register_half(i), and column thread_column() +
 * register_column(i). */
DEVICE_FN int register_half(int i) { return i / 2 % LANE_ROWS; }
DEVICE_FN int register_column(int i) { return i / 4 * 4 * COLUMN_RUN + i % COLUMN_RUN; }
DEVICE_FN int thread_row(int lane = lane_index()) { return LANES == 32 ? lane / 4 : lane % 16; }
DEVICE_FN int thread_column() {
    return (LANES == 32 ? lane_index() % 4 : lane_index() / 16) * COLUMN_RUN;
}

/* The lanes that share a row, or a column: how many, and how far apart. */
enum {
    LANES_IN_ROW = 4,
    ROW_LANE_STEP = LANES == 32 ? 1 : 16,
    LANES_IN_COLUMN = LANES / LANES_IN_ROW,
    COLUMN_LANE_STEP = LANES == 32 ? 4 : 1,
};

DEVICE_FN float row_max(float value) {
    return lane_reduction<MAX, ROW_LANE_STEP>(value, LANES_IN_ROW);
}

DEVICE_FN float row_sum(float value) {
    return lane_reduction<SUM, ROW_LANE_STEP>(value, LANES_IN_ROW);
}

DEVICE_FN float column_sum(float value) {
    return lane_reduction<SUM, COLUMN_LANE_STEP>(value, LANES_IN_COLUMN);
}

template <int COUNT> DEVICE_FN void clear(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = 0;
}

template <int COUNT> DEVICE_FN void scale_rows(float (&values)[COUNT], float upper, float lower) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] *= register_half(i) ? lower : upper;
}

template <tfan_dtype T, int COUNT>
DEVICE_FN void pack(uint32_t (&pairs)[COUNT / 2], const float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}
