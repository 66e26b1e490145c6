/* What the launcher and the kernels of the norms that quantise agree on.
 *
 * A row's terms need the whole row, and the transposed copy needs 128 rows. A band of so many whole
 * rows fits in no block, and beyond 4096 columns in no cluster. So a block has two duties. It
 * measures a few whole rows and publishes their terms, and then it finishes one tile of an earlier
 * band. Only the first of an element's two reads goes to memory: the second follows within
 * microseconds, and finds it in L2. Blocks number themselves as they start, so each waits only for
 * blocks that run. */
#pragma once

#include "gpu/common/staged_tile.h"
#include "gpu/norm/kernels.h"

enum { NORM_OPERANDS = 3 };

/* The dynamic shared memory is the teams' slots, and then a tile of each operand. */
enum { SLOT_BYTES = 512, TILE_BYTES = 2 * QUANT_TILE * QUANT_TILE };

typedef struct {
    tfan_norm norm;
    bool is_backward;
    tfan_rows operands[NORM_OPERANDS];    /* x and the residual, or s, dy and dsum */
    tfan_rows sum;                        /* the forward's */
    tfan_vector bias;                     /* likewise */
    tfan_vector column_sums[COLUMN_SUMS]; /* the backward's; for the kernel, a row for each band */
    quantize_job job;

    /* Block n measures part n % across of band n / across, if it has so many `parts`, and
     * finishes tile n - lag. */
    uint32_t bands, across, parts, lag;
    int team_log2; /* of the threads that measure a row */

    /* These start as zeros. */
    uint32_t *started; /* counts the blocks */
    uint32_t *terms;   /* [rows][term_words] */
} norm_produce_args;

SHARED_FN int term_words(bool centres, bool is_backward) { return centres && is_backward ? 8 : 4; }

/* A thread zeros one word. */
typedef struct {
    uint32_t *first, *second;
    int64_t first_words, second_words;
} clear_words_args;

EXTERN_C const void *const clear_words_kernel;

/* By whether the rows are fp16 or else bf16, by subtract_mean and by is_backward. */
EXTERN_C const void *const norm_produce_kernels[2][2][2];
