/* What the launcher and the portable GEMM agree on. Its arguments are a tfan_gemm_params, and a
 * block takes the tile of its number. */
#pragma once

#include "shared/gemm_tiles.h"

enum { GEMM_THREADS = 256 };

typedef struct {
    const void *kernel;
    int shared_bytes;
} gemm_variant;

/* By the factors' dtype, and by how many of them have rows for lines. If one has, it is a. */
EXTERN_C const gemm_variant gemm_variants[][FACTORS + 1];
EXTERN_C const gemm_variant gemm_fp8_variant;
