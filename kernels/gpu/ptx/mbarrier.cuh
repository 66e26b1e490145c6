/* Shared-memory barriers that count arrivals and bytes (NVIDIA sm_90 and later). */
#pragma once

#include "gpu/vendor.h"

typedef uint64_t mbarrier;

DEVICE_FN void mbarrier_init(mbarrier *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

/* Goes between the inits and the block or cluster barrier that publishes them. */
DEVICE_FN void mbarrier_init_fence() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE_FN void mbarrier_arrive(mbarrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

/* One lane arrives for its warp. compute-sanitizer's racecheck does not see that this orders the
 * other lanes' accesses too, so it needs a build in which they all arrive. */
#ifdef TFAN_EVERY_LANE_ARRIVES
enum { WARP_ARRIVALS = LANES };
#else
enum { WARP_ARRIVALS = 1 };
#endif

/* Predicated, since after a branch the compiler may take the warp for divergent and move its loop
 * state out of uniform registers. */
DEVICE_FN void mbarrier_arrive_warp(mbarrier *barrier) {
    if (WARP_ARRIVALS > 1) return mbarrier_arrive(barrier);
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, ~0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_address(barrier))
        : "memory");
}

/* Arrives once all this thread's cp.async so far have ended. */
DEVICE_FN void mbarrier_arrive_after_copies(mbarrier *barrier) {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
        : "memory");
}

/* Arrives, and holds the phase open until asynchronous copies have delivered `bytes`. */
DEVICE_FN void mbarrier_arrive_expect_tx(mbarrier *barrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

/* Waits for the end of the phase with this parity. A new barrier counts as having ended parity 1.
 * With TFAN_BARRIER_DEADLINE, a wait of seconds traps instead of hanging the GPU. */
DEVICE_FN void mbarrier_wait(mbarrier *barrier, uint32_t parity) {
#ifdef TFAN_BARRIER_DEADLINE
    const long long deadline = clock64() + (1ll << 32);
    for (uint32_t done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(shared_address(barrier)), "r"(parity)
                     : "memory");
        if (!done && clock64() > deadline) __trap();
    }
#else
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "@!p bra again; }" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
#endif
}
