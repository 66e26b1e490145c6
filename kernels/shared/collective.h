/* The layout of a rank's peer buffer, and the limits of the kernels that use it.
 *
 * The buffer is a peer_header and then two inboxes. A call has one or two shots. In a shot, each
 * rank writes rows into the others' inboxes, raises its flags there, and waits for their flags in
 * its own header. Nothing is ever read from another rank's memory. */
#pragma once

#include "common.h"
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
