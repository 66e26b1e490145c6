/* Checks of row shapes and row operands. */
#pragma once

#include "core/status.h"

static inline tfan_status check_row_shape(const tfan_row_shape *shape) {
    const long long rows = shape->rows, cols = shape->cols;
    const long long inner = shape->fold[0], middle = shape->fold[1];
    REQUIRE(cols >= 0 && cols <= 1 << 30, TFAN_INVALID,
            "the last dimension is %lld; it must be from 0 to 2^30", cols);
    REQUIRE(rows >= 0 && (double)rows * (double)cols < 0x1p56, TFAN_INVALID,
            "there are %lld rows of %lld; there must be from 0 to 2^56 elements", rows, cols);
    if (inner == 0 && middle == 0) return success();
    REQUIRE(inner > 0 && inner <= INT32_MAX && middle >= 0 && middle <= INT32_MAX &&
                rows <= INT32_MAX,
            TFAN_INVALID,
            "fold is {%lld, %lld} for %lld rows; all three must be from 0 to 2^31 - 1, and fold[0] "
            "positive",
            inner, middle, rows);
    return success();
}

/* `rows` has `dtype`, as the operand named `like` does, and data unless the shape is empty. */
static inline tfan_status check_rows(const char *name, const tfan_rows *rows,
                                     const tfan_row_shape *shape, const char *like,
                                     tfan_dtype dtype) {
    TRY(check_dtype(name, rows->dtype));
    REQUIRE(rows->dtype == dtype, TFAN_INVALID_DTYPE, "%s is %s; it must be %s, like %s", name,
            dtype_name(rows->dtype), dtype_name(dtype), like);
    REQUIRE(rows->data || shape->rows == 0 || shape->cols == 0, TFAN_INVALID, "%s must not be NULL",
            name);
    return success();
}
