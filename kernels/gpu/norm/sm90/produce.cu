/* The norms that quantise y or dx, in either direction; produce.h has the design.
 *
 * A thread stages its own packets of each operand, and replaces those of the first by the result.
 */
#include "gpu/common/fp8_tile.cuh"
#include "terms.cuh"

enum { NO_ROW = UINT32_MAX };

/* Bands go from last to first. The operands' end is what their producer has left in L2, and the
 * result's start is what a cast reads first. */
DEVICE_FN uint32_t first_row_of_band(const norm_produce_args &a, uint32_t number) {
    return number / a.across < a.bands ? (a.bands - 1 - number / a.across) * QUANT_TILE : NO_ROW;
}

DEVICE_FN uint32_t rows_of_part(const norm_produce_args &a) { return QUANT_THREADS >> a.team_log2; }

DEVICE_FN uint32_t first_measured_row(const norm_produce_args &a, uint32_t number) {
    const uint32_t band = first_row_of_band(a, number), part = number % a.across;
    return band == NO_ROW || part >= a.parts ? NO_ROW : band + part * rows_of_part(a);
}

/* A block's number is seldom far from its index. So memory can be at work while it learns that
 * number, and on all of its rows at once. */
template <tfan_dtype T> DEVICE_FN void prefetch_rows(const norm_produce_args &a) {
    if (threadIdx.x >= rows_of_part(a)) return;
    const int64_t row = (int64_t)first_measured_row(a, blockIdx.x) + threadIdx.x;
    UNROLL for (int i = 0; i < 2; i++) {
        const tfan_rows &rows = a.operands[i];
        if (rows.data && row < a.norm.shape.rows)
            prefetch_bulk_to_l2(element_at(rows.data, T, row * rows.stride[0]),
                                (uint32_t)a.norm.shape.cols * dtype_bytes(T));
    }
}

struct block_duties {
    uint32_t first_measured, tile_row, tile_col; /* a row of NO_ROW for no such duty */
};

template <tfan_dtype T> DEVICE_FN block_duties take_duties(const norm_produce_args &a) {
    __shared__ block_duties duties;
    if (threadIdx.x == QUANT_THREADS - 1) {
        const uint32_t number = atomicAdd(a.started, 1u), tile = number - a.lag;
        duties = {first_measured_row(a, number),
                  number < a.lag ? (uint32_t)NO_ROW : first_row_of_band(a, tile),
                  tile % a.across * QUANT_TILE};
    }
    prefetch_rows<T>(a);
    __syncthreads();
    return duties;
}

/* ---- A thread's part of the tile: a packet of each of THREAD_ROWS rows ---- */

struct tile_share {
    uint32_t row, col; /* of its first element in the matrix */
    int rows;          /* that lie within the matrix; may be beyond 0 to THREAD_ROWS */
};

template <tfan_dtype T>
DEVICE_FN tile_share share_of_tile(const tfan_row_shape &shape, corner tile) {
    const uint32_t row = (uint32_t)tile.row + my_row_group<T>() * THREAD_ROWS<T>;
    const uint32_t col = (uint32_t)tile.col + my_packet<T>() * PACKET<T>;
    return {row, col, col < (uint32_t)shape.cols ? (int)shape.rows - (int)row : 0};
}

DEVICE_FN uint8_t *tile_of(int operand) {
    return block_shared_memory() + SLOT_BYTES + operand * TILE_BYTES;
}

/* A thread's rows lie within one run, so their packets are permuted alike. */
template <tfan_dtype T>
DEVICE_FN x_packet<T> *staged_packet(int operand, int i, int group = my_row_group<T>(),
                                     int number = my_packet<T>()) {
    return (x_packet<T> *)(tile_of(operand) + staged_at<T, RUN>(group * THREAD_ROWS<T>, number) +
                           i * ROW_BYTES<T>);
}

/* The thread's packets in a matrix, each of which then costs one instruction to find. */
struct packets_down {
    char *first;
    uint32_t stride;
};

template <tfan_dtype T>
DEVICE_FN packets_down packets_in(const void *matrix, int64_t row_stride, tile_share share) {
    const uint32_t stride = (uint32_t)row_stride;
    const uint64_t index = (uint64_t)share.row * stride + share.col;
    return {(char *)opaque_address(element_at(matrix, T, (int64_t)index)), stride};
}

template <tfan_dtype T> DEVICE_FN void *packet_of_row(packets_down packets, int i) {
    return packets.first + (uint64_t)packets.stride * (uint32_t)(i * dtype_bytes(T));
}

