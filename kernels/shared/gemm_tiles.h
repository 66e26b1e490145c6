/* How the CPU's kernel and the portable GPU kernel cut a product into tiles, and find its parts. */
#pragma once

#include "gemm.h"

/* A tile of c has this many rows and columns, and a block of depth has as many terms. */
enum { GEMM_TILE = TFAN_BAND_ROWS };

typedef struct {
    int group;              /* groups.count for the rows after the last */
    row_span rows[FACTORS]; /* c's rows and columns. A spare tile has no rows */
    row_span depth;
} gemm_tile;

SHARED_FN const tfan_factor *factor_of(const tfan_gemm_params *p, factor_side side) {
    return side == FACTOR_A ? &p->a : &p->b;
}

/* Groups of c's rows have a tile for each band, which bounds their number. */
SHARED_FN int64_t gemm_tiles_down(const tfan_gemm_params *p) {
    return p->ragged == TFAN_RAGGED_M ? band_count(p->m, p->groups.count + p->zeros_rest)
                                      : p->groups.count * ceil_div(p->m, GEMM_TILE);
}

SHARED_FN int64_t gemm_tile_count(const tfan_gemm_params *p) {
    return gemm_tiles_down(p) * ceil_div(p->n, GEMM_TILE);
}

SHARED_FN row_span tile_of_span(row_span all, int64_t number) {
    const int64_t left = number < 0 ? 0 : all.count - number * GEMM_TILE;
    const row_span part = {left > 0 ? all.first + (int)number * GEMM_TILE : 0,
                           left > 0 ? (int)min_i64(left, GEMM_TILE) : 0};
    return part;
}

/* Tiles are numbered down the columns of a stripe, so that those at work share both factors. */
SHARED_FN gemm_tile gemm_tile_at(const tfan_gemm_params *p, int64_t number) {
    const int64_t stripe = 8, stripe_tiles = stripe * ceil_div(p->n, GEMM_TILE);
    const int64_t top = number / stripe_tiles * stripe;
    const int within = (int)(number % stripe_tiles);
    const int height = (int)min_i64(stripe, gemm_tiles_down(p) - top);
    const int64_t down = top + within % height;
    const row_span all_rows = {0, (int)p->m}, all_columns = {0, (int)p->n};
    gemm_tile tile = {0, {all_rows, tile_of_span(all_columns, within / height)}, {0, 0}};
    if (p->ragged == TFAN_RAGGED_M) {
        tile.group =
            group_at_band(&p->groups, (int)p->groups.count + p->zeros_rest, (int)p->m, down);
        const row_span rows = rows_of_group(&p->groups, (int)p->m, tile.group);
        tile.rows[FACTOR_A] = tile_of_span(rows, down - first_band(rows, tile.group));
        tile.depth.count = tile.group < p->groups.count ? (int)p->k : 0;
    } else {
        const int64_t group_tiles = ceil_div(p->m, GEMM_TILE);
        tile.group = (int)(down / group_tiles);
        tile.rows[FACTOR_A] = tile_of_span(all_rows, down % group_tiles);
        tile.depth = rows_of_group(&p->groups, (int)p->k, tile.group);
    }
    return tile;
}

/* A factor is read in lines, which are its rows or else cross them. They are what a gather picks,
 * and where there is a choice, they are dense. */
SHARED_FN bool lines_are_rows(const tfan_gemm_params *p, factor_side side) {
    if (factor_of(p, side)->scales) return true;
    return p->ragged == TFAN_RAGGED_M && (side == FACTOR_A || p->b.stride != 1);
}

/* A factor's part in one tile. Element e of line l is the data's element
 *     origin + source_line(factor, lines.first + l) * line_stride + e * step,
 * and a further band_gap for each whole band before it. */
typedef struct {
    int64_t origin, line_stride, step, band_gap;
    row_span lines;
    int length;
} factor_panel;

