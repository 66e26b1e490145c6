/* Gated linear units whose results keep their dtype. */
#include "glu.cuh"

#include "gpu/rows/column_sum.cuh"

template <tfan_dtype T, bool BACKWARD>
DEVICE_FN void store_result(const glu_job &job, int side, int64_t row, int column,
                            x_packet<T> result) {
    if (!job.results[side]) return;
    void *start = element_at(job.results[side], T, row * result_cols(&job));
    if (BACKWARD && job.interleaved && !job.packs) {
        UNROLL for (int half = 0; half < 2; half++) {
            const packet<T, PACKET<T> / 2> part = {
                {result.words[2 * half], result.words[2 * half + 1]}};
            store_packet(start, packet_column<T, true>(job, half, column) / 2, true, part);
        }
    } else {
        store_packet(start, job.packs ? side * (int)job.shape.cols + column : column, true, result);
    }
}

/* Threads take the pieces row by row, so all are busy whatever the rows' length. */
template <tfan_dtype T, bool BACKWARD>
static __global__ void __launch_bounds__(GLU_THREADS, BACKWARD ? 5 : 6)
    glu_packets( KERNEL_ARGS(glu_args) a) {
    const glu_job &job = a.job;
    const uint64_t number = (uint64_t)blockIdx.x * GLU_THREADS + threadIdx.x;
    const int64_t row = (int64_t)__umul64hi(2 * number, a.inverse_across);
    const int column = (int)((uint32_t)number - (uint32_t)row * a.across) * PACKET<T>;
    if (row >= job.shape.rows) return;
    const piece_source source = source_of<T, BACKWARD>(job, unfold_row(&job.shape, row), column);
    wait_with_addresses(source.sides[GATE], source.sides[UP]);
    pdl_launch_dependents();
    glu_piece<T> piece = load_piece<T, BACKWARD>(job, source, 0);
    evaluate_piece<T, BACKWARD>(job, &piece, column);
    UNROLL for (int side = 0; side < (BACKWARD ? SIDES : 1); side++)
        store_result<T, BACKWARD>(job, side, row, column, piece.sides[side]);
}

/* ---- With dbias ----
 *
 * A block takes a tile in each half of dh's rows, and sums in the order of the kernel that stages
 * them: each thread its own rows, and then the threads pairwise. */

template <tfan_dtype T>
static __global__ void __launch_bounds__(GLU_THREADS, 3) glu_sums(KERNEL_ARGS(glu_args) a) {
    constexpr int N = PACKET<T>;
    __shared__ packet<TFAN_F32, N> table[ROW_GROUPS<T>][SIDES][ROW_PACKETS<T>];
    /* A load from global memory would come back only after the next row's. */
    __shared__ x_packet<T> bias[SIDES][GLU_THREADS];
    const glu_job &job = a.job;
    const corner tile = corner_of_block(a, blockIdx.x);
    const int column = loaded_column<T>(job, tile), cols = within_tile(job.shape.cols - tile.col);
    const int first = my_row_group<T>() * THREAD_ROWS<T>;
    const int end = min(first + THREAD_ROWS<T>,
                        my_packet<T>() * N < cols ? within_tile(job.shape.rows - tile.row) : 0);
    const piece_source source = source_of<T, true>(job, {tile.row, 0, 0, false}, column);
    wait_with_addresses(source.sides[GATE], source.sides[UP]);
    pdl_launch_dependents();

    float sums[SIDES][N] = {}, values[N];
    glu_piece<T> next = {};
    if (first < end) next = load_piece<T, true>(job, source, first);
    UNROLL for (int side = 0; side < SIDES; side++)
        bias[side][threadIdx.x] = load_bias<T, true>(job, side, column);
    NO_UNROLL for (int row = first; row < end; row++) {
        glu_piece<T> piece = next;
        if (row + 1 < end) next = load_piece<T, true>(job, source, row + 1);
        evaluate_with<T, true>(job, &piece, [&](int side) { return bias[side][threadIdx.x]; });
        UNROLL for (int side = 0; side < SIDES; side++) {
            store_packet(element_at(job.results[GATE], T, (tile.row + row) * result_cols(&job)),
                         packet_column<T, true>(job, side, column), true, piece.sides[side]);
            unpack(values, piece.sides[side]);
            combine<SUM>(sums[side], values);
        }
    }
    UNROLL for (int side = 0; side < SIDES; side++)
        table[my_row_group<T>()][side][my_packet<T>()] = rounded<TFAN_F32>(sums[side]);
    __syncthreads();

    const int side = (int)threadIdx.x / QUANT_TILE, col = (int)threadIdx.x % QUANT_TILE;
    float groups[ROW_GROUPS<T>];
    UNROLL for (int i = 0; i < ROW_GROUPS<T>; i++)
        groups[i] = ((const float *)table[i])[threadIdx.x];
    UNROLL for (int apart = 1; apart < ROW_GROUPS<T>; apart *= 2) {
        UNROLL for (int i = 0; i < ROW_GROUPS<T>; i += 2 * apart)
            groups[i] += groups[i + apart];
    }
    if (col < cols) partials_of(a, tile.row)[side * job.shape.cols + tile.col + col] = groups[0];
}

