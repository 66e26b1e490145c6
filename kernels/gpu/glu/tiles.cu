/* Gated linear units that stage their results, to quantise them. A block makes one
 * tile of y, or one in each half of dh's rows. */
#include "glu.cuh"
#include "gpu/common/fp8_tile.cuh"

enum { ROWS_IN_FLIGHT = 4, BLOCKS_AHEAD = 32, TILE_BYTES = 2 * QUANT_TILE * QUANT_TILE };

/* Asks L2 for what a backward's thread loads after `done` of its rows. The two threads that share a
 * sector take every other row. */
template <tfan_dtype T> DEVICE_FN void prefetch_pieces(const glu_job &job, corner tile, int done) {
    const int first = my_row_group<T>() * THREAD_ROWS<T> + done + my_packet<T>() % 2;
    const int last = within_tile(job.shape.rows - tile.row) - 1;
    const piece_source source =
        source_of<T, true>(job, {tile.row, 0, 0, false}, loaded_column<T>(job, tile));
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; i += 2) {
        const int down = min(first + i, last);
        UNROLL for (int side = 0; side < SIDES; side++)
            prefetch_to_l2(below<T>(source.sides[side], job.inputs[side], down));
        prefetch_to_l2(below<T>(source.dy, job.dy, down));
    }
}

/* Stages the thread's rows, with zeros outside the matrix, and gives their maxima. Needs a barrier
 * after it. */
template <tfan_dtype T, int TILES>
DEVICE_FN void compute_tiles(const glu_job &job, corner tile, uint32_t (&largest)[TILES]) {
    constexpr bool BACKWARD = TILES == SIDES;
    const int first = my_row_group<T>() * THREAD_ROWS<T>, cols = (int)job.shape.cols;
    const int own_column = (int)tile.col + my_packet<T>() * PACKET<T>;
    const int last = within_tile(job.shape.rows - tile.row) - 1;
    const int column = loaded_column<T>(job, tile);
    const piece_source source = source_of<T, BACKWARD>(job, {tile.row, 0, 0, false}, column);
    uint8_t *staged = block_shared_memory() + staged_at<T, RUN>(first, my_packet<T>());
    uint32_t stored[TILES] = {};
    NO_UNROLL for (int done = 0; done < THREAD_ROWS<T>; done += ROWS_IN_FLIGHT) {
        glu_piece<T> pieces[ROWS_IN_FLIGHT];
        UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; i++)
            pieces[i] = load_piece<T, BACKWARD>(job, source, min(first + done + i, last));
        UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; i++) {
            if (own_column < cols && first + done + i <= last) {
                evaluate_piece<T, BACKWARD>(job, &pieces[i], column);
            } else {
                pieces[i] = {};
            }
            UNROLL for (int side = 0; side < TILES; side++) {
                const x_packet<T> result = pieces[i].sides[side];
                *(x_packet<T> *)(staged + side * TILE_BYTES + (done + i) * ROW_BYTES<T>) = result;
                stored[side] = larger_stored<T>(stored[side], largest_stored(result));
            }
        }
    }
    UNROLL for (int side = 0; side < TILES; side++)
        largest[side] = widened_maximum<T>(stored[side]);
}

/* Of the first `cols` columns. */
template <tfan_dtype T>
DEVICE_FN void write_values(const glu_job &job, const uint8_t *staged, corner tile, int cols) {
    const int first = my_row_group<T>() * THREAD_ROWS<T>, column = my_packet<T>() * PACKET<T>;
    const int rows = column < cols ? within_tile(job.shape.rows - tile.row) - first : 0;
    const int64_t stride = result_cols(&job),
                  index = (tile.row + first) * stride + tile.col + column;
    staged += staged_at<T, RUN>(first, my_packet<T>());
    UNROLL for (int i = 0; i < THREAD_ROWS<T>; i++)
        store_packet(element_at(job.results[GATE], T, index + i * stride), 0, i < rows,
                     *(const x_packet<T> *)(staged + i * ROW_BYTES<T>));
}

/* In the order of glu_sums. */
template <tfan_dtype T> DEVICE_FN void sum_columns(float *sums, const uint8_t *staged, int cols) {
    NO_UNROLL for (int done = 0; done < cols; done += QUANT_THREADS / LINE_RUNS) {
        const uint32_t col = done + threadIdx.x / LINE_RUNS, run = threadIdx.x % LINE_RUNS;
        float values[RUN], halves[2] = {};
        unpack(values, read_column_run<T, RUN>(staged, col, run));
        UNROLL for (int i = 0; i < RUN; i++)
            halves[i / THREAD_ROWS<T>] += values[i];
        const float sum = lane_reduction<SUM>(halves[0] + halves[1], LINE_RUNS);
        if (run == 0 && (int)col < cols) sums[col] = sum;
    }
}

template <tfan_dtype T, int TILES>
static __global__ void __launch_bounds__(GLU_THREADS, TILES == 1 ? 4 : 3)
    glu_tiles(KERNEL_ARGS(glu_args) a) {
    const corner first = corner_of_block(a, blockIdx.x);
    pdl_wait();
    pdl_launch_dependents();
    /* Too few of a backward's blocks share an SM to hide their loads. So each asks for the first
     * loads of one that starts about 2 us later, and for its own second ones. That only slows one
     * that writes 16-bit values. */
    if (TILES == SIDES && a.quantize.producer == PRODUCER_CASTS) {
        prefetch_pieces<T>(a.job, corner_of_block(a, min(blockIdx.x + BLOCKS_AHEAD, gridDim.x - 1)),
                           0);
        prefetch_pieces<T>(a.job, first, ROWS_IN_FLIGHT);
    }
    uint32_t largest[TILES];
    compute_tiles<T>(a.job, first, largest);
    const producer_duties duties = duties_of(a.quantize);
    const int cols = within_tile(a.job.shape.cols - first.col);
    reduce_block<MAX, GLU_THREADS>(largest);
    NO_UNROLL for (int side = 0; side < TILES; side++) {
        const corner tile = {first.row, first.col + side * a.job.shape.cols};
        const uint8_t *staged = block_shared_memory() + side * TILE_BYTES;
        if (duties.writes_values) write_values<T>(a.job, staged, tile, cols);
        finish_tile<T>(a.quantize, duties, staged, tile, side ? largest[TILES - 1] : largest[0]);
        if (TILES == SIDES && a.partials)
            sum_columns<T>(partials_of(a, tile.row) + tile.col, staged, cols);
    }
}

#define BY_DTYPE(TILES)                                                                            \
    {nullptr, (const void *)glu_tiles<TFAN_BF16, TILES>, (const void *)glu_tiles<TFAN_F16, TILES>}

const void *const glu_tiles_kernels[][3] = {BY_DTYPE(1), BY_DTYPE(SIDES)};
