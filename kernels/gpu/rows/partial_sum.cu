/* Adds up the blocks' shares of weight and bias gradients. A block takes PARTIAL_SUM_COLUMNS
 * columns and spreads the rows over its threads. */
#include "kernels.h"
#include "packet.cuh"

static __global__ void __launch_bounds__(ROW_MAX_THREADS) sum_partials(
    KERNEL_ARGS(partial_sum_args) a) {
    __shared__ float shares[ROW_MAX_THREADS];
    const partial_sum *job = a.sums;
    int block = (int)blockIdx.x;
    for (; block >= job->blocks; job++) block -= job->blocks;
    const int thread = (int)threadIdx.x, row_step = (int)blockDim.x / PARTIAL_SUM_COLUMNS;
    const int column = block * PARTIAL_SUM_COLUMNS + thread % PARTIAL_SUM_COLUMNS;
    wait_for_earlier_kernels();
    let_later_kernels_start();

    float sum = 0;
    if (column < job->cols) {
        _Pragma("unroll 8") for (int row = thread / PARTIAL_SUM_COLUMNS; row < job->rows;
                                 row += row_step) sum +=
            job->partials[(int64_t)row * job->cols + column];
    }
    shares[thread] = sum;
    __syncthreads();
    if (thread >= PARTIAL_SUM_COLUMNS || column >= job->cols) return;
    for (int other = 1; other < row_step; other++)
        sum += shares[other * PARTIAL_SUM_COLUMNS + thread];
    store_element(job->result.data, job->result.dtype, column, sum);
}

const void *const partial_sum_kernel = (const void *)sum_partials;
