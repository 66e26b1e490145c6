/* What the launcher and the kernels of the GLU after a grouped product agree on. */
#pragma once

#include "gpu/rows/kernels.h"
#include "shared/bands.h"
#include "shared/gemm_glu.h"

enum { RESULT_Y, RESULT_DH, GLU_RESULTS };

enum {
    GLU_ROW_THREADS = 256,
    GLU_BAND_THREADS = 512,
    GLU_BAND_TILES = SIDES + 1,
    GLU_TILE_BYTES = 2 * QUANT_TILE * QUANT_TILE,
};

typedef struct {
    grouped_glu job;
    /* The quantiser's jobs, with no x. One without copies is left out. */
    grouped_job copies[GLU_RESULTS];
    bool measures; /* this pass raises their maxima, and writes nothing else */
    uint32_t tiles_across;
    float *partials; /* dweights' for each column of tiles, partial_row_stride() apart; or NULL */
} glu_band_args;

/* Either pass of any grouped_glu, which is its argument. A warp takes a row. */
EXTERN_C const void *const grouped_glu_rows_kernel;

/* A backward whose rows are in packets, by dtype; none for fp32. It stages GLU_BAND_TILES tiles. */
EXTERN_C const void *const grouped_glu_bands_kernels[3];
