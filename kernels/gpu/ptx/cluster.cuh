/* The sm_90 instructions between the two blocks of a cluster, which are each other's twins. A
 * pointer into shared memory names the same place in either. */
#pragma once

#include "gpu/ptx/wgmma.cuh"

/* 0 or 1. */
DEVICE_FN int rank_of_twin() { return (int)blockIdx.x % 2; }

/* A barrier between all threads of both blocks that have not exited. */
DEVICE_FN void meet_twin() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE_FN uint32_t address_in_twin(const void *place) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(place)), "r"(1 - rank_of_twin()));
    return address;
}

DEVICE_FN void arrive_at_twin(mbarrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_twin(barrier))
                 : "memory");
}

/* As warp_arrive. */
DEVICE_FN void warp_arrive_at_twin(mbarrier *barrier) {
    if (WARP_ARRIVALS > 1) return arrive_at_twin(barrier);
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0;"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(address_in_twin(barrier))
                 : "memory");
}

/* Starts a copy into the twin, which its barrier `done` counts in bytes. */
DEVICE_FN void copy_to_twin(void *to, const void *from, int bytes, mbarrier *done) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(address_in_twin(to)),
                 "r"(shared_address(from)), "r"(bytes), "r"(address_in_twin(done))
                 : "memory");
}
