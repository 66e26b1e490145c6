/* Stands in for kernels/gpu/ptx/cluster.cuh, which says what these do. */
#pragma once

#include "gpu/ptx/mbarrier.cuh"

DEVICE_FN void cluster_sync() { emulator::cluster_sync(); }

DEVICE_FN void mbarrier_arrive_cluster(int block, mbarrier *barrier) {
    emulator::mbarrier_arrive_cluster(block, shared_address(barrier));
}

DEVICE_FN void mbarrier_arrive_warp_cluster(int block, mbarrier *barrier) {
    if (emulator::elect()) mbarrier_arrive_cluster(block, barrier);
}

DEVICE_FN void st_async(int block, float4 *to, float4 value, mbarrier *done) {
    emulator::st_async(block, shared_address(to), &value, shared_address(done));
}

DEVICE_FN void tma_copy_cluster(int block, void *to, const void *from, int bytes, mbarrier *done) {
    emulator::tma_copy_cluster(block, shared_address(to), shared_address(from), bytes,
                               shared_address(done));
}
