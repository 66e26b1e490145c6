/* Quantises groups of rows, or a stack, to FP8. A block takes one tile of a band. */
#include "gpu/common/bands.cuh"
#include "gpu/common/cores.cuh"
#include "source.cuh"

/* Thread i looks up row i. The lanes that share a packet's row then take all their rows in turn. */
template <tfan_dtype T>
DEVICE_FN void stage_band_tile(const quantize_groups_args &a, band found, int tile_col) {
    const tfan_quantize_groups_params &p = a.job.p;
    const int lane = my_packet<T>(), col = tile_col + lane * PACKET<T>, cols = (int)p.cols - col;
    const uint32_t own_row = source_row(&p, found, (int)threadIdx.x);
    const void *x = element_at(p.x, T, found.group * p.group_stride + col * p.col_stride);
    NO_UNROLL for (int done = 0; done < ROW_PACKETS<T>; done += RUN) {
        uint8_t *staged = block_shared_memory() +
                          staged_at<T, RUN>(my_row_group<T>() * ROW_PACKETS<T> + done, lane);
        const auto row_of = [&](int i) { return (int)shuffle_xor(own_row, lane ^ (done + i)); };
        if (a.in_packets) {
            chunk_in_flight chunks[RUN];
            UNROLL for (int i = 0; i < RUN; i++) {
                const int row = row_of(i);
                start_chunk(
                    &chunks[i], (uint16_t *)(staged + i * ROW_BYTES<T>),
                    (const uint16_t *)element_at(x, T, (uint32_t)max(row, 0) * p.row_stride),
                    row >= 0 && cols > 0);
            }
            UNROLL for (int i = 0; i < RUN; i++)
                land_chunk(&chunks[i], (uint16_t *)(staged + i * ROW_BYTES<T>));
        } else {
            NO_UNROLL for (int i = 0; i < RUN; i++) {
                const int row = row_of(i);
                *(x_packet<T> *)(staged + i * ROW_BYTES<T>) =
                    gather_packet<T>(element_at(x, T, max(row, 0) * p.row_stride), p.col_stride,
                                     row >= 0 ? cols : 0);
            }
        }
    }
    cp_async_wait_all();
    __syncthreads();
}

/* A pass that measures goes last to first, for the reason in amax.cu. It has no shared variables,
 * so an fp32 tile just fits on AMD's GPUs. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_TILE, T == TFAN_F32 ? 3 : 6)
    quantize_groups(KERNEL_ARGS(quantize_groups_args) a) {
    const tfan_quantize_groups_params &p = a.job.p;
    const uint32_t number = a.measures ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const int band_number = (int)(number / a.tiles_across),
              col = (int)(number % a.tiles_across) * QUANT_TILE;
    pdl_wait();
    pdl_launch_dependents();
    const band found = p.is_stack ? band_of_stack((int)p.rows, band_number)
                                  : find_band(p.groups, (int)p.rows, band_number);
    if (!found.has_work) return;
    stage_band_tile<T>(a, found, col);
    const uint8_t *staged = block_shared_memory();
    const band_tile tile = {found, col, staged,
                            p.y.scaling == TFAN_PER_TILE ? largest_in_tile<T>(staged) : 0};
    finish_band_copy<T>(a.job, tile, false, a.measures);
    finish_band_copy<T>(a.job, tile, true, a.measures);
}

const void *const quantize_groups_kernels[] = {(const void *)quantize_groups<TFAN_F32>,
                                               (const void *)quantize_groups<TFAN_BF16>,
                                               (const void *)quantize_groups<TFAN_F16>};