/* ---- Single elements ----
 *
 * A block takes COLUMN_SPAN columns of QUANT_TILE rows. A thread has every COLUMN_ROWS-th of those
 * rows, and every LANES_ACROSS-th column. */

enum { LANES_ACROSS = COLUMN_SPAN / COLUMN_PACKET };
static_assert((int)COLUMN_THREADS == GLU_THREADS && (int)QUANT_THREADS == GLU_THREADS);

/* `sums` gets the results added. */
template <bool BACKWARD>
DEVICE_FN void run_elements(const glu_job &job, int64_t row, int first,
                            float (&sums)[SIDES][COLUMN_PACKET]) {
    const tfan_dtype dtype = job.inputs[GATE].dtype;
    const row_index index = unfold_row(&job.shape, row);
    const int last = (int)job.shape.cols - 1;
    float values[COLUMN_PACKET][SIDES], dy[COLUMN_PACKET] = {};
    UNROLL for (int i = 0; i < COLUMN_PACKET; i++) {
        const int column = min(first + i * LANES_ACROSS, last);
        if (BACKWARD) dy[i] = load_element(row_start(&job.dy, index), dtype, column);
        UNROLL for (int side = 0; side < SIDES; side++) {
            values[i][side] = load_element(row_start(&job.inputs[side], index), dtype,
                                           input_column(&job, side, column));
            if (job.bias)
                values[i][side] += load_element(job.bias, dtype, packed_column(&job, side, column));
        }
    }
    UNROLL for (int i = 0; i < COLUMN_PACKET; i++) {
        const glu_results r =
            evaluate_any_form(&job.formula, values[i][GATE], values[i][UP], dy[i]);
        const int column = first + i * LANES_ACROSS;
        UNROLL for (int side = 0; side < (BACKWARD ? SIDES : 1); side++) {
            const float result = BACKWARD ? r.gradients[side] : r.y;
            sums[side][i] += result;
            if (job.results[side] && column <= last)
                store_element(element_at(job.results[side], dtype, row * result_cols(&job)), dtype,
                              result_column(&job, side, column), result);
        }
    }
}

template <bool BACKWARD>
static __global__ void __launch_bounds__(GLU_THREADS, 4) glu_elements(KERNEL_ARGS(glu_args) a) {
    const glu_job &job = a.job;
    const int64_t first_row = (int64_t)(blockIdx.x / a.across) * QUANT_TILE;
    const int first_column = (int)(blockIdx.x % a.across) * COLUMN_SPAN;
    const int rows = within_tile(job.shape.rows - first_row), thread = (int)threadIdx.x;
    pdl_wait();
    pdl_launch_dependents();
    float sums[SIDES][COLUMN_PACKET] = {};
    NO_UNROLL for (int row = first_row_of_thread(); row < rows; row += COLUMN_ROWS)
        run_elements<BACKWARD>(job, first_row + row, first_column + thread % LANES_ACROSS, sums);
    if (!BACKWARD || !a.partials) return;

    const int slot = thread % COLUMN_SPAN, side = thread / COLUMN_SPAN;
    const int column = first_column + slot / COLUMN_PACKET + slot % COLUMN_PACKET * LANES_ACROSS;
    const bool has_total = side < SIDES && column < job.shape.cols;
    store_column_sums(
        {has_total ? partials_of(a, first_row) + packed_column(&job, side, column) : NULL,
         TFAN_F32},
        sums);
}

#define BY_DTYPE(BACKWARD)                                                                         \
    {(const void *)glu_packets<TFAN_F32, BACKWARD>,                                                \
     (const void *)glu_packets<TFAN_BF16, BACKWARD>,                                               \
     (const void *)glu_packets<TFAN_F16, BACKWARD>}

const void *const glu_packets_kernels[][3] = {BY_DTYPE(false), BY_DTYPE(true)};
const void *const glu_sums_kernels[] = {nullptr, (const void *)glu_sums<TFAN_BF16>,
                                        (const void *)glu_sums<TFAN_F16>};
const void *const glu_elements_kernels[] = {(const void *)glu_elements<false>,
                                            (const void *)glu_elements<true>};
