/* Products of small matrices, which each path implements for its instruction set.
 *
 * Operands are made of 32-bit words. A word is one float, or two bfloat16 that are neighbours along
 * the dimension that the product sums over. */
#pragma once

#include "shared/common.h"

enum {
    TILE_STEP = 32, /* operands are padded with zeros to multiples of this, in both directions */
    LINE = 16,      /* words in a cache line, and in the widest vector */
};

/* Word k of row i is words[i * row_step + k * depth_step]. */
typedef struct {
    const float *words;
    int64_t row_step, depth_step;
} left_operand;

/* c[rows][columns] (+)= a[rows][depth] . b[depth][columns], where the rows of b and c are `pitch`
 * words apart. Sizes count elements, and may each be rounded up as far as TILE_STEP. */
typedef struct {
    float *c;
    left_operand a;
    const float *b;
    int64_t pitch;
    int rows, columns, depth;
    bool accumulate;
} tile_product;

/* Products of bfloat16 pairs, and the ways to make their operands. */
typedef struct {
    void (*product)(const tile_product *product);
    /* to[row / 2][column] pairs the bfloat16 from[row][column] with the one below. */
    void (*pair_rows)(float *to, const float *from, int64_t pitch, int rows, int columns);
    /* Round a tile of floats, pairing neighbours in a row, or in a column. */
    void (*round_across)(float *to, const float *from, int64_t pitch, int rows, int columns);
    void (*round_down)(float *to, const float *from, int64_t pitch, int rows, int columns);
    /* Set for a matrix unit, which a thread claims before its products and releases after them.
     * It takes only left operands whose depth_step is 1. */
    void (*claim_unit)(void), (*release_unit)(void);
} pair_kernels;
