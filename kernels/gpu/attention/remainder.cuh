/* The remainders of a strip of the output, and of eight neighbouring columns. */
#pragma once

#include "gpu/common/packet.cuh"
#include "gpu/common/strip.cuh"
#include "shared/attention_remainder.h"

/* Of two neighbouring columns, in the low half of a word. */
template <tfan_dtype T> DEVICE_FN uint32_t remainder_pair(const float *exact) {
    const uint32_t pair = pack_pair<T>(exact[0], exact[1]);
    return __byte_perm(remainder_word(excess_of(exact[0], low_of_pair<T>(pair), T)),
                       remainder_word(excess_of(exact[1], high_of_pair<T>(pair), T)), 0x0062);
}

/* Writes the strip's first `rows` rows, from `first` on. Its columns past dim_v are zeros. */
template <tfan_dtype T, int COUNT>
DEVICE_FN void store_remainders(int8_t *first, int rows, int dim_v, const float (&out)[COUNT],
                                int first_column = 0) {
    const int lane = opaque_lane_index(), row_bytes = remainder_row_bytes(dim_v);
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        const int row = thread_row(lane) + 8 * half;
        int8_t *to = first + row * row_bytes + first_column;
#ifdef __HIPCC__
        UNROLL for (int i = 0; i < COUNT; i += 2) {
            const int column = thread_column() + register_column(i);
            if (row < rows && first_column + column < row_bytes)
                *(uint16_t *)(to + remainder_place(column)) = (uint16_t)remainder_pair<T>(out + i);
        }
#else
        UNROLL for (int column = 0; column < 2 * COUNT; column += REMAINDER_GROUP) {
            const auto word = [&](int i) {
                return __uint_as_float(__byte_perm(remainder_pair<T>(out + i),
                                                   remainder_pair<T>(out + i + 4), 0x5410));
            };
            const int i = column / 2 + 2 * half;
            store_if(row < rows && first_column + column < row_bytes,
                     (float2 *)(to + column) + lane % 4, make_float2(word(i), word(i + 8)));
        }
#endif
    }
}

/* Those of the columns from a multiple of 8 on, as they are loaded. */
typedef struct {
    uint16_t pairs[4];
} eight_remainders;

DEVICE_FN eight_remainders load_remainders(const int8_t *row, int column) {
    eight_remainders loaded;
    UNROLL for (int i = 0; i < 4; i++)
        loaded.pairs[i] =
            *(const uint16_t *)(row + remainder_place(column) + remainder_place(2 * i));
    return loaded;
}

template <tfan_dtype T>
DEVICE_FN void unpack(float (&values)[8], packet<T, 8> stored, eight_remainders remainders) {
    unpack(values, stored);
    UNROLL for (int i = 0; i < 8; i++)
        values[i] = with_remainder(values[i], (int8_t)(remainders.pairs[i / 2] >> i % 2 * 8), T);
}
