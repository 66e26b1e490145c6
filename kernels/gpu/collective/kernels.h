/* What the launcher and the kernels over peer memory agree on. A block takes one row at a time, and
 * row r belongs to block r % blocks on every rank, so a block waits only for its peers. */
#pragma once

#include "shared/collective.h"

typedef struct {
    int rank, ranks, shots, rows;
    uint32_t signature; /* of what all ranks must agree on */
    uint64_t timeout_ns;
    int64_t inbox_bytes;
    peer_header *buffers[TFAN_MAX_PEERS];
    int first_row[TFAN_MAX_PEERS + 1]; /* of each rank's share */
} exchange_plan;

typedef struct {
    tfan_reduce_norm_params p;
    exchange_plan plan;
    bool sends_all_rows; /* a one-shot all-reduce; otherwise each rank first gets only its share */
} reduce_norm_args;

typedef struct {
    tfan_gather_norm_params p;
    exchange_plan plan;
} gather_norm_args;

/* Tables end with a row of zeros. */
typedef struct {
    tfan_dtype dtype, sum_dtype;
    const void *kernel;
} collective_variant;

EXTERN_C const collective_variant reduce_norm_variants[];
EXTERN_C const collective_variant gather_norm_variants[];
