/* A tile_product in blocks of BLOCK_ROWS x BLOCK_VECTORS sums, which stay in registers. The
 * including file defines BLOCK_VECTORS, PER_WORD (elements in a word) and add_products. */
#pragma once

#include "cpu/isa/products.h"
#include "lanes.h"

enum { BLOCK_ROWS = 6 };

/* sum + the products of the words of a and b, lane by lane. */
static inline floats add_products(floats a, floats b, floats sum);

/* A product is summed on its own before it joins c, which keeps long sums accurate. */
SPECIALISED void multiply_block(const tile_product *p, int row, int column, int rows, int vectors) {
    const int64_t pitch = p->pitch, row_step = p->a.row_step, depth_step = p->a.depth_step;
    const float *a = p->a.words + row * row_step, *b = p->b + column;
    floats sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = broadcast(0);
    }
    float *c = p->c + row * pitch + column;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors * LANES; j += LINE)
            __builtin_prefetch(c + i * pitch + j);
    }
    const int words = (p->depth + PER_WORD - 1) / PER_WORD;
#pragma GCC unroll 4
    for (int word = 0; word < words; word++) {
        floats right[BLOCK_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) right[j] = load(b + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
            const floats left = broadcast(a[i * row_step]);
            UNROLLED for (int j = 0; j < vectors; j++) {
                sums[i][j] = add_products(left, right[j], sums[i][j]);
            }
        }
        a += depth_step;
        b += pitch;
    }

    const bool accumulate = p->accumulate;
    UNROLLED for (int i = 0; i < rows; i++, c += pitch) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            if (accumulate) sums[i][j] += load(c + j * LANES);
            store(c + j * LANES, sums[i][j]);
        }
    }
}

/* These columns of b stay in L1 while the rows of a pass. */
SPECIALISED void multiply_columns(const tile_product *p, int column, int vectors) {
    const int rows = (int)round_up(p->rows, 2);
    int row = 0;
    for (; row + BLOCK_ROWS <= rows; row += BLOCK_ROWS)
        multiply_block(p, row, column, BLOCK_ROWS, vectors);
    if (rows - row == 4) multiply_block(p, row, column, 4, vectors);
    if (rows - row == 2) multiply_block(p, row, column, 2, vectors);
}

static void multiply_run(const tile_product *p) {
    const int columns = (int)round_up(p->columns, LANES);
    int column = 0;
    for (; column + BLOCK_VECTORS * LANES <= columns; column += BLOCK_VECTORS * LANES)
        multiply_columns(p, column, BLOCK_VECTORS);
    for (; BLOCK_VECTORS > 2 && column + 2 * LANES <= columns; column += 2 * LANES)
        multiply_columns(p, column, 2);
    if (column < columns) multiply_columns(p, column, 1);
}

/* A sum's error grows with its length, and in one run a wide head's would show in fp32 results. */
static void product(const tile_product *p) {
    enum { RUN_WORDS = 64 };
    tile_product run = *p;
    for (int left = p->depth;; left -= run.depth) {
        run.depth = (int)min_i64(left, RUN_WORDS * PER_WORD);
        multiply_run(&run);
        if (left == run.depth) return;
        run.a.words += RUN_WORDS * run.a.depth_step;
        run.b += RUN_WORDS * run.pitch;
        run.accumulate = true;
    }
}
