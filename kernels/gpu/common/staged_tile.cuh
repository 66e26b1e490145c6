/* A tile of x in shared memory, as it is stored, from which both copies are made.
 *
 * To fill it, neighbouring threads take the neighbouring 16-byte packets of a row, and each thread
 * takes that packet of several rows in a row.
 *
 * A thread quantises one run at a time: the elements of a line that give 16 bytes. Neighbouring
 * lanes take the runs of one line, so in either copy they write its bytes together.
 *
 * An fp32 tile does not fit on AMD's GPUs, where runs come straight from x. */
#pragma once

#include "packet.cuh"
#include "staged_tile.h"
#ifdef HAS_LDMATRIX
#include "gpu/ptx/mma.cuh"
#endif

enum { PACKET_BYTES = 16 };

template <tfan_dtype T> constexpr int ROW_PACKETS = QUANT_TILE / PACKET<T>;
template <tfan_dtype T> constexpr int ROW_GROUPS = QUANT_THREADS / ROW_PACKETS<T>;
template <tfan_dtype T> constexpr int THREAD_ROWS = QUANT_TILE / ROW_GROUPS<T>;
template <tfan_dtype T> constexpr int ROW_BYTES = ROW_PACKETS<T> * PACKET_BYTES;
template <tfan_dtype T> using x_packet = packet<T, PACKET<T>>;

template <tfan_dtype T> DEVICE_FN int my_packet() { return (int)(threadIdx.x % ROW_PACKETS<T>); }
template <tfan_dtype T> DEVICE_FN int my_row_group() { return (int)(threadIdx.x / ROW_PACKETS<T>); }

struct corner {
    int64_t row, col;
};

/* Sets element i, which is zero so far, to from[index]. */
template <tfan_dtype T, int N>
DEVICE_FN void place_element(packet<T, N> *stored, int i, const void *from, int64_t index) {
    if (T == TFAN_F32) {
        stored->words[i] = ((const uint32_t *)from)[index];
    } else {
        stored->words[i / 2] |= (uint32_t)((const uint16_t *)from)[index] << i % 2 * 16;
    }
}

template <tfan_dtype T> DEVICE_FN bool is_staged() { return staged_bytes(T, ASSURED_SHARED_BYTES); }

/* The byte at which a packet lies, for runs of N = 16 or 32 elements. A row's packets are permuted
 * so that none of these meet in a bank: the runs of a row, which start 2 to 8 packets apart; the
 * runs of a column, which start N rows apart; and for N = 32 those of two neighbouring rows. Within
 * a run of rows the permutation at most alternates, so most offsets are constants. */
template <tfan_dtype T, int N> DEVICE_FN uint32_t staged_at(uint32_t row, uint32_t number) {
    const uint32_t place = number ^ (number / 8 ^ row / N) * (N / 16) ^ row % (N / 16);
    return row * ROW_BYTES<T> + place * PACKET_BYTES;
}

/* The thread's packet of COUNT rows from `row` on. That is even, and they lie within one run. */
template <tfan_dtype T, int N, int COUNT>
DEVICE_FN void stage_packets(uint8_t *staged, int row, const x_packet<T> (&packets)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) {
        uint8_t *pair = staged + i / 2 * 2 * ROW_BYTES<T>;
        *(x_packet<T> *)(pair + staged_at<T, N>(row + i % 2, my_packet<T>())) = packets[i];
    }
}

template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> read_row_run(const uint8_t *staged, uint32_t row, uint32_t run) {
    constexpr int PACKETS = N / PACKET<T>;
    const uint32_t first = staged_at<T, N>(row, run * PACKETS);
    packet<T, N> stored;
    UNROLL for (int i = 0; i < PACKETS; i++) {
        const x_packet<T> part = *(const x_packet<T> *)(staged + (first ^ i * PACKET_BYTES));
        UNROLL for (int j = 0; j < 4; j++)
            stored.words[4 * i + j] = part.words[j];
    }
    return stored;
}

template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> read_column_run(const uint8_t *staged, uint32_t col, uint32_t run) {
    packet<T, N> stored = {};
    UNROLL for (int i = 0; i < N; i++) {
        const uint8_t *pair = staged + i / 2 * 2 * ROW_BYTES<T>;
        const void *row = pair + staged_at<T, N>(run * N + i % 2, col / PACKET<T>);
        place_element(&stored, i, row, col % PACKET<T>);
    }
    return stored;
}

#ifdef HAS_LDMATRIX
/* The same for a warp that has eight 16-bit columns of four runs. A matrix is two rows from each
 * run. */
template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> read_column_runs_as_warp(const uint8_t *staged, uint32_t col) {
    const uint32_t lane = threadIdx.x % LANES, row = lane % 8 / 2 * N + lane / 8 * 2 + lane % 2;
    const uint8_t *first = staged + staged_at<T, N>(row, col / PACKET<T>);
    packet<T, N> stored;
    UNROLL for (int i = 0; i < N; i += 8)
        ldmatrix<true>(stored.words + i / 2, shared_address(first + i * ROW_BYTES<T>));
    return stored;
}
#endif

/* From x's element `first` on, down its column or along its row. What lies outside x is zero. */
template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> gather_run(const tfan_quantize_params &p, corner first, bool down) {
    const int64_t index = first.row * p.row_stride + first.col * p.col_stride;
    const int64_t rows = p.rows - first.row, cols = p.cols - first.col;
    const int count = rows > 0 && cols > 0 ? within_tile(down ? rows : cols) : 0;
    packet<T, N> stored = {};
    UNROLL for (int i = 0; i < N; i++)
        if (i < count)
            place_element(&stored, i, p.x, index + i * (down ? p.row_stride : p.col_stride));
    return stored;
}

/* The whole warp calls it. */
template <tfan_dtype T, int N, bool TRANSPOSED>
DEVICE_FN packet<T, N> read_run(const tfan_quantize_params &p, const uint8_t *staged, corner tile,
                                int line) {
    const uint32_t run = threadIdx.x % (QUANT_TILE / N);
    if (!is_staged<T>()) {
        const int64_t along = run * N, across = line;
        return gather_run<T, N>(
            p, {tile.row + (TRANSPOSED ? along : across), tile.col + (TRANSPOSED ? across : along)},
            TRANSPOSED);
    }
#ifdef HAS_LDMATRIX
    if (TRANSPOSED && T != TFAN_F32 && N == 32) return read_column_runs_as_warp<T, N>(staged, line);
#endif
    return TRANSPOSED ? read_column_run<T, N>(staged, line, run)
                      : read_row_run<T, N>(staged, line, run);
}
