/* Counters in global memory that order the TMA reductions of different blocks. */
#pragma once

#include "gpu/ptx/memory.cuh"
#include "gpu/ptx/tma.cuh"

/* Waits until `counter` reaches `least`. Reductions that this thread starts afterwards come after
 * those of the threads that raised it. */
DEVICE_FN void semaphore_wait(const int *counter, int least) {
    wait_for_counter(counter, least);
    fence_proxy_async_global();
}

/* Waits until this thread's reductions have landed, and adds 1 to `counter`. */
DEVICE_FN void semaphore_post(int *counter) {
    tma_wait_group();
    fence_proxy_async_global();
    red_release_increment(counter);
}
