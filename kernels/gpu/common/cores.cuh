/* All that a portable kernel knows of a vendor's tensor cores: products of 16 x 16 squares.
 *
 * An operand is SQUARE_PAIRS words in each lane, and stands for x[outer][depth]. A product adds
 * left . transpose(right) to a square of a strip (strip.cuh). In shared memory an operand lies by
 * rows, `pitch` elements apart, which are its outer index, or its depth when TRANSPOSED. */
#pragma once

#include "gpu/ptx/memory.cuh"
#include "strip.cuh"

typedef enum { LEFT, RIGHT } operand_side;

#ifdef __HIPCC__

#include "gpu/ptx/mfma.cuh"

/* On either side, lane l holds outer l % 16 at the four depths from 4 * (l / 16) on. */
template <operand_side, bool TRANSPOSED>
DEVICE_FN void load_operand(uint32_t *pairs, const uint16_t *corner, int pitch) {
    if constexpr (TRANSPOSED) {
        const uint16_t *first = corner + thread_column() * pitch + thread_row();
#pragma unroll
        for (int i = 0; i < 2; i++, first += 2 * pitch)
            pairs[i] = first[0] | (uint32_t)first[pitch] << 16;
    } else {
        const uint2 four = *(const uint2 *)(corner + thread_row() * pitch + thread_column());
        pairs[0] = four.x, pairs[1] = four.y;
    }
}

/* MFMA gives a lane four rows of one column, so the operands trade places. */
template <tfan_dtype T>
DEVICE_FN void multiply_add(float *d, const uint32_t *left, const uint32_t *right) {
    mfma<T>(d, right, left);
}

/* HIP 7's uint4 is a plain struct, and clang keeps an array of those in scratch memory. */
typedef uint32_t chunk_bits __attribute__((vector_size(16)));

/* 16 bytes on their way to shared memory wait in registers. */
typedef chunk_bits chunk_in_flight;

DEVICE_FN void start_chunk(chunk_in_flight *chunk, uint16_t *, const uint16_t *from, bool is_real) {
    *chunk = is_real ? *(const chunk_bits *)from : chunk_bits{};
}

DEVICE_FN void land_chunk(const chunk_in_flight *chunk, uint16_t *to) {
    *(chunk_bits *)to = *chunk;
}

#else

#include "gpu/ptx/mma.cuh"

/* A left operand's 8 x 8 matrices go along its outer index first, a right one's along its depth. */
template <operand_side SIDE, bool TRANSPOSED>
DEVICE_FN void load_operand(uint32_t *pairs, const uint16_t *corner, int pitch) {
    const int lane = lane_index(), sooner = lane / 8 % 2 * 8, later = lane / 16 * 8;
    const bool rows_go_first = (SIDE == LEFT) != TRANSPOSED;
    const int row = lane % 8 + (rows_go_first ? sooner : later);
    ldmatrix<TRANSPOSED>(pairs,
                         shared_address(corner + row * pitch + (rows_go_first ? later : sooner)));
}

template <tfan_dtype T>
DEVICE_FN void multiply_add(float *d, const uint32_t *left, const uint32_t *right) {
    mma_sync<T>(d, left, right);
    mma_sync<T>(d + 4, left, right + 2);
}

typedef uint4 chunk_bits;

typedef struct {
} chunk_in_flight;

DEVICE_FN void start_chunk(chunk_in_flight *, uint16_t *to, const uint16_t *from, bool is_real) {
    cp_async_16(shared_address(to), from, is_real ? 16 : 0);
}

DEVICE_FN void land_chunk(const chunk_in_flight *, uint16_t *) {}

#endif