/* With zeros outside the matrix. */
template <tfan_dtype T>
DEVICE_FN void start_staging(const norm_produce_args &a, int operand, tile_share share) {
    const tfan_rows &rows = a.operands[operand];
    if (!rows.data) return;
    const packets_down from = packets_in<T>(rows.data, rows.stride[0], share);
    UNROLL for (int i = 0; i < THREAD_ROWS<T>; i++) {
        if (i < share.rows) {
            cp_async_16(shared_address(staged_packet<T>(operand, i)), packet_of_row<T>(from, i),
                        PACKET_BYTES);
        } else {
            *staged_packet<T>(operand, i) = {};
        }
    }
}

/* What goes with the tile's rows and columns. */
struct tile_lines {
    received_terms terms[QUANT_TILE];
    alignas(16) float gain[QUANT_TILE], bias[QUANT_TILE];
};

/* Half of the block takes a row each, and the other half a column. */
template <bool CENTRE, bool BACKWARD>
DEVICE_FN void load_lines(tile_lines *lines, const norm_produce_args &a, corner tile) {
    static_assert(QUANT_THREADS == 2 * QUANT_TILE, "a thread for each line");
    const int line = (int)(threadIdx.x % QUANT_TILE), col = (int)tile.col + line;
    if (threadIdx.x < QUANT_TILE) {
        if (tile.row + line < a.norm.shape.rows)
            lines->terms[line] = receive_terms<CENTRE, BACKWARD>(a, tile.row + line);
    } else if (col < a.norm.shape.cols) {
        lines->gain[line] = gain_at(&a.norm, col);
        if (CENTRE && !BACKWARD)
            lines->bias[line] = a.bias.data ? load_element(a.bias.data, a.bias.dtype, col) : 0;
    }
}

/* ---- The values. Each of these takes the thread's i-th row. ---- */

template <int N> struct tile_columns {
    float gain[N], bias[N], sums[COLUMN_SUMS][N];
};

template <tfan_dtype T, bool CENTRE, int N>
DEVICE_FN x_packet<T> forward_packet(const norm_produce_args &a, packets_down sum, int i,
                                     row_terms terms, const tile_columns<N> &columns) {
    x_packet<T> s = *staged_packet<T>(0, i);
    if (a.sum.data) {
        s = with_residual(s, *staged_packet<T>(1, i));
        store_packet(packet_of_row<T>(sum, i), 0, true, s);
    }
    float y[N];
    unpack(y, s);
    UNROLL for (int j = 0; j < N; j++)
        y[j] =
            norm_result<CENTRE>(y[j] - terms.shift, terms.stats, columns.gain[j], columns.bias[j]);
    return rounded<T>(y);
}

template <tfan_dtype T, bool CENTRE, int N>
DEVICE_FN x_packet<T> backward_packet(const norm_produce_args &a, int i, row_terms terms,
                                      tile_columns<N> *columns) {
    float s[N], dy[N], ds[N];
    unpack(s, *staged_packet<T>(0, i));
    unpack(dy, *staged_packet<T>(1, i));
    UNROLL for (int j = 0; j < N; j++) {
        const float h = normalised<CENTRE>(s[j] - terms.shift, terms.stats);
        ds[j] = input_gradient<CENTRE>(dy[j] * columns->gain[j], h, terms);
        columns->sums[DWEIGHT][j] += dy[j] * h;
        columns->sums[DBIAS][j] += dy[j];
    }
    if (a.operands[2].data) add_packet(ds, *staged_packet<T>(2, i));
    return rounded<T>(ds);
}

/* ---- Column sums, which pass through the packets of dy that a thread has done with ---- */

template <tfan_dtype T> DEVICE_FN float *staged_sum(int sum, int group, int col) {
    constexpr int N = PACKET<T>, FLOATS = PACKET<TFAN_F32>;
    return (float *)staged_packet<T>(1, (sum * N + col % N) / FLOATS, group, col / N) +
           col % FLOATS;
}

template <tfan_dtype T, int N> DEVICE_FN void stage_sums(int sum, const float (&sums)[N]) {
    UNROLL for (int j = 0; j < N; j += PACKET<TFAN_F32>)
        *(float4 *)staged_sum<T>(sum, my_row_group<T>(), my_packet<T>() * N + j) =
            make_float4(sums[j], sums[j + 1], sums[j + 2], sums[j + 3]);
}

