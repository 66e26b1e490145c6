/* sm_90's instructions between the blocks of a cluster: its barrier, and distributed shared memory.
 * A pointer into this block's shared memory names the same place in the block of rank `block`. */
#pragma once

#include "gpu/ptx/mbarrier.cuh"

/* A barrier between all threads of the cluster that have not exited. */
DEVICE_FN void cluster_sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* Its halves, for whole warps. The arrival orders no memory: see mbarrier_init_fence. */
DEVICE_FN void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
DEVICE_FN void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE_FN uint32_t mapa(const void *place, int block) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(place)), "r"(block));
    return address;
}

DEVICE_FN void mbarrier_arrive_cluster(int block, mbarrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(barrier, block))
                 : "memory");
}

/* As mbarrier_arrive_warp. */
DEVICE_FN void mbarrier_arrive_warp_cluster(int block, mbarrier *barrier) {
    if (WARP_ARRIVALS > 1) return mbarrier_arrive_cluster(block, barrier);
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0;"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(mapa(barrier, block))
                 : "memory");
}

/* These two start a write to `block`, which its barrier `done` counts in bytes. */
DEVICE_FN void st_async(int block, float4 *to, float4 value, mbarrier *done) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(mapa(to, block)),
                 "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(mapa(done, block))
                 : "memory");
}

DEVICE_FN void tma_copy_cluster(int block, void *to, const void *from, int bytes, mbarrier *done) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(mapa(to, block)),
                 "r"(shared_address(from)), "r"(bytes), "r"(mapa(done, block))
                 : "memory");
}
