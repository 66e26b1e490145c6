/* What the host and the kernels over peer memory agree on. A block takes one row at a time, and row
 * r belongs to block r % blocks on every rank, so a block waits only for its peers.
 *
 * A rank's buffer is a peer_header and then two inboxes. A call has one or two shots. In a shot,
 * each rank writes rows into the others' inboxes, raises its flags there, and waits for their flags
 * in its own header. Nothing is ever read from another rank's memory. */
#pragma once

#include "shared/common.h"
#include "turbofan/collective.h"

enum {
    PEER_PACKET = 8,  /* neighbouring elements that a thread moves at once */
    PEER_PACKETS = 2, /* of a row, that a thread holds */
    PEER_MAX_THREADS = 1024,
    PEER_MAX_COLS = PEER_MAX_THREADS * PEER_PACKETS * PEER_PACKET,
    PEER_MAX_BLOCKS = 1024,
    SIGNATURE_BITS = 16,
};

typedef struct {
    /* flags[b][r] is written by block b of rank r: how many shots that rank had sent, above the
     * signature of the call. Flags only grow, so none is ever cleared, whatever the grids are. */
    uint64_t flags[PEER_MAX_BLOCKS][TFAN_MAX_PEERS];
    /* The shots of earlier calls, times CLOCK_TICK, plus the blocks of this one that have looked.
     * A count that the host passed in would be frozen in a captured graph. */
    unsigned long long clock;
    char padding[248];
} peer_header;

enum { CLOCK_TICK = 2 * PEER_MAX_BLOCKS };

/* Every rank's rows get a slot as large as the largest share, which takes a few rows more. */
SHARED_FN int64_t inbox_bytes(int64_t max_bytes) {
    return round_up(max_bytes, 256) + (int64_t)sizeof(float) * TFAN_MAX_PEERS * PEER_MAX_COLS;
}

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
    tfan_quantized_tensor quantized; /* p.quantized_y */
} reduce_norm_args;

typedef struct {
    tfan_gather_norm_params p;
    exchange_plan plan;
    tfan_quantized_tensor quantized; /* p.quantized_q */
} gather_norm_args;

/* Tables end with a row of zeros. */
typedef struct {
    tfan_dtype dtype, sum_dtype;
    const void *kernel;
} collective_variant;

EXTERN_C const collective_variant reduce_norm_variants[];
EXTERN_C const collective_variant gather_norm_variants[];
