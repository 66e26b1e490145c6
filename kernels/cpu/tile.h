/* Small fp32 matrix products and exponentials for tiled attention. */
#pragma once

#include "common.h"

/* Rows in a tile of queries or keys. Tiles are padded with zeros to this many rows, and their
 * columns to a multiple of TILE_COLUMN_STEP. */
enum { TILE = 64, TILE_COLUMN_STEP = 8 };

/* c[rows][columns] = a[rows][depth] . b[depth][columns]. The rows of a are `a_stride` apart, and
 * those of b and c TILE apart. */
void tile_product(float *c, const float *a, int a_stride, const float *b, int rows, int columns,
                  int depth);

/* c[rows][width] += transpose(a[depth][TILE]) . b[depth][width] */
void tile_add_transposed_product(float *c, const float *a, const float *b, int rows, int width,
                                 int depth);

/* scores[j] = exp(scores[j] - shift) for j < count, in whole steps of TILE_COLUMN_STEP. A score of
 * -inf gives 0 even where the shift is -inf too, and so does a result below the normal floats. */
void exponentiate(float scores[TILE], int count, float shift);
