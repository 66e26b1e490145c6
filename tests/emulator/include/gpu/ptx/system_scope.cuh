/* Stands in for kernels/gpu/ptx/system_scope.cuh. Each rank is a process with an emulator of
 * its own, and peer memory is memory that the processes share. */
#pragma once

#include <sched.h>
#include <stdio.h>
#include <time.h>

#include "gpu/vendor.h"

DEVICE_FN void store_release(uint64_t *at, uint64_t value) {
    emulator::yield();
    __atomic_store_n(at, value, __ATOMIC_RELEASE);
}

DEVICE_FN uint64_t load_acquire(const uint64_t *at) {
    return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

/* It is polled, so it lets other warps and other ranks run. */
DEVICE_FN uint64_t load_relaxed(const uint64_t *at) {
    emulator::yield();
    sched_yield();
    return __atomic_load_n(at, __ATOMIC_RELAXED);
}

DEVICE_FN uint64_t nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

[[noreturn]] DEVICE_FN void stop_kernel() {
    fflush(stdout);
    emulator::fault("the kernel trapped");
}
