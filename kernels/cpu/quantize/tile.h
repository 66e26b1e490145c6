/* A tile of x, widened: its lines and their maxima. */
#pragma once

#include <stdatomic.h>

#include "cpu/common/elements.h"
#include "shared/quantize.h"

typedef struct {
    int64_t row, col; /* of its first element */
    int rows, cols;   /* that lie inside x; the rest count as zeros */
    /* The spare column keeps a column's elements in different cache sets. */
    float values[QUANT_TILE][QUANT_TILE + 1];
} source_tile;

/* From the row of x that starts at element `start`. */
static inline void load_tile_row(source_tile *tile, int i, const void *x, tfan_dtype dtype,
                                 int64_t start, int64_t col_stride) {
    const int run = col_stride == 1 ? tile->cols : 1;
    for (int j = 0; j < tile->cols; j += run)
        widen(&tile->values[i][j], element_at(x, dtype, start + (tile->col + j) * col_stride),
              dtype, run);
}

static inline void read_line(float line[QUANT_TILE], const source_tile *tile, bool transposed,
                             int index) {
    memset(line, 0, QUANT_TILE * sizeof(float));
    if (transposed && index < tile->cols)
        for (int i = 0; i < tile->rows; i++) line[i] = tile->values[i][index];
    if (!transposed && index < tile->rows)
        memcpy(line, tile->values[index], (size_t)tile->cols * sizeof(float));
}

/* Maxima are magnitude_bits(). They are compared as signed, which more CPUs have vectors for. */
static inline uint32_t largest_of(const float *values, int count, uint32_t so_far) {
    int32_t largest = (int32_t)so_far;
    for (int i = 0; i < count; i++) {
        const int32_t magnitude = (int32_t)magnitude_bits(values[i]);
        largest = magnitude > largest ? magnitude : largest;
    }
    return (uint32_t)largest;
}

static inline uint32_t largest_in_square(const source_tile *tile, int row, int col, int size) {
    const int cols = (int)min_i64(size, tile->cols - col);
    uint32_t largest = 0;
    for (int i = row; i < min_i64(row + size, tile->rows); i++)
        largest = largest_of(&tile->values[i][col], cols, largest);
    return largest;
}

static inline void raise_to(void *maximum, uint32_t bits) {
    _Atomic uint32_t *shared = maximum;
    uint32_t seen = atomic_load(shared);
    while (seen < bits && !atomic_compare_exchange_weak(shared, &seen, bits)) {
    }
}

SPECIALISED void encode_as(uint8_t *restrict codes, tfan_format format, const float *line,
                           int count, float scale) {
    for (int j = 0; j < count; j++) codes[j] = fp8_encode(format, line[j] / scale);
}

/* Compilers make vector code only for a constant format. */
static inline void encode_line(uint8_t *codes, tfan_format format, const float *line, int count,
                               float scale) {
    if (format == TFAN_E4M3) {
        encode_as(codes, TFAN_E4M3, line, count, scale);
    } else if (format == TFAN_E5M2) {
        encode_as(codes, TFAN_E5M2, line, count, scale);
    } else if (format == TFAN_E4M3_FNUZ) {
        encode_as(codes, TFAN_E4M3_FNUZ, line, count, scale);
    } else {
        encode_as(codes, TFAN_E5M2_FNUZ, line, count, scale);
    }
}
