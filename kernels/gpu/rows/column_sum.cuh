/* Sums down columns, in a fixed order. A block takes COLUMN_SPAN columns, and each of its threads a
 * packet of them in every COLUMN_ROWS-th row. `block` counts from the sum's first. */
#pragma once

#include "gpu/common/packet.cuh"
#include "kernels.h"

DEVICE_FN int column_of_thread(int block) {
    return block * COLUMN_SPAN + (int)(threadIdx.x * COLUMN_PACKET % COLUMN_SPAN);
}

DEVICE_FN int first_row_of_thread() { return (int)(threadIdx.x * COLUMN_PACKET / COLUMN_SPAN); }

/* Where a thread writes its column's total, if it has one. */
DEVICE_FN tfan_vector total_of_thread(tfan_vector result, int block, int cols) {
    const int column = block * COLUMN_SPAN + (int)(threadIdx.x % COLUMN_SPAN);
    return {result.data && column < cols ? element_at(result.data, result.dtype, column) : NULL,
            result.dtype};
}

/* Adds up the threads' `sums` for N results. The i-th COLUMN_SPAN threads write result i. */
template <int N>
DEVICE_FN void store_column_sums(tfan_vector total, const float (&sums)[N][COLUMN_PACKET]) {
    __shared__ packet<TFAN_F32, COLUMN_PACKET> table[N][COLUMN_THREADS];
    UNROLL for (int i = 0; i < N; i++)
        table[i][threadIdx.x] = rounded<TFAN_F32>(sums[i]);
    __syncthreads();
    if (threadIdx.x >= N * COLUMN_SPAN || !total.data) return;
    const float *column =
        (const float *)table[threadIdx.x / COLUMN_SPAN] + threadIdx.x % COLUMN_SPAN;
    float halves[2] = {};
    UNROLL for (int row = 0; row < COLUMN_ROWS; row++)
        halves[row % 2] += column[row * COLUMN_SPAN];
    store_element(total.data, total.dtype, 0, halves[0] + halves[1]);
}
