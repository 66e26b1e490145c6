/* Addressing of tfan_rows. */
#pragma once

#include "common.h"
#include "turbofan/rows.h"

typedef struct {
    int64_t inner;
    uint32_t middle, outer;
    bool folded;
} row_index;

SHARED_FN row_index unfold_row(const tfan_row_shape *shape, int64_t row) {
    row_index index = {row, 0, 0, shape->fold[0] != 0};
    if (index.folded) {
        index.inner = (uint32_t)row % (uint32_t)shape->fold[0];
        index.middle = (uint32_t)row / (uint32_t)shape->fold[0];
        if (shape->fold[1] != 0) {
            index.outer = index.middle / (uint32_t)shape->fold[1];
            index.middle %= (uint32_t)shape->fold[1];
        }
    }
    return index;
}

/* In elements. */
SHARED_FN int64_t row_offset(const tfan_rows *rows, row_index index) {
    const int64_t inner = index.inner * rows->stride[0];
    if (!index.folded) return inner;
    return inner + index.middle * rows->stride[1] + index.outer * rows->stride[2];
}

SHARED_FN void *row_start(const tfan_rows *rows, row_index index) {
    return element_at(rows->data, rows->dtype, row_offset(rows, index));
}
