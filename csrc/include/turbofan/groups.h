/* Groups of rows whose sizes only the device knows, and their FP8 copies. */
#ifndef TURBOFAN_GROUPS_H
#define TURBOFAN_GROUPS_H

#include "quantize.h"

enum { TFAN_MAX_GROUPS = 1 << 16, TFAN_BAND_ROWS = 128 };

/* Group g has the rows from offsets[g] up to offsets[g + 1]. They start at 0 and never fall, and
 * rows after the last group are in none. Other offsets give unspecified results, within bounds. */
typedef struct {
    const int32_t *offsets; /* [count + 1], on the call's device; NULL for one group of all rows */
    int64_t count;          /* from 1 to TFAN_MAX_GROUPS */
} tfan_groups;

typedef struct {
    void *data;    /* aligned to 16 bytes */
    float *scales; /* NULL leaves this copy out */
} tfan_fp8_copy;

/* A [rows, cols] matrix in groups, each quantised as tfan_quantize would quantise it alone.
 *
 * The plain copy is [rows, cols padded with zeros to a multiple of 16].
 * The transposed one is [rows / 128 + count][cols][128]: bands of 128 rows, each transposed. Group
 * g's bands start at number offsets[g] / 128 + g, and its last is padded with zeros.
 * Rows in no group, and bands of none, are not written.
 *
 *     scaling           the plain copy's scales     the transposed one's
 *     TFAN_PER_TENSOR   [count]                     [count]
 *     TFAN_PER_ROW      [rows]                      [count][cols]
 *     TFAN_PER_BLOCK    [ceil(cols / 128)][rows]    [bands][cols]
 *
 * A stack of matrices [count][rows, cols] has each one's copies in turn: [rows, cols] and
 * [cols, rows], with their rows padded as above. For a copy [r, c] the scales are
 *
 *     TFAN_PER_TENSOR   [count]
 *     TFAN_PER_ROW      [count][r]
 *     TFAN_PER_TILE     [count][ceil(r / 128)][ceil(c / 128)] */
typedef struct {
    tfan_format format;
    tfan_scaling scaling;
    tfan_fp8_copy plain, transposed;
} tfan_grouped_fp8;

/* Rows in groups, or a stack. A stack has tiles for blocks, no offsets and no gather. */
typedef struct {
    const void *x; /* [rows, cols], each at most 2^30 */
    tfan_dtype dtype;
    int64_t rows, cols, row_stride, col_stride;
    tfan_groups groups;

    /* Optional, [rows]: row r is x's row gather[r], or zeros if that is not from 0 to
     * source_rows - 1. */
    const int32_t *gather;
    int64_t source_rows;

    bool is_stack; /* each group is a whole matrix, group_stride after the one before */
    int64_t group_stride;

    tfan_grouped_fp8 y;
} tfan_quantize_groups_params;

/* Only TFAN_PER_TENSOR and TFAN_PER_ROW need a workspace. */
TFAN_API tfan_status tfan_quantize_groups_workspace(const tfan_quantize_groups_params *p,
                                                    const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_quantize_groups(const tfan_quantize_groups_params *p,
                                          const tfan_device *device, tfan_workspace workspace);

#endif
