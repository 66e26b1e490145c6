/* What the quantisers' kernels share: the job, its tiles, and where scales and random draws lie.
 *
 * x is cut into tiles of 128 x 128, which hold whole blocks of every recipe in both directions. A
 * line is a row of a copy within one tile: a row of the tile, or for the transposed copy a column.
 */
#pragma once

#include "formats.h"
#include "philox.h"

enum { QUANT_TILE = 128, DRAWS_PER_COUNTER = 16 };

typedef struct {
    tfan_quantize_params p;
    /* p is the caller's with x transposed and the copies exchanged, which made x's rows dense. */
    bool exchanged;
    /* TFAN_PER_ROW: the magnitude_bits() of each row's and each column's amax, for the copies that
     * are wanted. */
    uint32_t *row_maxima, *col_maxima;
} quantize_job;

/* A rectangle of tiles, numbered row by row. */
typedef struct {
    int64_t down, across;
} tile_grid;

SHARED_FN tile_grid tiles_of_source(const tfan_quantize_params *p) {
    const tile_grid grid = {ceil_div(p->rows, QUANT_TILE), ceil_div(p->cols, QUANT_TILE)};
    return grid;
}

/* Never empty, since a copy with no columns can still have scales. */
SHARED_FN tile_grid tiles_of_copies(const tfan_quantize_params *p) {
    const int64_t rows = max_i64(p->plain.rows, p->transposed.cols);
    const int64_t cols = max_i64(p->plain.cols, p->transposed.rows);
    const tile_grid grid = {ceil_div(max_i64(rows, 1), QUANT_TILE),
                            ceil_div(max_i64(cols, 1), QUANT_TILE)};
    return grid;
}

SHARED_FN bool is_usable_amax(float amax) { return amax > 0 && is_finite_f32(amax); }

SHARED_FN bool is_delayed(const tfan_quantize_params *p) {
    return p->given_amax && is_usable_amax(*p->given_amax);
}

/* The bits of the `amax` result, which still order as integers. */
SHARED_FN uint32_t reported_amax(uint32_t magnitude) {
    return magnitude < F32_INFINITY ? magnitude : F32_NAN;
}

/* Writes the scale of the line that starts at (row, col) of a copy, unless that scale is another
 * line's to write. `row` is inside the copy. Not for TFAN_PER_TENSOR. */
SHARED_FN void store_fp8_scale(const tfan_quantize_params *p, const tfan_quantized *copy,
                               int64_t row, int64_t col, float scale) {
    float *scales = (float *)copy->scales;
    const uint64_t block = (uint64_t)col / QUANT_TILE;
    const uint64_t blocks = ((uint64_t)copy->cols + QUANT_TILE - 1) / QUANT_TILE;
    if (p->scaling == TFAN_PER_ROW) {
        if (col == 0) scales[row] = scale;
    } else if (col >= copy->cols) {
        return;
    } else if (p->scaling == TFAN_PER_BLOCK) {
        scales[p->gemm_scales ? block * copy->rows + row : row * blocks + block] = scale;
    } else if (row % QUANT_TILE == 0) {
        const uint64_t stride = p->gemm_scales ? (blocks + 3) / 4 * 4 : blocks;
        scales += row / QUANT_TILE * stride;
        scales[block] = scale;
        for (uint64_t i = blocks; block == 0 && i < stride; i++) scales[i] = 0;
    }
}

/* Where the scale of element (row, col) of an MXFP4 copy lies. */
SHARED_FN uint64_t mx_scale_index(const tfan_quantize_params *p, const tfan_quantized *copy,
                                  uint64_t row, uint64_t col) {
    const uint64_t cols = (uint64_t)copy->cols;
    if (!p->gemm_scales) return (row * cols + col) / MX_BLOCK;
    const uint64_t tile = row / QUANT_TILE * (cols / QUANT_TILE) + col / QUANT_TILE;
    return tile * 512 + row % 32 * 16 + row % QUANT_TILE / 32 * 4 + col % QUANT_TILE / MX_BLOCK;
}

/* A byte for each of the 16 elements from `index` on, counted row by row through a padded copy.
 * `transposed` is as the caller sees it. */
SHARED_FN random_words rounding_draws(uint64_t seed, bool transposed, uint64_t index) {
    const uint64_t counter = index / DRAWS_PER_COUNTER;
    return philox(seed, (uint32_t)counter, (uint32_t)(counter >> 32) | (uint32_t)transposed << 31);
}

/* Element (row, col) of FP8 data has scale (row >> row_shift) * row_stride + (col >> col_shift). */
typedef struct {
    int row_shift, col_shift;
    int64_t row_stride;
} scale_map;

SHARED_FN scale_map scale_map_of(const tfan_dequantize_params *p) {
    enum { ALL = 63, TILE_LOG2 = 7 };
    const bool in_blocks = p->scaling >= TFAN_PER_BLOCK;
    const scale_map map = {p->scaling == TFAN_PER_TENSOR ? ALL
                           : p->scaling == TFAN_PER_TILE ? TILE_LOG2
                                                         : 0,
                           in_blocks ? TILE_LOG2 : ALL,
                           in_blocks ? ceil_div(p->cols, QUANT_TILE) : 1};
    return map;
}

SHARED_FN float scale_at(const void *scales, scale_map map, uint64_t row, uint64_t col) {
    return (
        (const float *)scales)[(row >> map.row_shift) * map.row_stride + (col >> map.col_shift)];
}
