/* Moving tiles: the copy engine (TMA), rings of buffers, and the roles of warpgroups.
 *
 * A tile of R rows lies in shared memory as panels of 64 columns: row r of panel p starts at byte
 * (p * R + r) * 128, and its eight 16-byte chunks are XORed with r % 8. Tiles are 1024-byte
 * aligned. */
#pragma once

#include "gpu/attention/elements.cuh"
#include "gpu/attention/layout.cuh"
#include "gpu/attention/sm90/kernels.h"
#include "gpu/ptx/compiler.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/ptx/memory.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/ptx/packed.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp.cuh"
#include "gpu/ptx/wgmma.cuh"

enum { PANEL_ROW_BYTES = 2 * PANEL };

/* uniform(), but no earlier than here, where a load that gave the value has had time to end. */
DEVICE_FN int late_uniform(int value) {
    uint32_t held[1] = {(uint32_t)value};
    fence_registers(held);
    return uniform((int)held[0]);
}

/* A ring of buffers between the producer thread and the consumer warps. */
template <int SLOTS> struct ring {
    mbarrier full[SLOTS], empty[SLOTS];
};

typedef struct {
    int slot;
    uint32_t lap; /* its parity */
} ring_position;

template <int SLOTS> DEVICE_FN ring_position ring_next(const ring<SLOTS> *, ring_position at) {
    const bool wraps = at.slot == SLOTS - 1;
    return {wraps ? 0 : at.slot + 1, at.lap ^ wraps};
}

template <int SLOTS> DEVICE_FN ring_position ring_previous(const ring<SLOTS> *, ring_position at) {
    const bool wraps = at.slot == 0;
    return {wraps ? SLOTS - 1 : at.slot - 1, at.lap ^ wraps};
}

/* Counts are of arrivals. */
template <int SLOTS> DEVICE_FN void ring_init(ring<SLOTS> *r, int consumers, int producers = 1) {
    for (int slot = 0; slot < SLOTS; slot++) {
        mbarrier_init(&r->full[slot], producers);
        mbarrier_init(&r->empty[slot], consumers);
    }
}

template <int SLOTS> DEVICE_FN void ring_wait_empty(ring<SLOTS> *r, ring_position at) {
    mbarrier_wait(&r->empty[at.slot], at.lap ^ 1);
}

template <int SLOTS> DEVICE_FN void ring_wait_full(ring<SLOTS> *r, ring_position at) {
    mbarrier_wait(&r->full[at.slot], at.lap);
}

/* Waits until the consumers have released what was put at `at`. */
template <int SLOTS> DEVICE_FN void ring_wait_released(ring<SLOTS> *r, ring_position at) {
    mbarrier_wait(&r->empty[at.slot], at.lap);
}

/* Each consumer warp calls this once all its lanes are done with the slot. */
template <int SLOTS> DEVICE_FN void ring_release(ring<SLOTS> *r, ring_position at) {
    mbarrier_arrive_warp(&r->empty[at.slot]);
}

/* Starts a copy of ROWS x DIM elements, which `done` counts in bytes. */
template <int ROWS, int DIM>
DEVICE_FN void load_tile(void *tile, const tile_map *map, tile_origin at, mbarrier *done,
                         uint64_t policy, int column = 0) {
#pragma unroll
    for (int panel = 0; panel < DIM / PANEL; panel++)
        tma_load_4d(shared_address(tile) + panel * ROWS * PANEL_ROW_BYTES, map,
                    column + panel * PANEL, at.row, at.head, at.batch, done, policy);
}

/* Brings a tile into L2. */
template <int DIM> DEVICE_FN void prefetch_tile(const tile_map *map, tile_origin at) {
#pragma unroll
    for (int column = 0; column < DIM; column += PANEL)
        tma_prefetch_4d(map, column, at.row, at.head, at.batch);
}
