/* What HIP and clang's AMD target add to builtins.h. The product's own HIP code runs on these. */
#pragma once

#include <sched.h>
#include <stdio.h>
#include <time.h>

#include "../mfma.h"
#include "builtins.h"

/* ---- Arithmetic ---- */

/* Rounds to nearest even, and keeps a NaN. */
struct emulated_bf16 {
    uint16_t bits;

    explicit emulated_bf16(float value) {
        const uint32_t wide = __float_as_uint(value);
        bits = isnan(value) ? wide >> 16 | 0x40 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
};
#define __bf16 emulated_bf16

/* These instructions take and give no subnormals. */
inline float __builtin_amdgcn_exp2f(float x) { return flushed_exp2(x); }
inline float __builtin_amdgcn_logf(float x) { return log2f(flushed(x)); }
inline float __builtin_amdgcn_rcpf(float x) { return flushed(1 / flushed(x)); }

/* ---- Warps. The emulator wants all 64 lanes at each of these, which is stricter than a GPU. ----
 */

inline uint64_t __ballot(int flag) { return emulator::ballot(emulator::ALL_LANES, flag); }
inline int __any(int flag) { return __ballot(flag) != 0; }

inline int __builtin_amdgcn_readfirstlane(int value) {
    return (int)emulator::shuffle(emulator::ALL_LANES, value, 0);
}

inline float __shfl_xor(float value, int mask) {
    const int lane = (int)threadIdx.x % 64, source = (lane ^ mask) < 64 ? lane ^ mask : lane;
    return __uint_as_float(emulator::shuffle(emulator::ALL_LANES, __float_as_uint(value), source));
}

/* ---- Other ranks, which are processes that share memory ---- */

#define __HIP_MEMORY_SCOPE_SYSTEM 5

inline void __hip_atomic_store(uint64_t *at, uint64_t value, int order, int) {
    emulator::yield();
    __atomic_store_n(at, value, order);
}

/* It is polled, so it lets other warps and other ranks run. */
inline uint64_t __hip_atomic_load(const uint64_t *at, int order, int) {
    emulator::yield();
    sched_yield();
    return __atomic_load_n(at, order);
}

/* At 100 MHz. */
inline uint64_t __builtin_amdgcn_s_memrealtime() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 100000000ull + now.tv_nsec / 10;
}

#define __builtin_trap() ((void)fflush(stdout), emulator::fault("the kernel trapped"))
