/* What launchers need to know of a kernel that stages tiles. */
#pragma once

#include "shared/quantize.h"

enum { QUANT_THREADS = 256 };

/* A tile's worth, or 0 if that would leave no room for a kernel's other variables. */
SHARED_FN int staged_bytes(tfan_dtype dtype, int shared_bytes) {
    const int bytes = QUANT_TILE * QUANT_TILE * dtype_bytes(dtype);
    return bytes < shared_bytes ? bytes : 0;
}
