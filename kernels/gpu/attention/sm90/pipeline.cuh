/* Moving tiles: the copy engine (TMA), rings of buffers, and the roles of warpgroups.
 *
 * A tile of R rows lies in shared memory as panels of 64 columns: row r of panel p starts at byte
 * (p * R + r) * 128, and its eight 16-byte chunks are XORed with r % 8. Tiles are 1024-byte
 * aligned. */
#pragma once

#include "gpu/mbarrier.cuh"
#include "kernels.h"

enum { PANEL_ROW_BYTES = 2 * PANEL };

/* L2 policies, as `createpolicy` encodes them. */
static constexpr uint64_t EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

/* The warp's copy of lane 0's value, which the compiler then knows to be uniform. */
DEVICE_FN int uniform(int value) { return __shfl_sync(~0u, value, 0); }

DEVICE_FN int lane_index() { return (int)threadIdx.x % LANES; }

/* For code that runs rarely. What is computed from this is not hoisted out of loops, where it would
 * hold on to scarce registers. */
DEVICE_FN int fresh_lane_index() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

/* True in one lane of the warp, always the same. */
DEVICE_FN bool elected_lane() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

template <int REGISTERS> DEVICE_FN void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE_FN void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Barriers 1 to 15, between `threads` of the block's threads. */
DEVICE_FN void named_barrier_wait(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE_FN void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* Orders this thread's ordinary shared-memory accesses before later wgmma and TMA accesses. */
DEVICE_FN void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* One arrival for the warp. Predicated, since after a branch the compiler may take the warp for
 * divergent and move its loop state out of uniform registers. */
DEVICE_FN void warp_arrive(mbarrier *barrier) {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, ~0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_address(barrier))
        : "memory");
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

template <int SLOTS> DEVICE_FN void ring_init(ring<SLOTS> *r, int consumer_warps) {
    for (int slot = 0; slot < SLOTS; slot++) {
        mbarrier_init(&r->full[slot], 1);
        mbarrier_init(&r->empty[slot], consumer_warps);
    }
}

template <int SLOTS> DEVICE_FN void ring_wait_empty(ring<SLOTS> *r, ring_position at) {
    mbarrier_wait(&r->empty[at.slot], at.lap ^ 1);
}

template <int SLOTS> DEVICE_FN void ring_wait_full(ring<SLOTS> *r, ring_position at) {
    mbarrier_wait(&r->full[at.slot], at.lap);
}

/* Each consumer warp calls this once all its lanes are done with the slot. */
template <int SLOTS> DEVICE_FN void ring_release(ring<SLOTS> *r, ring_position at) {
    warp_arrive(&r->empty[at.slot]);
}

DEVICE_FN void prefetch_tile_map(const tile_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

typedef struct {
    int row, head, batch;
} tile_origin;

/* Starts a copy of ROWS x DIM elements, which `done` counts in bytes. */
template <int ROWS, int DIM>
DEVICE_FN void load_tile(void *tile, const tile_map *map, tile_origin at, mbarrier *done,
                         uint64_t policy) {
#pragma unroll
    for (int panel = 0; panel < DIM / PANEL; panel++)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(
                         shared_address(tile) + panel * ROWS * PANEL_ROW_BYTES),
                     "l"(map), "r"(panel * PANEL), "r"(at.row), "r"(at.head), "r"(at.batch),
                     "r"(shared_address(done)), "l"(policy)
                     : "memory");
}

DEVICE_FN void load_bytes(void *to, const void *from, int bytes, mbarrier *done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(done))
                 : "memory");
}

/* Starts an atomic addition of floats from shared to global memory. */
DEVICE_FN void add_floats_async(float *to, const void *from, int count) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 "cp.async.bulk.commit_group;" ::"l"(to),
                 "r"(shared_address(from)), "r"(4 * count)
                 : "memory");
}

/* Waits until this thread's additions have read their shared memory. */
DEVICE_FN void wait_for_added_floats() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
