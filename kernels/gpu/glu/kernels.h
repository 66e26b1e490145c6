/* What the launcher and the kernels of gated linear units agree on. */
#pragma once

#include "gpu/common/staged_tile.h"
#include "gpu/rows/kernels.h"
#include "shared/glu.h"

enum { GLU_THREADS = 256 };

typedef struct {
    glu_job job;
    uint32_t across;         /* a row's packets, or the blocks that share it */
    uint64_t inverse_across; /* 2^63 / packets, rounded up */
    /* dbias's sums over each QUANT_TILE rows, partial_row_stride() apart; or NULL. */
    float *partials;
    quantize_job quantize;
} glu_args;

/* By dtype: a backward with dbias; no fp32. */
EXTERN_C const void *const glu_sums_kernels[3];

/* By is_backward, and then by dtype. */
EXTERN_C const void *const glu_packets_kernels[2][3]; /* a packet for each thread; no dbias */
EXTERN_C const void *const glu_tiles_kernels[2][3];   /* produces; no fp32 */
EXTERN_C const void *const glu_elements_kernels[2];   /* any alignment, COLUMN_SPAN to a block */
