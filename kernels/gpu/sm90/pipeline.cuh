/* How the parts of a warp-specialised kernel wait for each other: a pipeline of shared-memory
 * stages between a producer and its consumer warps, and semaphores between blocks. */
#pragma once

#include "gpu/ptx/memory.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp.cuh"

/* ---- Pipelines ---- */

template <int STAGES> struct pipeline {
    mbarrier full[STAGES], empty[STAGES];
};

typedef struct {
    int stage;
    uint32_t phase; /* of the stage's barriers; it flips each time the stages wrap round */
} pipeline_state;

template <int STAGES>
DEVICE_FN pipeline_state pipeline_next(const pipeline<STAGES> *, pipeline_state at) {
    const bool wraps = at.stage == STAGES - 1;
    return {wraps ? 0 : at.stage + 1, at.phase ^ wraps};
}

template <int STAGES>
DEVICE_FN pipeline_state pipeline_previous(const pipeline<STAGES> *, pipeline_state at) {
    const bool wraps = at.stage == 0;
    return {wraps ? STAGES - 1 : at.stage - 1, at.phase ^ wraps};
}

/* Counts are of arrivals. */
template <int STAGES>
DEVICE_FN void pipeline_init(pipeline<STAGES> *p, int consumers, int producers = 1) {
    for (int stage = 0; stage < STAGES; stage++) {
        mbarrier_init(&p->full[stage], producers);
        mbarrier_init(&p->empty[stage], consumers);
    }
}

template <int STAGES> DEVICE_FN void pipeline_wait_empty(pipeline<STAGES> *p, pipeline_state at) {
    mbarrier_wait(&p->empty[at.stage], at.phase ^ 1);
}

template <int STAGES> DEVICE_FN void pipeline_wait_full(pipeline<STAGES> *p, pipeline_state at) {
    mbarrier_wait(&p->full[at.stage], at.phase);
}

/* Waits until the consumers have released what was put at `at`. */
template <int STAGES>
DEVICE_FN void pipeline_wait_released(pipeline<STAGES> *p, pipeline_state at) {
    mbarrier_wait(&p->empty[at.stage], at.phase);
}

/* Each consumer warp calls this once all its lanes are done with the stage. */
template <int STAGES> DEVICE_FN void pipeline_release(pipeline<STAGES> *p, pipeline_state at) {
    mbarrier_arrive_warp(&p->empty[at.stage]);
}

/* ---- Semaphores: counters in global memory that order the TMA reductions of blocks ---- */

/* Waits until `counter` reaches `least`. Reductions that this thread starts afterwards come after
 * those of the threads that raised it. */
DEVICE_FN void semaphore_wait(const int *counter, int least) {
    wait_for_counter(counter, least);
    fence_proxy_async_global();
}

/* Waits until this thread's reductions have landed, and adds 1 to `counter`. Without the release,
 * another block's reductions can overtake them all the same. */
DEVICE_FN void semaphore_post(int *counter) {
    tma_wait_group();
    fence_proxy_async_global();
    red_release_increment(counter);
}
