/* A tile of x in shared memory, as it is stored, from which both copies are made.
 *
 * A thread quantises one run at a time: the elements of a line that give 16 bytes. Neighbouring
 * lanes take the runs of one line, so in either copy they write its bytes together. */
#pragma once

#include "source.cuh"

enum { PACKET_BYTES = 16 };

/* The byte at which a packet lies. A row's packets are permuted so that none of these meet in a
 * bank: the runs of a row, which start 2 to 8 packets apart; those of two neighbouring rows; and
 * the runs of a column, which start 16 or 32 rows apart. */
template <tfan_dtype T> DEVICE_FN uint32_t staged_at(uint32_t row, uint32_t number) {
    const uint32_t place = number ^ number / 8 ^ row % 2 * (ROW_PACKETS<T> / 8) ^ row / 16;
    return (row * ROW_PACKETS<T> + place) * PACKET_BYTES;
}

/* Needs a barrier after it. If it `measures`, returns the maximum of what this thread loaded. */
template <tfan_dtype T>
DEVICE_FN uint32_t stage_tile(const quantize_args &a, corner tile, bool measures) {
    uint32_t stored = 0;
    if (a.tiles_ahead && blockIdx.x + a.tiles_ahead < a.tiles) {
        const tfan_quantize_params &p = a.job.p;
        const corner next = corner_of(a, blockIdx.x + a.tiles_ahead);
        for (int i = threadIdx.x; i < 256; i += QUANT_THREADS) {
            const int64_t row = next.row + i / 2, col = next.col + i % 2 * 64;
            if (row < p.rows && col < p.cols)
                prefetch_to_l2(element_at(p.x, T, row * p.row_stride + col));
        }
    }
    NO_UNROLL for (int done = 0; done < THREAD_ROWS<T>; done += BATCH) {
        const int row = my_row_group<T>() * THREAD_ROWS<T> + done;
        x_packet<T> batch[BATCH];
        load_batch<T>(batch, a, tile, row);
        UNROLL for (int i = 0; i < BATCH; i++) {
            uint8_t *pair = block_shared_memory() + i / 2 * 2 * ROW_PACKETS<T> * PACKET_BYTES;
            *(x_packet<T> *)(pair + staged_at<T>(row + i % 2, my_packet<T>())) = batch[i];
        }
        if (!measures) continue;
        UNROLL for (const x_packet<T> &loaded : batch)
            stored = larger_stored<T>(stored, loaded);
    }
    return widened_maximum<T>(stored);
}

template <tfan_dtype T, bool TRANSPOSED, int N>
DEVICE_FN void read_run(float (&values)[N], uint32_t line, uint32_t run) {
    const uint8_t *staged = block_shared_memory();
    if (TRANSPOSED) {
        /* Within 16 rows the permutation only alternates, which leaves constant offsets. */
        UNROLL for (int i = 0; i < N; i++) {
            const uint32_t first = staged_at<T>(run * N + i / 16 * 16 + i % 2, line / PACKET<T>);
            const uint8_t *later = staged + i % 16 / 2 * 2 * ROW_PACKETS<T> * PACKET_BYTES;
            values[i] = load_element(later + first, T, (int)(line % PACKET<T>));
        }
    } else {
        UNROLL for (int i = 0; i < N / PACKET<T>; i++) {
            float part[PACKET<T>];
            const uint32_t at = staged_at<T>(line, run * (N / PACKET<T>)) ^ i * PACKET_BYTES;
            unpack(part, *(const x_packet<T> *)(staged + at));
            UNROLL for (int j = 0; j < PACKET<T>; j++)
                values[i * PACKET<T> + j] = part[j];
        }
    }
}

template <int N> DEVICE_FN float run_amax(const float (&values)[N]) {
    float even = values[0], odd = values[1];
    UNROLL for (int i = 2; i < N; i += 2) {
        even = larger_magnitude(even, values[i]);
        odd = larger_magnitude(odd, values[i + 1]);
    }
    return larger_magnitude(even, odd);
}

/* The part of a copy that one tile gives. */
struct copy_tile {
    const tfan_quantized *copy;
    int64_t row, col;
    int rows, cols;
};

template <bool TRANSPOSED> DEVICE_FN copy_tile part_of(const tfan_quantize_params &p, corner tile) {
    const tfan_quantized *copy = TRANSPOSED ? &p.transposed : &p.plain;
    const int64_t row = TRANSPOSED ? tile.col : tile.row, col = TRANSPOSED ? tile.row : tile.col;
    return {copy, row, col, within_tile(copy->rows - row), within_tile(copy->cols - col)};
}

struct alignas(PACKET_BYTES) run_codes {
    uint32_t words[4];
};
