/* Rows: the operands of the norms and softmax. */
#ifndef TURBOFAN_ROWS_H
#define TURBOFAN_ROWS_H

#include "core.h"

/* `rows` rows of `cols` dense elements. Row r starts at r * stride[0], unless `fold` splits r into
 * up to three coordinates, innermost first, that each have their own stride:
 *     fold = {m, 0}: (r % m, r / m)        fold = {m, n}: (r % m, r / m % n, r / m / n)
 * Folded shapes have fewer than 2^31 rows. */
typedef struct {
    int64_t rows, cols;
    int64_t fold[2];
} tfan_row_shape;

typedef struct {
    void *data;
    tfan_dtype dtype;
    int64_t stride[3];
} tfan_rows;

/* `cols` dense elements. */
typedef struct {
    void *data;
    tfan_dtype dtype;
} tfan_vector;

/* With `adds`, a weight's gradient is rounded to `rounding` and added in fp32 to what its vector
 * holds. That gives the bits of a result in that dtype and an addition afterwards. */
typedef struct {
    bool adds;
    tfan_dtype rounding;
} tfan_accumulation;

#endif