/* `by_rows` is lines_are_rows(). A GPU kernel has it, and `is_fp8`, as constants. */
SHARED_FN factor_panel panel_of(const tfan_gemm_params *p, factor_side side, const gemm_tile *tile,
                                bool is_fp8, bool by_rows) {
    const tfan_factor *f = factor_of(p, side);
    const row_span rows = tile->rows[side], depth = tile->depth;
    const int64_t all_rows = side == FACTOR_A ? p->m : p->n, band = all_rows * TFAN_BAND_ROWS;
    if (is_fp8 && p->ragged == TFAN_RAGGED_K) {
        const factor_panel in_bands = {first_band(depth, tile->group) * band,
                                       TFAN_BAND_ROWS,
                                       1,
                                       band - TFAN_BAND_ROWS,
                                       rows,
                                       depth.count};
        return in_bands;
    }
    const int64_t stride = is_fp8 ? fp8_row_bytes(p->k) : f->stride;
    const int64_t depth_stride = is_fp8 ? 1 : f->depth_stride;
    const int64_t group_stride = is_fp8 ? all_rows * stride : f->group_stride;
    const bool is_stack = p->ragged == TFAN_RAGGED_M && side == FACTOR_B;
    const int64_t matrix = is_stack ? tile->group * group_stride : 0;
    const factor_panel along = {matrix, stride, depth_stride, 0, rows, depth.count};
    const factor_panel across = {
        matrix + rows.first * stride, depth_stride, stride, 0, depth, rows.count};
    return by_rows ? along : across;
}

/* What is left of it after `skipped` terms, good up to the next band. */
SHARED_FN factor_panel panel_after(factor_panel panel, bool by_rows, int skipped) {
    if (by_rows) {
        panel.origin += skipped * panel.step + skipped / TFAN_BAND_ROWS * panel.band_gap;
        panel.length -= skipped;
    } else {
        panel.lines.first += skipped;
        panel.lines.count -= skipped;
    }
    return panel;
}

SHARED_FN int source_line(const tfan_factor *factor, int line) {
    return factor->gather ? factor->gather[line] : line;
}

/* A source that the data lack stands for a line of zeros. */
SHARED_FN bool has_line(const tfan_factor *factor, int source) {
    return (uint32_t)source < (uint32_t)(factor->gather ? factor->source_rows : INT32_MAX);
}

/* An FP8 factor's scales for one row of a tile: one for each block of depth. */
typedef struct {
    const float *first; /* NULL for a row of zeros */
    int64_t step;
} row_scales;

SHARED_FN row_scales scales_of_row(const tfan_gemm_params *p, factor_side side,
                                   const gemm_tile *tile, int row) {
    const tfan_factor *factor = factor_of(p, side);
    const row_span rows = tile->rows[side];
    const int source = row < rows.count ? source_line(factor, rows.first + row) : -1;
    const factor_scales at = scales_of_factor(p, side);
    const int block = p->ragged == TFAN_RAGGED_K ? first_band(tile->depth, tile->group) : 0;
    row_scales scales = {NULL, at.by_block};
    if (has_line(factor, source))
        scales.first =
            factor->scales + (tile->group * at.by_group + (source >> at.row_shift) * at.by_row +
                              block * at.by_block);
    return scales;
}

SHARED_FN float scale_of_block(row_scales scales, int block) {
    return scales.first ? scales.first[block * scales.step] : 0;
}

/* Where the tile's results go. */
typedef struct {
    void *corner;
    const void *bias; /* of its first column, or NULL */
    bool accumulates;
} tile_target;

SHARED_FN tile_target target_of(const tfan_gemm_params *p, const gemm_tile *tile) {
    const bool is_rest = tile->group == p->groups.count;
    const int64_t column = tile->rows[FACTOR_B].first;
    const int64_t matrix = p->ragged == TFAN_RAGGED_K ? tile->group * p->c.group_stride : 0;
    const int64_t corner = matrix + tile->rows[FACTOR_A].first * p->c.stride + column;
    const tile_target target = {
        element_at(p->c.data, p->c.dtype, corner),
        p->bias && !is_rest ? element_at(p->bias, p->c.dtype, tile->group * p->n + column) : NULL,
        p->accumulates && !is_rest};
    return target;
}
