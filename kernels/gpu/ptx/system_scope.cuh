/* Accesses that order memory between GPUs, and what a wait for another GPU needs. */
#pragma once

#include <stdio.h>

#include "gpu/vendor.h"

#ifdef __HIPCC__

DEVICE_FN void store_release(uint64_t *at, uint64_t value) {
    __hip_atomic_store(at, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}

DEVICE_FN uint64_t load_relaxed(const uint64_t *at) {
    return __hip_atomic_load(at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

DEVICE_FN uint64_t load_acquire(const uint64_t *at) {
    return __hip_atomic_load(at, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

/* The counter runs at 100 MHz. */
DEVICE_FN uint64_t nanoseconds() { return 10 * __builtin_amdgcn_s_memrealtime(); }

[[noreturn]] DEVICE_FN void stop_kernel() { __builtin_trap(); }

#else

DEVICE_FN void store_release(uint64_t *at, uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

DEVICE_FN uint64_t load_relaxed(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

DEVICE_FN uint64_t load_acquire(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

DEVICE_FN uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

[[noreturn]] DEVICE_FN void stop_kernel() {
    __trap();
    __builtin_unreachable();
}

#endif
