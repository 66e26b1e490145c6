/* Stands in for kernels/gpu/ptx/tma.cuh, which says what these do. */
#pragma once

#include "gpu/ptx/mbarrier.cuh"

enum : uint64_t { EVICT_NORMAL, EVICT_FIRST };

DEVICE_FN void fence_proxy_async() { emulator::fence_proxy_async(); }
DEVICE_FN void fence_proxy_async_global() {}
DEVICE_FN void prefetch_tensor_map(const void *) {}

DEVICE_FN void tma_load_4d(uint32_t to, const void *map, int x, int y, int z, int w, mbarrier *done,
                           uint64_t) {
    emulator::tma_load_box(to, map, {x, y, z, w}, shared_address(done));
}

DEVICE_FN void tma_load_3d(uint32_t to, const void *map, int x, int y, int z, mbarrier *done) {
    emulator::tma_load_box(to, map, {x, y, z}, shared_address(done));
}

DEVICE_FN void tma_multicast_3d(uint32_t to, const void *map, int x, int y, int z, mbarrier *done) {
    emulator::tma_load_box(to, map, {x, y, z}, shared_address(done), true);
}

DEVICE_FN void tma_prefetch_4d(const void *map, int x, int y, int z, int w) {
    emulator::check_box(map, {x, y, z, w});
}

DEVICE_FN void tma_load_1d(void *to, const void *from, int bytes, mbarrier *done) {
    emulator::tma_load_1d(shared_address(to), from, bytes, shared_address(done));
}

DEVICE_FN void tma_reduce_add(float *to, const void *from, int count) {
    emulator::tma_reduce_add(to, shared_address(from), count);
}

DEVICE_FN void tma_store_3d(const void *map, int x, int y, int z, uint32_t from) {
    emulator::tma_store_box(map, {x, y, z}, from, false);
}

DEVICE_FN void tma_reduce_add_3d(const void *map, int x, int y, int z, uint32_t from) {
    emulator::tma_store_box(map, {x, y, z}, from, true);
}

DEVICE_FN void tma_commit_group() { emulator::tma_commit_group(); }
template <int PENDING = 0> DEVICE_FN void tma_wait_group_read() {
    emulator::tma_wait_group(PENDING, false);
}
DEVICE_FN void tma_wait_group() { emulator::tma_wait_group(0, true); }
