/* A thread's own accesses to global memory, and their order against other blocks and kernels. */
#pragma once

#include "gpu/vendor.h"

#ifdef __HIPCC__

DEVICE_FN uint4 load_once(const uint4 *from) { return *from; }
DEVICE_FN void prefetch_to_l2(const void *) {}
DEVICE_FN void prefetch_bulk_to_l2(const void *, uint32_t) {}
DEVICE_FN void pdl_wait() {}
DEVICE_FN void pdl_launch_dependents() {}
DEVICE_FN void cp_async_wait_all() {}

enum { ATOMIC_FLOATS = 1 };
DEVICE_FN void red_add(float *to, const float *values) { atomicAdd(to, *values); }

#else

/* ---- Caches ---- */

/* Tells the caches that nothing will read it again. */
DEVICE_FN uint4 load_once(const uint4 *from) { return __ldcs(from); }

DEVICE_FN void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Both are multiples of 16. */
DEVICE_FN void prefetch_bulk_to_l2(const void *address, uint32_t bytes) {
#if PTX_ARCH >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/* ---- Programmatic dependent launch (PDL); see gpu_launch's `pdl` ---- */

DEVICE_FN void pdl_wait() {
#if PTX_ARCH >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE_FN void pdl_launch_dependents() {
#if PTX_ARCH >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* ---- Asynchronous copies to shared memory ---- */

/* Starts a copy of 16 aligned bytes, of which only the first `bytes` are read; the rest are 0. */
DEVICE_FN void cp_async_16(uint32_t to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
}

/* The same for all of BYTES, which is 4 or 16, or none. L2 fetches the 256 bytes around them. */
template <int BYTES> DEVICE_FN void cp_async_if(bool wanted, uint32_t to, const void *from) {
#define CP_ASYNC_IF(caches)                                                                        \
    asm volatile("{ .reg .pred zeros; setp.eq.u32 zeros, %0, 0; cp.async." caches                  \
                 ".shared.global.L2::256B [%1], [%2], %3, zeros; }" ::"r"((int)wanted),            \
                 "r"(to), "l"(from), "n"(BYTES)                                                    \
                 : "memory")
    if constexpr (BYTES == 16) CP_ASYNC_IF("cg");
    if constexpr (BYTES != 16) CP_ASYNC_IF("ca");
}

DEVICE_FN void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/* ---- Stores and reductions ---- */

/* A predicated store. Under a branch, the loads that feed several would run one by one. */
DEVICE_FN void store_if(bool wanted, void *to, uint4 value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            (int)wanted),
        "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

DEVICE_FN void store_if(bool wanted, float2 *to, float2 value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
            (int)wanted),
        "l"(to), "f"(value.x), "f"(value.y));
}

DEVICE_FN void store_if(bool wanted, float *to, float value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"((int)wanted),
        "l"(to), "f"(value));
}

/* A predicated atomic addition in global memory. */
DEVICE_FN void red_add_if(bool wanted, float *to, float value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(
                     (int)wanted),
                 "l"(to), "f"(value));
}

/* Adds ATOMIC_FLOATS neighbouring floats in global memory, which are aligned to their size. */
#if PTX_ARCH >= 900
enum { ATOMIC_FLOATS = 4 };
DEVICE_FN void red_add(float *to, const float *values) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
}
#else
enum { ATOMIC_FLOATS = 1 };
DEVICE_FN void red_add(float *to, const float *values) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(*values) : "memory");
}
#endif

/* ---- Counters that blocks share ---- */

/* Later loads see what was written before the counter got this value. */
DEVICE_FN int ld_acquire(const int *counter) {
    int seen;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return seen;
}

/* Spins on ld_acquire. TFAN_BARRIER_DEADLINE acts as on mbarrier_wait. */
DEVICE_FN void wait_for_counter(const int *counter, int least) {
#ifdef TFAN_BARRIER_DEADLINE
    const long long deadline = clock64() + (1ll << 32);
#endif
    while (ld_acquire(counter) < least) {
#ifdef TFAN_BARRIER_DEADLINE
        if (clock64() > deadline) __trap();
#endif
    }
}

DEVICE_FN void red_release_increment(int *counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/* ---- Words that blocks pass to each other. They order no other memory. ---- */

DEVICE_FN void st_relaxed(uint4 *to, uint4 words) {
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

/* Spins until none of them is 0. */
DEVICE_FN uint4 wait_for_words(const uint4 *from) {
    uint4 words;
    do {
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(from)
                     : "memory");
    } while (!words.x || !words.y || !words.z || !words.w);
    return words;
}

#endif
