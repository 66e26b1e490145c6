/* Sending floats to the other blocks of a cluster (NVIDIA sm_90 and later). */
#pragma once

#include "gpu/ptx/mbarrier.cuh"

/* Every thread of every block arrives once its block's barriers are set up, and waits before it
 * first sends. */
DEVICE_FN void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
DEVICE_FN void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE_FN uint32_t address_in_block(const void *local, int block) {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(remote)
        : "r"(shared_address(local)), "r"(block));
    return remote;
}

/* Writes `block`'s copy of `slot`, and counts 16 bytes on its copy of `delivered`. */
DEVICE_FN void send_to_block(int block, float4 *slot, float4 value, mbarrier *delivered) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in_block(slot, block)),
                 "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                 "r"(address_in_block(delivered, block))
                 : "memory");
}
