/* Quantises to FP8, under every recipe and in every format. A block takes one tile. */
#include "gpu/common/fp8_tile.cuh"
#include "source.cuh"

/* Delayed scaling's report of a tile's maximum. */
DEVICE_FN void report(const tfan_quantize_params &p, uint32_t largest, uint32_t seen) {
    if (reported_amax(largest) > seen) raise_amax(p.y, largest);
    if (largest >= F32_INFINITY) store_tensor_scale(&p.y, f32_from_bits(F32_NAN));
}

template <tfan_dtype T> DEVICE_FN void cast_tile(const quantize_args &a, corner tile) {
    __shared__ uint32_t row_maxima[QUANT_TILE], col_maxima[QUANT_TILE];
    const tfan_quantize_params &p = a.job.p;
    /* These loads are first used after the tile's, so that all are in flight together. */
    const float given = p.given_amax ? *p.given_amax : 0, measured = p.y.amax ? *p.y.amax : 0;
    const int thread = (int)(threadIdx.x % QUANT_THREADS);
    const bool has_row = a.job.row_maxima && thread < within_tile(p.rows - tile.row);
    const bool has_col = a.job.col_maxima && thread < within_tile(p.cols - tile.col);
    const uint32_t row_maximum = has_row ? a.job.row_maxima[tile.row + thread] : 0;
    const uint32_t col_maximum = has_col ? a.job.col_maxima[tile.col + thread] : 0;

    const bool measures = p.given_amax || p.y.scaling == TFAN_PER_TILE;
    uint32_t largest = stage_tile<T, RUN>(a, tile, measures);
    if (thread < QUANT_TILE) row_maxima[thread] = row_maximum, col_maxima[thread] = col_maximum;
    if (measures) {
        largest = block_reduction<MAX, QUANT_THREADS>(largest);
    } else {
        __syncthreads();
    }

    const bool delayed = is_usable_amax(given);
    const float amax = delayed ? given : p.y.amax ? measured : f32_from_bits(largest);
    const fp8_scaling scaling = scaling_of_tile(p.y, amax, delayed, largest);
    if (thread == 0 && delayed) report(p, largest, f32_bits(measured));
    if (thread == 0 && !delayed && p.y.amax && blockIdx.x == 0)
        store_tensor_scale(&p.y, scaling.by.scale);
    if (p.y.plain.scales) write_copy<T, false>(p, block_shared_memory(), tile, scaling, row_maxima);
    if (p.y.transposed.scales)
        write_copy<T, true>(p, block_shared_memory(), tile, scaling, col_maxima);
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_THREADS, 4) quantize_fp8(
    KERNEL_ARGS(quantize_args) a) {
    const corner tile = corner_of(a, blockIdx.x);
    pdl_wait();
    pdl_launch_dependents();
    cast_tile<T>(a, tile);
}

/* Follows a producer under delayed scaling. Persistent, so that it costs next to nothing unless the
 * given amax was of no use, and the producer has only measured. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_THREADS, 2) finish_delayed(
    KERNEL_ARGS(quantize_args) a) {
    const tfan_quantize_params &p = a.job.p;
    pdl_wait();
    pdl_launch_dependents();
    if (is_delayed(&p)) {
        if (blockIdx.x == 0 && threadIdx.x == 0) store_final_scale(&p);
        return;
    }
    for (uint32_t tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
        cast_tile<T>(a, corner_of(a, tile));
        __syncthreads();
    }
}

const void *const quantize_fp8_kernels[] = {(const void *)quantize_fp8<TFAN_F32>,
                                            (const void *)quantize_fp8<TFAN_BF16>,
                                            (const void *)quantize_fp8<TFAN_F16>};
const void *const finish_delayed_kernels[] = {nullptr, (const void *)finish_delayed<TFAN_BF16>,
                                              (const void *)finish_delayed<TFAN_F16>};
