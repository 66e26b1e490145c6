#include "tile.h"

#include <math.h>

/* Four floats: one register on every CPU that torch runs on. */
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint32_t quad_bits __attribute__((vector_size(16)));

enum { BLOCK_ROWS = 4, BLOCK_QUADS = TILE_COLUMN_STEP / 4 };

/* c[rows][columns] (+)= a . b, with a[i][k] at a[i * row_step + k * depth_step], and the rows of b
 * and c `width` apart. Rows are done in fours. A product is summed on its own before it joins c,
 * which keeps long sums accurate. */
static inline void multiply(float *c, const float *a, int64_t row_step, int64_t depth_step,
                            const float *b, int64_t width, int rows, int columns, int depth,
                            bool accumulate) {
    for (int row = 0; row < rows; row += BLOCK_ROWS) {
        for (int column = 0; column < columns; column += TILE_COLUMN_STEP) {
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

void tile_product(float *c, const float *a, int a_stride, const float *b, int rows, int columns,
                  int depth) {
    multiply(c, a, a_stride, 1, b, TILE, rows, columns, depth, false);
}

void tile_add_transposed_product(float *c, const float *a, const float *b, int rows, int width,
                                 int depth) {
    multiply(c, a, 1, TILE, b, width, rows, width, depth, true);
}

/* exp(x) = 2^n exp(r), for n = round(x / ln 2) and r = x - n ln 2. As |r| < 0.35, Taylor's series
 * up to r^7 is within a tenth of a rounding step. n must be a normal float's exponent. */
static inline quad exp_in_range(quad x) {
    /* Adding this rounds to an integer, and leaves it plus fp32's exponent bias in the low bits. */
    const float rounder = 0x1.8p23f + 127;
    const quad biased = x * LOG2_E + rounder, n = biased - rounder;
    /* ln 2 in two parts, the first so short that its product is exact. */
    const quad r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    quad series = r * (1.0f / 5040) + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 1.0f / 2;
    return (series * (r * r) + r + 1) * (quad)((quad_bits)biased << 23);
}

void exponentiate(float scores[TILE], int count, float shift) {
    const quad infinity = {INFINITY, INFINITY, INFINITY, INFINITY};
    for (int j = 0; j < round_up(count, TILE_COLUMN_STEP); j += 4) {
        quad *values = (quad *)(scores + j);
        const quad x = *values - shift;
        const quad_bits vanishes = (quad_bits)((x < -87.0f) | (*values == -infinity));
        const quad_bits overflows = (quad_bits)(x > 88.0f), in_range = ~(vanishes | overflows);
        const quad result = exp_in_range((quad)((quad_bits)x & in_range));
        *values = (quad)(((quad_bits)result & in_range) | ((quad_bits)infinity & overflows));
    }
}
