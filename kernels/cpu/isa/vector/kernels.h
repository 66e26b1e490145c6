/* Everything in a vector_kernels, for the path_*.c that includes this. */
#pragma once

#define PER_WORD 1

#include "arithmetic.h"
#include "cpu/attention/weights.h"
#include "cpu/common/elements.h"
#include "cpu/norm/rows.h"
#include "product.h"

/* a[0], b[0], a[1], b[1] and so on: the first half of that, and the second. */
static inline floats zip_low(floats a, floats b);
static inline floats zip_high(floats a, floats b);

static inline floats add_products(floats a, floats b, floats sum) {
    return multiply_add(a, b, sum);
}

/* to[column][row] = from[row][column], in whole squares of LANES. Each round of zips moves one bit
 * of the row's number into the column's. */
static void transpose(float *to, int64_t to_pitch, const float *from, int64_t from_pitch, int rows,
                      int columns) {
    for (int row = 0; row < rows; row += LANES) {
        for (int column = 0; column < columns; column += LANES) {
            floats square[LANES], zipped[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = load(from + (row + i) * from_pitch + column);
            }
            UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLLED for (int i = 0; i < LANES / 2; i++) {
                    zipped[2 * i] = zip_low(square[i], square[i + LANES / 2]);
                    zipped[2 * i + 1] = zip_high(square[i], square[i + LANES / 2]);
                }
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
            }
            UNROLLED for (int i = 0; i < LANES; i++) {
                store(to + (column + i) * to_pitch + row, square[i]);
            }
        }
    }
}

#define VECTOR_KERNELS                                                                             \
    {widen,        narrow,       dot, product, transpose, advance_softmax, recompute_weights,      \
     norm_fwd_row, norm_bwd_task}