template <tfan_dtype T> DEVICE_FN void store_band_sums(const norm_produce_args &a, corner tile) {
    const int sum = (int)(threadIdx.x / QUANT_TILE), col = (int)(threadIdx.x % QUANT_TILE);
    float *partials = (float *)a.column_sums[sum].data;
    if (!partials || tile.col + col >= a.norm.shape.cols) return;
    float total = 0;
    UNROLL for (int group = 0; group < ROW_GROUPS<T>; group++)
        total += *staged_sum<T>(sum, group, col);
    partials[tile.row / QUANT_TILE * partial_row_stride(a.norm.shape.cols) + tile.col + col] =
        total;
}

/* Returns the thread's largest magnitude. */
template <tfan_dtype T, bool CENTRE, bool BACKWARD>
DEVICE_FN uint32_t compute_share(const norm_produce_args &a, const tile_lines &lines,
                                 tile_share share, bool writes_values) {
    constexpr int N = PACKET<T>;
    tile_columns<N> columns = {};
    unpack(columns.gain, load_packet<TFAN_F32, N>(lines.gain, my_packet<T>() * N, true));
    unpack(columns.bias, load_packet<TFAN_F32, N>(lines.bias, my_packet<T>() * N, CENTRE));
    const packets_down sum = packets_in<T>(a.sum.data, a.sum.stride[0], share);
    const packets_down values = packets_in<T>(a.job.p.x, a.job.p.row_stride, share);
    uint32_t largest = 0;
    UNROLL for (int i = 0; i < THREAD_ROWS<T>; i++) {
        if (i >= share.rows) break;
        const row_terms terms =
            terms_of<CENTRE>(lines.terms[my_row_group<T>() * THREAD_ROWS<T> + i]);
        const x_packet<T> result = BACKWARD ? backward_packet<T, CENTRE>(a, i, terms, &columns)
                                            : forward_packet<T, CENTRE>(a, sum, i, terms, columns);
        *staged_packet<T>(0, i) = result;
        store_packet(packet_of_row<T>(values, i), 0, writes_values, result);
        largest = larger_stored<T>(largest, largest_stored(result));
    }
    if (BACKWARD) stage_sums<T>(DWEIGHT, columns.sums[DWEIGHT]);
    if (BACKWARD && CENTRE) stage_sums<T>(DBIAS, columns.sums[DBIAS]);
    return widened_maximum<T>(largest);
}

/* Shared memory has room for two blocks of the backward. */
template <tfan_dtype T, bool CENTRE, bool BACKWARD>
static __global__ void __launch_bounds__(QUANT_THREADS, BACKWARD ? 2 : 4)
    norm_produce( KERNEL_ARGS(norm_produce_args) a) {
    __shared__ tile_lines lines;
    pdl_wait();
    pdl_launch_dependents();
    const block_duties duties = take_duties<T>(a);
    const bool has_tile = duties.tile_row != NO_ROW;
    const corner tile = {duties.tile_row, duties.tile_col};
    const tile_share share = share_of_tile<T>(a.norm.shape, tile);
    UNROLL for (int operand = 0; operand < (BACKWARD ? 3 : 2); operand++)
        if (has_tile) start_staging<T>(a, operand, share);
    const producer_duties asked = duties_of(a.job);
    if (duties.first_measured != NO_ROW)
        publish_terms<T, CENTRE, BACKWARD>(a, duties.first_measured);
    if (!has_tile) return;

    load_lines<CENTRE, BACKWARD>(&lines, a, tile);
    cp_async_wait_all();
    __syncthreads();
    const uint32_t largest = block_reduction<MAX, QUANT_THREADS>(
        compute_share<T, CENTRE, BACKWARD>(a, lines, share, asked.writes_values));
    if (BACKWARD) store_band_sums<T>(a, tile);
    finish_tile<T>(a.job, asked, tile_of(0), tile, largest);
}

/* Unlike a memset, it overlaps the launches before and after it. */
static __global__ void __launch_bounds__(QUANT_THREADS) clear_words(
    KERNEL_ARGS(clear_words_args) a) {
    const int64_t index = (int64_t)blockIdx.x * QUANT_THREADS + threadIdx.x;
    pdl_wait();
    pdl_launch_dependents();
    if (index < a.first_words) a.first[index] = 0;
    if (index < a.second_words) a.second[index] = 0;
}

const void *const clear_words_kernel = (const void *)clear_words;

#define BOTH_DIRECTIONS(T, CENTRE)                                                                 \
    {(const void *)norm_produce<T, CENTRE, false>, (const void *)norm_produce<T, CENTRE, true>}

const void *const norm_produce_kernels[2][2][2] = {
    {BOTH_DIRECTIONS(TFAN_BF16, false), BOTH_DIRECTIONS(TFAN_BF16, true)},
    {BOTH_DIRECTIONS(TFAN_F16, false), BOTH_DIRECTIONS(TFAN_F16, true)}};
