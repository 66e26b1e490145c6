/* sm_90's tensor memory accelerator (TMA): asynchronous bulk copies between global and shared
 * memory. A `map` is a tensor map, and a box's coordinates go from its innermost dimension
 * outwards. */
#pragma once

#include "gpu/ptx/mbarrier.cuh"

/* L2 policies, as `createpolicy` encodes them. */
static constexpr uint64_t EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

/* Orders this thread's ordinary shared-memory accesses before later wgmma and TMA accesses. */
DEVICE_FN void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* The same for global memory. */
DEVICE_FN void fence_proxy_async_global() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

DEVICE_FN void prefetch_tensor_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* Starts a copy of the map's box, which `done` counts in bytes. */
DEVICE_FN void tma_load_4d(uint32_t to, const void *map, int x, int y, int z, int w, mbarrier *done,
                           uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(done)), "l"(policy)
                 : "memory");
}

DEVICE_FN void tma_load_3d(uint32_t to, const void *map, int x, int y, int z, mbarrier *done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(done))
                 : "memory");
}

/* To the same place in both blocks of a cluster of two, each of whose `done` counts it. */
DEVICE_FN void tma_multicast_3d(uint32_t to, const void *map, int x, int y, int z, mbarrier *done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(done)), "h"((uint16_t)3)
                 : "memory");
}

DEVICE_FN void tma_prefetch_4d(const void *map, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                 "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

DEVICE_FN void tma_load_1d(void *to, const void *from, int bytes, mbarrier *done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(done))
                 : "memory");
}

/* Starts a reduction: an atomic addition of floats from shared to global memory. */
DEVICE_FN void tma_reduce_add(float *to, const void *from, int count) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(shared_address(from)), "r"(4 * count)
        : "memory");
}

/* Starts a store of the part of a box that lies in the tensor. No coordinate is negative. */
DEVICE_FN void tma_store_3d(const void *map, int x, int y, int z, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            map),
        "r"(x), "r"(y), "r"(z), "r"(from)
        : "memory");
}

/* The same as a reduction, in the map's dtype. */
DEVICE_FN void tma_reduce_add_3d(const void *map, int x, int y, int z, uint32_t from) {
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
                 " [%0, {%1, %2, %3}], [%4];" ::"l"(map),
                 "r"(x), "r"(y), "r"(z), "r"(from)
                 : "memory");
}

/* Goes between stores or reductions and a wait for them. Each is a flush of TMA's queue. */
DEVICE_FN void tma_commit_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/* Waits until all but this thread's newest PENDING groups have read their shared memory. */
template <int PENDING = 0> DEVICE_FN void tma_wait_group_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

/* Waits until all have also landed. */
DEVICE_FN void tma_wait_group() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
