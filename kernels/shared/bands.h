/* The grouped quantiser's job on every device: where a tile of a band comes from, and where its
 * lines go. shared/quantize.h says what tiles and lines are. */
#pragma once

#include "groups.h"
#include "quantize.h"

typedef struct {
    tfan_quantize_groups_params p;
    /* By whether the copy is transposed: the magnitude_bits() behind its scales, in their order.
     * Only scales that span tiles have them. */
    uint32_t *maxima[2];
} grouped_job;

/* A stack's matrices are cut into bands too. No matrix is without a tile, since it has scales. */
SHARED_FN int bands_of_matrix(int rows) { return rows > 0 ? (rows - 1) / TFAN_BAND_ROWS + 1 : 1; }

SHARED_FN tile_grid tiles_of_bands(const tfan_quantize_groups_params *p) {
    const int64_t groups = p->groups.count;
    const tile_grid grid = {p->is_stack ? groups * bands_of_matrix((int)p->rows)
                                        : band_count(p->rows, groups),
                            ceil_div(max_i64(p->cols, 1), QUANT_TILE)};
    return grid;
}

typedef struct {
    bool has_work; /* it has rows, or stands for an empty group */
    int group, number;
    int above;     /* its group's rows that come before it */
    row_span rows; /* in a stack, within their matrix */
} band;

SHARED_FN band band_of_stack(int rows, int number) {
    const uint32_t each = (uint32_t)bands_of_matrix(rows), group = (uint32_t)number / each;
    const int above = (int)(number - group * each) * TFAN_BAND_ROWS;
    const band found = {true, (int)group, number, above, {above, within_tile(rows - above)}};
    return found;
}

/* `group` is its group_at_band(). */
SHARED_FN band band_of_group(const tfan_groups *groups, int rows, int group, int number) {
    const row_span all = rows_of_group(groups, rows, group);
    const int above = (number - first_band(all, group)) * TFAN_BAND_ROWS;
    const band found = {above == 0 || (above > 0 && above < all.count),
                        group,
                        number,
                        above,
                        {all.first + above, within_tile(all.count - above)}};
    return found;
}

/* The row of x, or of a stack's matrix, that is the band's i-th. Negative for a row of zeros. */
SHARED_FN int source_row(const tfan_quantize_groups_params *p, band b, int i) {
    if (i >= b.rows.count) return -1;
    if (!p->gather) return b.rows.first + i;
    const int row = p->gather[b.rows.first + i];
    return row < p->source_rows ? row : -1;
}

/* The part of a copy that a tile gives. */
typedef struct {
    int count, length; /* of its lines, the second with their padding */
    int stride;
    int64_t first_code;
    /* Line i's scale is number first_scale + i * scale_step. Of the tiles and lines that share a
     * scale only the first stores it, so this tile stores those of its first `scales` lines. */
    int64_t first_scale;
    int scale_step, scales;
} band_lines;

/* For the tile that starts at column `col`. */
SHARED_FN band_lines lines_of_tile(const tfan_quantize_groups_params *p, band b, int col,
                                   bool transposed) {
    const int rows = (int)p->rows, cols = (int)p->cols, block = col / QUANT_TILE;
    const int64_t matrix = p->is_stack ? b.group : 0;
    /* `line` counts the whole copy's rows, and `along` is the tile's place in them. */
    const int64_t line = transposed ? (int64_t)(p->is_stack ? b.group : b.number) * cols + col
                                    : matrix * rows + b.rows.first;
    const int along = !transposed ? col : p->is_stack ? b.above : 0;
    const int stride =
        !transposed || p->is_stack ? (int)fp8_row_bytes(transposed ? rows : cols) : TFAN_BAND_ROWS;
    const int count = transposed ? within_tile(cols - col) : b.rows.count;
    band_lines lines = {count,  b.rows.count > 0 ? within_tile(stride - along) : 0,
                        stride, line * stride + along,
                        0,      0,
                        0};
    if (p->y.scaling == TFAN_PER_BLOCK) {
        lines.first_scale = transposed ? line : (int64_t)block * rows + line;
        lines.scale_step = 1, lines.scales = lines.length > 0 ? count : 0;
    } else if (p->y.scaling == TFAN_PER_ROW) {
        lines.first_scale = transposed ? (int64_t)b.group * cols + col : line;
        lines.scale_step = 1, lines.scales = (transposed ? b.above : col) == 0 ? count : 0;
    } else if (p->y.scaling == TFAN_PER_TILE) {
        const int down = bands_of_matrix(rows), across = (cols + QUANT_TILE - 1) / QUANT_TILE;
        lines.first_scale = transposed ? (b.group * across + block) * down + b.above / QUANT_TILE
                                       : b.number * across + block;
        lines.scales = count > 0 && lines.length > 0;
    } else {
        lines.first_scale = b.group, lines.scales = b.above == 0 && col == 0;
    }
    return lines;
}

SHARED_FN const tfan_fp8_copy *copy_of(const grouped_job *job, bool transposed) {
    return transposed ? &job->p.y.transposed : &job->p.y.plain;
}
