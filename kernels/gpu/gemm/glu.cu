/* The GLU after a grouped product whose kernel has no such epilogue. */
#include "glu.h"

#include "gpu/common/bands.cuh"
#include "gpu/common/cores.cuh"
#include "gpu/common/glu.cuh"

static __global__ void __launch_bounds__(GLU_ROW_THREADS) grouped_glu_rows(
    KERNEL_ARGS(grouped_glu) job) {
    const int64_t row = (int64_t)blockIdx.x * (GLU_ROW_THREADS / LANES) + warp_index();
    pdl_wait();
    pdl_launch_dependents();
    if (row >= rows_in_groups(&job)) return;
    const tfan_dtype dtype = job.dtype;
    const int64_t start = row * job.cols;
    const float weight = job.weights ? job.weights[row] : 1;
    float sum = 0;
    NO_UNROLL for (int col = lane_index(); col < job.cols; col += LANES) {
        const void *h = element_at(job.h, dtype, row * job.h_stride);
        const float gradient =
            job.gradient ? load_element(element_at(job.gradient, dtype, start), dtype, col) : 0;
        const glu_results r =
            evaluate_any_form(&job.formula, load_element(h, dtype, col),
                              load_element(h, dtype, job.cols + col), weight * gradient);
        sum = fmaf(gradient, r.y, sum);
        if (job.y) store_element(element_at(job.y, dtype, start), dtype, col, weight * r.y);
        UNROLL for (int side = 0; side < SIDES; side++)
            if (job.dh)
                store_element(element_at(job.dh, dtype, 2 * start), dtype, side * job.cols + col,
                              r.gradients[side]);
    }
    sum = warp_reduction<SUM>(sum);
    if (job.dweights && lane_index() == 0) job.dweights[row] = sum;
}

/* ---- A backward that quantises ----
 *
 * A block stages a tile of the gate, of up and of the gradient, with all its loads in flight at
 * once. Each thread turns the packets that it loaded into dh's two and y's, in place. The SM's
 * other block computes while this one waits. Scales by tensor or row take two passes, which read
 * less than it would take to store the results in between. */

enum {
    WEIGHTED = SIDES,
    BAND_THREAD_ROWS = QUANT_TILE * ROW_PACKETS<TFAN_BF16> / GLU_BAND_THREADS
};

/* Returns the packet's part of dweights. */
template <tfan_dtype T, glu_form FORM>
DEVICE_FN float differentiate(const glu_formula *formula, x_packet<T> (&packets)[GLU_BAND_TILES],
                              float weight) {
    float values[GLU_BAND_TILES][PACKET<T>], sum = 0;
    UNROLL for (int tile = 0; tile < GLU_BAND_TILES; tile++)
        unpack(values[tile], packets[tile]);
    UNROLL for (int i = 0; i < PACKET<T>; i++) {
        const float gradient = values[WEIGHTED][i];
        const glu_results r =
            evaluate<FORM>(formula, values[GATE][i], values[UP][i], weight * gradient);
        sum = fmaf(gradient, r.y, sum);
        values[GATE][i] = r.gradients[GATE], values[UP][i] = r.gradients[UP];
        values[WEIGHTED][i] = weight * r.y;
    }
    UNROLL for (int tile = 0; tile < GLU_BAND_TILES; tile++)
        packets[tile] = rounded<T>(values[tile]);
    return sum;
}

/* The thread's packet in each tile, in `count` of its rows. */
struct thread_packets {
    int row, col, count;
    uint8_t *staged;
};

DEVICE_FN uint16_t *staged_packet(thread_packets own, int tile, int i) {
    return (uint16_t *)(own.staged + tile * GLU_TILE_BYTES + i * ROW_BYTES<TFAN_BF16>);
}

/* In h or dh, which are `packed`, or in the gradient or y. */
DEVICE_FN uint16_t *stored_packet(const void *packed, const void *single, int cols,
                                  thread_packets own, int tile, int i) {
    const uint32_t row = tile == WEIGHTED ? own.row + i : 2 * (uint32_t)(own.row + i) + tile;
    return (uint16_t *)(tile == WEIGHTED ? single : packed) + own.col +
           (uint64_t)row * (uint32_t)cols;
}

DEVICE_FN void stage_inputs(const grouped_glu &job, thread_packets own) {
    chunk_in_flight chunks[BAND_THREAD_ROWS][GLU_BAND_TILES];
    UNROLL for (int i = 0; i < BAND_THREAD_ROWS; i++) {
        UNROLL for (int tile = 0; tile < GLU_BAND_TILES; tile++)
            start_chunk(&chunks[i][tile], staged_packet(own, tile, i),
                        stored_packet(job.h, job.gradient, job.cols, own, tile, i), i < own.count);
    }
    UNROLL for (int i = 0; i < BAND_THREAD_ROWS; i++) {
        UNROLL for (int tile = 0; tile < GLU_BAND_TILES; tile++)
            land_chunk(&chunks[i][tile], staged_packet(own, tile, i));
    }
    cp_async_wait_all();
}

