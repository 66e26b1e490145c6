/* The pass ahead of tensorwise and rowwise scaling, which raises maxima that start at zero.
 *
 * It takes the tiles last to first. x's end is what its producer has left in the cache, and x's
 * start is what the next pass reads first. */
#include "source.cuh"

/* Persistent, so that it costs next to nothing when delayed scaling has no need of it. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_THREADS, 4) tensor_amax(
    KERNEL_ARGS(quantize_args) a) {
    const tfan_quantize_params &p = a.job.p;
    pdl_launch_dependents();
    if (is_delayed(&p)) {
        /* Here, so that any block of the next kernel can overwrite it with NaN. */
        if (blockIdx.x == 0 && threadIdx.x == 0)
            store_tensor_scale(&p.y, fp8_scale(p.y.format, *p.given_amax));
        return;
    }
    uint32_t stored = 0;
    for (uint32_t done = blockIdx.x; done < a.tiles; done += gridDim.x) {
        const corner tile = corner_of(a, a.tiles - 1 - done);
        NO_UNROLL for (int row = 0; row < THREAD_ROWS<T>; row += BATCH) {
            x_packet<T> batch[BATCH];
            load_batch<T>(batch, a, tile, my_row_group<T>() * THREAD_ROWS<T> + row);
            UNROLL for (const x_packet<T> &loaded : batch)
                stored = larger_stored<T>(stored, largest_stored(loaded));
        }
    }
    const uint32_t largest = block_reduction<MAX, QUANT_THREADS>(widened_maximum<T>(stored));
    if (threadIdx.x == 0) atomicMax((uint32_t *)p.y.amax, reported_amax(largest));
}

/* Lane i of those that share the rows sends row i's, so that one request carries the batch. */
template <tfan_dtype T>
DEVICE_FN void raise_row_maxima(const quantize_job &job, const x_packet<T> (&batch)[BATCH],
                                int64_t first_row) {
    const int lane = my_packet<T>();
    uint32_t mine = 0;
    UNROLL for (int i = 0; i < BATCH; i++) {
        const uint32_t largest = lane_reduction<MAX>(largest_in(batch[i]), ROW_PACKETS<T>);
        if (lane == i) mine = largest;
    }
    if (lane < BATCH && first_row + lane < job.p.rows)
        atomicMax(&job.row_maxima[first_row + lane], mine);
}

/* `by_column` has the maxima of the thread's own rows. */
template <tfan_dtype T>
DEVICE_FN void raise_col_maxima(const quantize_job &job, x_packet<T> by_column, int64_t first_col) {
    __shared__ x_packet<T> by_group[ROW_GROUPS<T>][ROW_PACKETS<T>];
    by_group[my_row_group<T>()][my_packet<T>()] = by_column;
    __syncthreads();
    const int col = (int)(threadIdx.x % QUANT_THREADS);
    if (col >= within_tile(job.p.cols - first_col)) return;
    uint32_t largest = 0;
    UNROLL for (const auto &group : by_group)
        largest = max(largest, magnitude_bits(load_element(group, T, col)));
    atomicMax(&job.col_maxima[first_col + col], largest);
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_THREADS, 4) line_amax(KERNEL_ARGS(quantize_args) a) {
    const corner tile = corner_of(a, a.tiles - 1 - blockIdx.x);
    pdl_launch_dependents();
    x_packet<T> by_column = {};
    NO_UNROLL for (int done = 0; done < THREAD_ROWS<T>; done += BATCH) {
        const int row = my_row_group<T>() * THREAD_ROWS<T> + done;
        x_packet<T> batch[BATCH];
        load_batch<T>(batch, a, tile, row);
        UNROLL for (int i = 0; i < BATCH * 4; i++)
            by_column.words[i % 4] =
                larger_stored<T>(by_column.words[i % 4], batch[i / 4].words[i % 4]);
        if (a.job.row_maxima) raise_row_maxima<T>(a.job, batch, tile.row + row);
    }
    if (a.job.col_maxima) raise_col_maxima<T>(a.job, by_column, tile.col);
}

const void *const tensor_amax_kernels[] = {(const void *)tensor_amax<TFAN_F32>,
                                           (const void *)tensor_amax<TFAN_BF16>,
                                           (const void *)tensor_amax<TFAN_F16>};
const void *const line_amax_kernels[] = {(const void *)line_amax<TFAN_F32>,
                                         (const void *)line_amax<TFAN_BF16>,
                                         (const void *)line_amax<TFAN_F16>};
