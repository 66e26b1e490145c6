/* Stands in for kernels/gpu/ptx/tma.cuh, which says what these do. */
#pragma once

#include "gpu/ptx/mbarrier.cuh"

enum : uint64_t { EVICT_NORMAL, EVICT_FIRST };

DEVICE_FN void fence_proxy_async() { emulator::proxy_fence(); }
DEVICE_FN void fence_proxy_async_global() {}
DEVICE_FN void prefetch_tensor_map(const void *) {}

DEVICE_FN void tma_load_4d(uint32_t to, const void *map, int column, int row, int head, int batch,
                           mbarrier *done, uint64_t) {
    emulator::load_box(to, map, column, row, head, batch, shared_address(done));
}

DEVICE_FN void tma_prefetch_4d(const void *map, int column, int, int, int) {
    emulator::check_box(map, column);
}

DEVICE_FN void tma_load_1d(void *to, const void *from, int bytes, mbarrier *done) {
    emulator::load_bytes(shared_address(to), from, bytes, shared_address(done));
}

DEVICE_FN void tma_reduce_add(float *to, const void *from, int count) {
    emulator::add_floats(to, shared_address(from), count);
}

DEVICE_FN void tma_commit_group() { emulator::commit_additions(); }
DEVICE_FN void tma_wait_group_read() { emulator::wait_for_additions(false); }
DEVICE_FN void tma_wait_group() { emulator::wait_for_additions(true); }
