/* TMA loads of the tiles of q, k, v and dout, which may run past the end of their sequence.
 *
 * TMA gives zeros only past the end of the tensor. Before that it loads padding or the next
 * sequence, and a NaN there would survive a weight of 0. So such a tile reports to a spare warp,
 * the trimmer, which zeroes those rows and then tells the consumers that it has arrived. */
#pragma once

#include <limits.h>

#include "gpu/attention/elements.cuh"
#include "gpu/common/strip.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "kernels.h"

/* Starts a copy of ROWS x DIM elements, which `done` counts in bytes. */
template <int ROWS, int DIM>
DEVICE_FN void load_tile(void *tile, const tensor_map *map, tile_origin at, mbarrier *done,
                         uint64_t policy, int column = 0) {
#pragma unroll
    for (int panel = 0; panel < DIM / PANEL; panel++)
        tma_load_4d(shared_address(tile) + panel * ROWS * PANEL_ROW_BYTES, map,
                    column + panel * PANEL, at.row, at.head, at.batch, done, policy);
}

/* Brings a tile into L2. */
template <int DIM> DEVICE_FN void prefetch_tile(const tensor_map *map, tile_origin at) {
#pragma unroll
    for (int column = 0; column < DIM; column += PANEL)
        tma_prefetch_4d(map, column, at.row, at.head, at.batch);
}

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
    pipeline<2> landed;
    pipeline_state next; /* the producer's */
};

DEVICE_FN void trimmer_init(trimmer *t) {
    pipeline_init(&t->landed, WARP_ARRIVALS);
    t->next = {0, 0};
}

DEVICE_FN mbarrier *queue_trim(trimmer *t, trim_job job) {
    const pipeline_state at = t->next;
    t->next = pipeline_next(&t->landed, at);
    pipeline_wait_empty(&t->landed, at);
    t->jobs[at.stage] = job;
    return &t->landed.full[at.stage];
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
    for (pipeline_state at = {};; at = pipeline_next(&t->landed, at)) {
        pipeline_wait_full(&t->landed, at);
        const trim_job job = t->jobs[at.stage];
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
        pipeline_release(&t->landed, at);
    }
}
