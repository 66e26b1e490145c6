/* Adds up the partial sums that a persistent kernel leaves. */
#include "column_sum.cuh"

static __global__ void __launch_bounds__(COLUMN_THREADS, 4) sum_partials(
    KERNEL_ARGS(partial_sum_args) a) {
    int block = (int)blockIdx.x, index = 0;
    for (; block >= a.sums[index].blocks; index++) block -= a.sums[index].blocks;
    const partial_sum job = a.sums[index];
    const int thread = (int)threadIdx.x, across = job.span / COLUMN_PACKET,
              down = COLUMN_THREADS / across;
    const int first = block * job.span, column = first + thread % across * COLUMN_PACKET;
    const int rows = column < job.cols ? job.rows : 0;
    const int64_t stride = partial_row_stride(job.cols), step = down * stride;
    const float *next = job.partials + thread / across * stride + column;
    const tfan_vector total =
        total_of_thread({element_at(job.result.data, job.result.dtype, first), job.result.dtype}, 0,
                        min(job.span, job.cols - first));
    wait_with_addresses(next, total.data);
    pdl_launch_dependents();

    const bool reads_total = job.accumulation.adds && thread < COLUMN_SPAN && total.data;
    const float earlier = reads_total ? load_element(total.data, total.dtype, 0) : 0;
    float sums[1][COLUMN_PACKET] = {};
    NO_UNROLL for (int row = thread / across; row < rows;) {
        float values[COLUMN_LOADS][COLUMN_PACKET];
        UNROLL for (int i = 0; i < COLUMN_LOADS; i++, row += down, next += step)
            unpack(values[i], load_packet<TFAN_F32, COLUMN_PACKET>(next, 0, row < rows));
        UNROLL for (int i = 0; i < COLUMN_LOADS * COLUMN_PACKET; i++)
            sums[0][i % COLUMN_PACKET] += values[i / COLUMN_PACKET][i % COLUMN_PACKET];
    }
    /* Leaves as many rows of threads as the widest span has. */
    for (int mask = across; mask < COLUMN_SPAN / COLUMN_PACKET; mask *= 2)
        butterfly_step<SUM>(sums[0], mask);
    store_column_sums(total, sums, job.accumulation, earlier);
}

const void *const partial_sum_kernel = (const void *)sum_partials;
