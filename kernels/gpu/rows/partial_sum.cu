/* Adds up the partial sums that a persistent kernel leaves. */
#include "column_sum.cuh"

enum { ROWS_IN_FLIGHT = 8 };

static __global__ void __launch_bounds__(COLUMN_THREADS, 4) sum_partials(
    KERNEL_ARGS(partial_sum_args) a) {
    int block = (int)blockIdx.x, index = 0;
    for (; block >= a.sums[index].blocks; index++) block -= a.sums[index].blocks;
    const partial_sum job = a.sums[index];
    const int column = column_of_thread(block), rows = column < job.cols ? job.rows : 0;
    const int64_t stride = partial_row_stride(job.cols), step = COLUMN_ROWS * stride;
    const float *next = job.partials + first_row_of_thread() * stride + column;
    const tfan_vector total = total_of_thread(job.result, block, job.cols);
    wait_with_addresses(next, total.data);
    pdl_launch_dependents();

    float sums[1][COLUMN_PACKET] = {};
    NO_UNROLL for (int row = first_row_of_thread(); row < rows;) {
        float values[ROWS_IN_FLIGHT][COLUMN_PACKET];
        UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; i++, row += COLUMN_ROWS, next += step)
            unpack(values[i], load_packet<TFAN_F32, COLUMN_PACKET>(next, 0, row < rows));
        UNROLL for (int i = 0; i < ROWS_IN_FLIGHT * COLUMN_PACKET; i++)
            sums[0][i % COLUMN_PACKET] += values[i / COLUMN_PACKET][i % COLUMN_PACKET];
    }
    store_column_sums(total, sums);
}

const void *const partial_sum_kernel = (const void *)sum_partials;
