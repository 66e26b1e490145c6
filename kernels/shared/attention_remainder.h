/* What rounding attention's output to 16 bits takes off, in a byte for each element.
 *
 * The backward's dscore = P * (dout.v - dout.out) cancels whatever the values share. An error in
 * out does not cancel, and dq then gets it times whatever the keys share. */
#pragma once

#include "attention.h"
#include "formats.h"

enum { REMAINDER_GROUP = 32 };

SHARED_FN int remainder_row_bytes(int dim_v) {
    return (dim_v + REMAINDER_GROUP - 1) & -REMAINDER_GROUP;
}

/* A group's pairs of columns are transposed as a 4 x 4 matrix. The eight that one lane has of an
 * accumulator (strip.cuh) are then neighbours, and it writes them with no exchange. */
SHARED_FN int remainder_place(int column) {
    return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2;
}

/* A remainder is signed, and counts 128ths of the rounded value's last place. It so reaches a whole
 * place, which a merge needs for its parts' rounding and its own. In bf16 it counts along the bits
 * of fp32. In fp16 places stop shrinking where subnormals begin, so it needs this power of 2, which
 * is 2^10 of them. */
SHARED_FN uint32_t f16_binade(float rounded) {
    const uint32_t binade = f32_bits(rounded) & F32_INFINITY, least = f32_bits(0x1p-14f);
    return binade > least ? binade : least;
}

/* By how much `exact` exceeds `rounded`, in 2^-16 places. */
SHARED_FN int excess_of(float exact, float rounded, tfan_dtype dtype) {
    if (dtype != TFAN_F16) return (int)(f32_bits(exact) - f32_bits(rounded));
    const float factor = f32_from_bits(((254u + 26) << 23) - f16_binade(rounded));
    return (int)(f32_bits((exact - rounded) * factor + 0x1.8p23f) - f32_bits(0x1.8p23f));
}

/* The remainder in bits 16 to 23, from which a GPU picks it with no shift. */
SHARED_FN uint32_t remainder_word(int excess) { return (uint32_t)excess * 128 + 0x8000; }

SHARED_FN float with_remainder(float rounded, int remainder, tfan_dtype dtype) {
    if (dtype == TFAN_F16)
        return rounded + (float)remainder * f32_from_bits(f16_binade(rounded) - (17u << 23));
    const uint32_t bits = f32_bits(rounded) + ((uint32_t)remainder << 9);
    return fabsf(rounded) < 0x1p-126f ? rounded : f32_from_bits(bits);
}

/* Writes `count` columns of a row from `first` on, and after its last one the zeros that fill it.
 */
SHARED_FN void write_remainders(int8_t *row, int dim_v, int first, int count, const float *exact,
                                const float *rounded, tfan_dtype dtype) {
    for (int i = 0; i < count; i++) {
        const int excess = clamp_int(excess_of(exact[i], rounded[i], dtype), -128 * 512, 127 * 512);
        row[remainder_place(first + i)] = (int8_t)(remainder_word(excess) >> 16);
    }
    for (int i = dim_v; first + count == dim_v && i < remainder_row_bytes(dim_v); i++)
        row[remainder_place(i)] = 0;
}

SHARED_FN void add_remainders(float *values, const int8_t *row, int first, int count,
                              tfan_dtype dtype) {
    for (int i = 0; i < count; i++)
        values[i] = with_remainder(values[i], row[remainder_place(first + i)], dtype);
}
