/* What the quantisers' kernels share: the job, its tiles, and where scales and random draws lie.
 *
 * x is cut into tiles of 128 x 128, which hold whole blocks of every recipe in both directions. A
 * line is a row of a copy within one tile: a row of the tile, or for the transposed copy a column.
 */
#pragma once

#include "formats.h"
#include "philox.h"

enum { QUANT_TILE = 128 };

/* How much of a job is done by the kernel that computes x. */
typedef enum {
    PRODUCER_COMPUTES, /* none */
    PRODUCER_MEASURES, /* it raises the amax, or the lines' maxima */
    PRODUCER_CASTS, /* it writes the copies, unless a given amax is of no use: then it measures */
} producer_role;

typedef struct {
    tfan_quantize_params p;
    /* p is the caller's with x transposed and the copies exchanged, which made x's rows dense. */
    bool exchanged;
    /* TFAN_PER_ROW: the magnitude_bits() of each row's and each column's amax, for the copies that
     * are wanted. */
    uint32_t *row_maxima, *col_maxima;
    producer_role producer;
    bool keeps_values; /* x is a result of its producer's, and not only a means to the copies */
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
SHARED_FN tile_grid tiles_of_copies(const tfan_quantized_tensor *y) {
    const int64_t rows = max_i64(y->plain.rows, y->transposed.cols);
    const int64_t cols = max_i64(y->plain.cols, y->transposed.rows);
    const tile_grid grid = {ceil_div(max_i64(rows, 1), QUANT_TILE),
                            ceil_div(max_i64(cols, 1), QUANT_TILE)};
    return grid;
}

SHARED_FN bool has_copies(const tfan_quantized_tensor *y) {
    return y->plain.scales || y->transposed.scales;
}

SHARED_FN bool is_delayed(const tfan_quantize_params *p) {
    return p->given_amax && is_usable_amax(*p->given_amax);
}

/* The bits of the `amax` result, which still order as integers. */
SHARED_FN uint32_t reported_amax(uint32_t magnitude) {
    return magnitude < F32_INFINITY ? magnitude : F32_NAN;
}

/* The part of a copy that one tile gives. */
typedef struct {
    const tfan_quantized *copy;
    bool transposed;
    int64_t row, col;
    int rows, cols;
} copy_tile;

/* Of a tile's rows or columns, how many lie among the `remaining`. */
SHARED_FN int within_tile(int64_t remaining) {
    return remaining >= QUANT_TILE ? (int)QUANT_TILE : remaining < 0 ? 0 : (int)remaining;
}

/* For the tile that starts at (x_row, x_col) of x. */
SHARED_FN copy_tile part_of(const tfan_quantized_tensor *y, bool transposed, int64_t x_row,
                            int64_t x_col) {
    const tfan_quantized *copy = transposed ? &y->transposed : &y->plain;
    const int64_t row = transposed ? x_col : x_row, col = transposed ? x_row : x_col;
    const copy_tile part = {
        copy, transposed, row, col, within_tile(copy->rows - row), within_tile(copy->cols - col)};
    return part;
}

SHARED_FN void store_tensor_scale(const tfan_quantized_tensor *y, float scale) {
    if (y->plain.scales) *(float *)y->plain.scales = scale;
    if (y->transposed.scales) *(float *)y->transposed.scales = scale;
}

/* TFAN_PER_TENSOR's. */
SHARED_FN float amax_in_force(const tfan_quantize_params *p) {
    return is_delayed(p) ? *p->given_amax : *p->y.amax;
}

/* Once all of x has been measured. */
SHARED_FN void store_final_scale(const tfan_quantize_params *p) {
    const float amax = is_finite_f32(*p->y.amax) ? amax_in_force(p) : *p->y.amax;
    store_tensor_scale(&p->y, fp8_scale(p->y.format, amax));
}

/* Where the FP8 scales of a tile's lines go. */
typedef struct {
    float *first;
    int64_t step; /* from one line's to the next */
} line_scales;

/* `first` is NULL unless the recipe has a scale for each line, and this tile is to write them. */
SHARED_FN line_scales line_scales_of(const tfan_quantized_tensor *y, copy_tile part) {
    const tfan_quantized *copy = part.copy;
    const int64_t block = (int64_t)((uint64_t)part.col / QUANT_TILE);
    const int64_t blocks = (int64_t)((uint64_t)(copy->cols + QUANT_TILE - 1) / QUANT_TILE);
    const bool by_columns = y->scaling == TFAN_PER_ROW || y->gemm_scales;
    const bool has_any =
        y->scaling == TFAN_PER_ROW ? part.col == 0 : y->scaling == TFAN_PER_BLOCK && part.cols > 0;
    const int64_t first = by_columns ? block * copy->rows + part.row : part.row * blocks + block;
    const line_scales scales = {has_any ? (float *)copy->scales + first : NULL,
                                by_columns ? 1 : blocks};
    return scales;
}

/* For TFAN_PER_TILE. A row's first tile also writes the row's padding. */
SHARED_FN void store_tile_scale(const tfan_quantized_tensor *y, copy_tile part, float scale) {
    if (part.rows == 0 || part.cols == 0) return;
    const int64_t blocks = ceil_div(part.copy->cols, QUANT_TILE);
    const int64_t stride = y->gemm_scales ? round_up(blocks, 4) : blocks;
    float *scales = (float *)part.copy->scales + part.row / QUANT_TILE * stride;
    scales[part.col / QUANT_TILE] = scale;
    for (int64_t i = blocks; part.col == 0 && i < stride; i++) scales[i] = 0;
}

/* Where the scale of element (row, col) of an MXFP4 copy lies. */
SHARED_FN uint64_t mx_scale_index(const tfan_quantized_tensor *y, const tfan_quantized *copy,
                                  uint64_t row, uint64_t col) {
    const uint64_t cols = (uint64_t)copy->cols;
    if (!y->gemm_scales) return (row * cols + col) / MX_BLOCK;
    const uint64_t tile = row / QUANT_TILE * (cols / QUANT_TILE) + col / QUANT_TILE;
    return tile * 512 + row % 32 * 16 + row % QUANT_TILE / 32 * 4 + col % QUANT_TILE / MX_BLOCK;
}

typedef struct {
    uint32_t word[MX_BLOCK / 4];
} block_draws;

/* A byte for each element of the block at `index`, counted row by row through a padded copy.
 * `transposed` is as the caller sees it. The last 16 are XORs of the first, which halves the cost.
 * Any two stay independent, and that is all that the mean and the variance of a sum depend on. */
SHARED_FN block_draws rounding_draws(uint64_t seed, bool transposed, uint64_t index) {
    const uint64_t counter = index / MX_BLOCK;
    const random_words x =
        philox(seed, (uint32_t)counter, (uint32_t)(counter >> 32) | (uint32_t)transposed << 31);
    const uint32_t a = x.word[0], b = x.word[1], c = x.word[2], d = x.word[3];
    const block_draws draws = {{a, b, c, d, a ^ b, b ^ c, c ^ d, d ^ a}};
    return draws;
}

/* A dequantiser's job: x's plain copy, widened into y. */
typedef struct {
    tfan_quantized_tensor x;
    void *y;
    tfan_dtype dtype;
} dequantize_job;

/* Element (row, col) of FP8 data has scale (row >> row_shift) * row_stride + (col >> col_shift). */
typedef struct {
    int row_shift, col_shift;
    int64_t row_stride;
} scale_map;

SHARED_FN scale_map scale_map_of(const tfan_quantized_tensor *x) {
    enum { ALL = 63, TILE_LOG2 = 7 };
    const bool in_blocks = x->scaling >= TFAN_PER_BLOCK;
    const scale_map map = {x->scaling == TFAN_PER_TENSOR ? ALL
                           : x->scaling == TFAN_PER_TILE ? TILE_LOG2
                                                         : 0,
                           in_blocks ? TILE_LOG2 : ALL,
                           in_blocks ? ceil_div(x->plain.cols, QUANT_TILE) : 1};
    return map;
}

SHARED_FN float scale_at(const void *scales, scale_map map, uint64_t row, uint64_t col) {
    return (
        (const float *)scales)[(row >> map.row_shift) * map.row_stride + (col >> map.col_shift)];
}