/* Returns the packet's part of dweights. */
template <tfan_dtype T>
DEVICE_FN float compute_row(const grouped_glu &job, thread_packets own, int i, float weight) {
    x_packet<T> packets[GLU_BAND_TILES];
    UNROLL for (int tile = 0; tile < GLU_BAND_TILES; tile++)
        packets[tile] = *(const x_packet<T> *)staged_packet(own, tile, i);
    const glu_formula *f = &job.formula;
    const float sum = f->form == GLU_PLAIN     ? differentiate<T, GLU_PLAIN>(f, packets, weight)
                      : f->form == GLU_SIGMOID ? differentiate<T, GLU_SIGMOID>(f, packets, weight)
                                               : differentiate<T, GLU_NORMAL>(f, packets, weight);
    UNROLL for (int tile = 0; tile < GLU_BAND_TILES; tile++)
        *(x_packet<T> *)staged_packet(own, tile, i) = packets[tile];
    return sum;
}

template <tfan_dtype T> DEVICE_FN void write_values(const grouped_glu &job, thread_packets own) {
    NO_UNROLL for (int i = 0; i < own.count; i++) {
        UNROLL for (int tile = 0; tile < GLU_BAND_TILES; tile++) {
            if (tile == WEIGHTED ? job.y : job.dh)
                *(x_packet<T> *)stored_packet(job.dh, job.y, job.cols, own, tile, i) =
                    *(const x_packet<T> *)staged_packet(own, tile, i);
        }
    }
}

/* Leaves the results staged, with zeros outside the band. The row's i-th lane keeps the weight and
 * the sum of its i-th row. */
template <tfan_dtype T>
DEVICE_FN void compute_tiles(const glu_band_args &a, row_span rows, int tile_col) {
    const grouped_glu &job = a.job;
    const int above = my_row_group<T>() * BAND_THREAD_ROWS, lane = my_packet<T>();
    const int count = min(rows.count - above, (int)BAND_THREAD_ROWS),
              col = tile_col + lane * PACKET<T>;
    const thread_packets own = {rows.first + above, col, col < job.cols ? count : 0,
                                block_shared_memory() + staged_at<T, RUN>(above, lane)};
    const float weights = lane < count ? job.weights[own.row + lane] : 0;
    stage_inputs(job, own);
    float sums = 0;
    NO_UNROLL for (int i = 0; i < BAND_THREAD_ROWS; i++) {
        const float weight = shuffle_xor(weights, lane ^ i);
        const float sum = lane_reduction<SUM>(
            i < own.count ? compute_row<T>(job, own, i, weight) : 0, ROW_PACKETS<T>);
        if (lane == i) sums = sum;
    }
    if (a.partials && lane < count)
        a.partials[tile_col / QUANT_TILE * partial_row_stride(job.rows) + own.row + lane] = sums;
    if (job.y || job.dh) write_values<T>(job, own);
}

/* Tiles go last to first, since the product has left the gradient's end in the cache. */
template <tfan_dtype T>
static __global__ void __launch_bounds__(GLU_BAND_THREADS, 2)
    grouped_glu_bands(KERNEL_ARGS(glu_band_args) a) {
    const uint32_t number = gridDim.x - 1 - blockIdx.x;
    const int band_number = (int)(number / a.tiles_across),
              col = (int)(number % a.tiles_across) * QUANT_TILE;
    pdl_wait();
    pdl_launch_dependents();
    const band found = find_band(a.job.groups, a.job.rows, band_number);
    if (!found.has_work) return;
    compute_tiles<T>(a, found.rows, col);
    __syncthreads();
    NO_UNROLL for (int copy = uniform((int)threadIdx.x / QUANT_TILE); copy < 2 * GLU_BAND_TILES;
                    copy += GLU_BAND_THREADS / QUANT_TILE) {
        const int which = copy / 2;
        const band_tile tile = {found, which == UP ? col + a.job.cols : col,
                                block_shared_memory() + which * GLU_TILE_BYTES, 0};
        finish_band_copy<T>(a.copies[which == WEIGHTED ? RESULT_Y : RESULT_DH], tile, copy % 2,
                            a.measures);
    }
}

const void *const grouped_glu_rows_kernel = (const void *)grouped_glu_rows;
const void *const grouped_glu_bands_kernels[] = {
    nullptr, (const void *)grouped_glu_bands<TFAN_BF16>, (const void *)grouped_glu_bands<TFAN_F16>};
