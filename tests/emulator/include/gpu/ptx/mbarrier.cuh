/* Stands in for kernels/gpu/ptx/mbarrier.cuh, which says what these do. */
#pragma once

#include "gpu/vendor.h"

typedef uint64_t mbarrier;

DEVICE_FN void mbarrier_init(mbarrier *barrier, int arrivals) {
    emulator::mbarrier_init(shared_address(barrier), arrivals);
}

DEVICE_FN void mbarrier_init_fence() {}

DEVICE_FN void mbarrier_arrive_expect_tx(mbarrier *barrier, int bytes) {
    emulator::mbarrier_arrive(shared_address(barrier), bytes);
}

DEVICE_FN void mbarrier_arrive(mbarrier *barrier) { mbarrier_arrive_expect_tx(barrier, 0); }

DEVICE_FN void mbarrier_arrive_after_copies(mbarrier *barrier) {
    emulator::arrive_after_copies(shared_address(barrier));
}

enum { WARP_ARRIVALS = 1 };

DEVICE_FN void mbarrier_arrive_warp(mbarrier *barrier) {
    emulator::mbarrier_arrive_warp(shared_address(barrier));
}

DEVICE_FN void mbarrier_wait(mbarrier *barrier, uint32_t parity) {
    emulator::mbarrier_wait(shared_address(barrier), parity);
}
