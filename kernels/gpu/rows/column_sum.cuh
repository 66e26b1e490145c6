/* Sums down columns, in a fixed order. */
#pragma once

#include "resident.cuh"

/* ---- A persistent kernel's partial sums. `partials` is one of a row_partials. ---- */

/* Adds up the sums of the block's teams, and writes them to `row`. */
template <int ITEMS, int N>
DEVICE_FN void pool_teams(void *row, tfan_dtype dtype, const row_team *team, int cols,
                          const float (&sums)[ITEMS][N]) {
    float *table = (float *)(block_shared_memory() + TEAM_BARRIER_BYTES);
    const row_share share = share_of_vector<N>(team, cols);
    __syncthreads();
    store_share<TFAN_F32>(table + team->block_team * cols + share.column, share, sums);
    __syncthreads();
    NO_UNROLL for (int column = (int)threadIdx.x; column < cols; column += (int)blockDim.x) {
        float sum = 0;
        /* There is an even number of teams. */
        const float *pair = table + column;
        NO_UNROLL for (uint32_t left = team->block_teams; left > 0; left -= 2, pair += 2 * cols) {
            sum += pair[0] + pair[cols];
        }
        store_element(row, dtype, column, sum);
    }
}

/* Ends a resident kernel. `sums` are of the columns that the thread has in every row. */
template <int ITEMS, int N>
DEVICE_FN void store_partials(tfan_vector partials, const row_plan *plan, const row_team *team,
                              const tfan_row_shape *shape, const float (&sums)[ITEMS][N]) {
    const uint32_t cols = (uint32_t)shape->cols, number = (uint32_t)team->number;
    void *row = element_at(partials.data, partials.dtype,
                           (int64_t)((uint64_t)(plan->pools_teams ? team->group : number) * cols));
    if (plan->pools_teams) return pool_teams(row, partials.dtype, team, (int)cols, sums);
    const row_share share =
        share_of_vector<N>(team, number < (uint32_t)shape->rows ? (int)cols : 0);
    store_vector_share(vector_start({row, partials.dtype}, share), partials.dtype, share, sums);
}

/* A streaming kernel keeps its sums in memory. */
DEVICE_FN void add_to_partials(tfan_vector partials, int64_t index, float value, bool first) {
    float *sums = (float *)partials.data;
    if (sums) sums[index] = first ? value : sums[index] + value;
}

/* ---- Kernels that go down the columns ----
 *
 * A block takes COLUMN_SPAN columns, and each of its threads a packet of them in every
 * COLUMN_ROWS-th row. `block` counts from the sum's first. */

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

DEVICE_FN float rounded_to(tfan_dtype dtype, float value) {
    return dtype == TFAN_F32    ? value
           : dtype == TFAN_BF16 ? low_of_pair<TFAN_BF16>(pack_pair<TFAN_BF16>(value, 0))
                                : low_of_pair<TFAN_F16>(pack_pair<TFAN_F16>(value, 0));
}

/* Adds up the threads' `sums` for N results. The i-th COLUMN_SPAN threads write result i. To
 * accumulate, they bring its `earlier` value. */
template <int N>
DEVICE_FN void store_column_sums(tfan_vector total, const float (&sums)[N][COLUMN_PACKET],
                                 tfan_accumulation accumulation = {}, float earlier = 0) {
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
    const float sum = halves[0] + halves[1];
    store_element(total.data, total.dtype, 0,
                  accumulation.adds ? earlier + rounded_to(accumulation.rounding, sum) : sum);
}
