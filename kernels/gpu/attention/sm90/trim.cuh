/* Tiles that run past the end of their sequence.
 *
 * The copy engine gives zeros only past the end of the tensor. Before that it loads padding or the
 * next sequence, and a NaN there would survive a weight of 0. So such a tile reports to a spare
 * warp, the trimmer, which zeroes those rows and then tells the consumers that it has arrived. */
#pragma once

#include <limits.h>

#include "gpu/sm90/pipeline.cuh"

typedef struct {
    tile_origin at;
    int rows; /* that are kept */
} tile_source;

/* The tile from `position` on in a sequence of a tensor with `tensor_rows`. */
DEVICE_FN tile_source source_of(attn_span span, int tensor_rows, int position, int head,
                                int batch) {
    const int rows = span.length - position;
    if (rows <= 0) return {{tensor_rows + 1, head, batch}, INT_MAX};
    return {{span.start + position, head, batch},
            span.start + span.length < tensor_rows ? rows : INT_MAX};
}

typedef struct {
    uint8_t *tile;
    mbarrier *full; /* NULL: no job is left */
    int tile_rows, panels, kept_rows;
} trim_job;

struct trimmer {
    trim_job jobs[2];
    ring<2> landed;
    ring_position next; /* the producer's */
};

DEVICE_FN void trimmer_init(trimmer *t) {
    ring_init(&t->landed, WARP_ARRIVALS);
    t->next = {0, 0};
}

DEVICE_FN mbarrier *queue_trim(trimmer *t, trim_job job) {
    const ring_position at = t->next;
    t->next = ring_next(&t->landed, at);
    ring_wait_empty(&t->landed, at);
    t->jobs[at.slot] = job;
    return &t->landed.full[at.slot];
}

/* The producer's arrival at `full` for COLUMNS of a tile and `other_bytes`. Returns the barrier
 * that their copies must report to. */
template <int ROWS, int COLUMNS>
DEVICE_FN mbarrier *expect_tile(trimmer *t, uint8_t *tile, int kept_rows, mbarrier *full,
                                int other_bytes = 0) {
    if (kept_rows < ROWS) full = queue_trim(t, {tile, full, ROWS, COLUMNS / PANEL, kept_rows});
    mbarrier_arrive_expect_tx(full, 2 * ROWS * COLUMNS + other_bytes);
    return full;
}

DEVICE_FN void dismiss_trimmer(trimmer *t) { mbarrier_arrive(queue_trim(t, {})); }

DEVICE_FN void trim_tiles(trimmer *t) {
    constexpr int ROW_CHUNKS = PANEL_ROW_BYTES / 16;
    for (ring_position at = {};; at = ring_next(&t->landed, at)) {
        ring_wait_full(&t->landed, at);
        const trim_job job = t->jobs[at.slot];
        if (!job.full) return;
#pragma unroll 1
        for (int panel = 0; panel < job.panels; panel++) {
            uint4 *chunks = (uint4 *)job.tile + panel * job.tile_rows * ROW_CHUNKS;
#pragma unroll 1
            for (int row = job.kept_rows; row < job.tile_rows; row += LANES / ROW_CHUNKS)
                chunks[min(row * ROW_CHUNKS + lane_index(), job.tile_rows * ROW_CHUNKS - 1)] =
                    make_uint4(0, 0, 0, 0);
        }
        fence_proxy_async();
        __syncwarp();
        if (elect_one()) mbarrier_arrive(job.full);
        ring_release(&t->landed, at);
    }
}
