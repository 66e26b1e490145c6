/* Stands in for kernels/gpu/ptx/cluster.cuh, which says what these do. */
#pragma once

#include "gpu/ptx/wgmma.cuh"

DEVICE_FN int rank_of_twin() { return (int)blockIdx.x % 2; }
DEVICE_FN void meet_twin() { emulator::meet_twin(); }

DEVICE_FN void arrive_at_twin(mbarrier *barrier) {
    emulator::arrive_at_twin(shared_address(barrier));
}

DEVICE_FN void warp_arrive_at_twin(mbarrier *barrier) {
    if (elected_lane()) arrive_at_twin(barrier);
}

DEVICE_FN void copy_to_twin(void *to, const void *from, int bytes, mbarrier *done) {
    emulator::copy_to_twin(shared_address(to), shared_address(from), bytes, shared_address(done));
}
