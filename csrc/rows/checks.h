/* Checks of row shapes and row operands. */
#pragma once

#include "core/status.h"

tfan_status check_row_shape(const tfan_row_shape *shape);

/* `rows` has `dtype`, as the operand named `like` does, and data unless the shape is empty. */
tfan_status check_rows(const char *name, const tfan_rows *rows, const tfan_row_shape *shape,
                       const char *like, tfan_dtype dtype);
