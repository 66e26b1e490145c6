/* What warp specialisation needs, on sm_90: elect, setmaxnreg, named barriers and sleep. */
#pragma once

#include "gpu/vendor.h"

/* True in one lane of the warp, always the same. */
DEVICE_FN bool elect_one() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

template <int REGISTERS> DEVICE_FN void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE_FN void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Barriers 1 to 15, between `threads` of the block's threads. */
DEVICE_FN void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE_FN void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int NANOSECONDS> DEVICE_FN void nanosleep() {
    asm volatile("nanosleep.u32 %0;" ::"n"(NANOSECONDS) : "memory");
}
