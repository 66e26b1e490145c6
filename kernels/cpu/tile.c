#include "tile.h"

/* Four floats: one register on every CPU that torch runs on. */
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

enum { BLOCK_ROWS = 4, BLOCK_QUADS = TILE_COLUMN_STEP / 4 };

/* c[rows][width] (+)= a . b, with a[i][k] at a[i * row_step + k * depth_step]. Rows are done in
 * fours. A product is summed on its own before it joins c, which keeps long sums accurate. */
static inline void multiply(float *c, const float *a, int64_t row_step, int64_t depth_step,
                            const float *b, int rows, int64_t width, int depth, bool accumulate) {
    for (int row = 0; row < rows; row += BLOCK_ROWS) {
        for (int column = 0; column < width; column += TILE_COLUMN_STEP) {
            quad sum[BLOCK_ROWS][BLOCK_QUADS] = {0};
            for (int k = 0; k < depth; k++) {
                const quad *right = (const quad *)(b + k * width + column);
                for (int i = 0; i < BLOCK_ROWS; i++) {
                    const float left = a[(row + i) * row_step + k * depth_step];
                    for (int j = 0; j < BLOCK_QUADS; j++) sum[i][j] += left * right[j];
                }
            }
            for (int i = 0; i < BLOCK_ROWS; i++) {
                quad *result = (quad *)(c + (row + i) * width + column);
                for (int j = 0; j < BLOCK_QUADS; j++) {
                    if (accumulate) sum[i][j] += result[j];
                    result[j] = sum[i][j];
                }
            }
        }
    }
}

void tile_product(float *c, const float *a, int a_stride, const float *b, int rows, int depth) {
    multiply(c, a, a_stride, 1, b, rows, TILE, depth, false);
}

void tile_add_transposed_product(float *c, const float *a, const float *b, int rows, int width,
                                 int depth) {
    multiply(c, a, 1, TILE, b, rows, width, depth, true);
}
