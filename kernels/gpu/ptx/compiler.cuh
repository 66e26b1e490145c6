/* Assembly that emits next to nothing, and steers NVIDIA's compiler. */
#pragma once

#include "gpu/vendor.h"

#if PTX_ARCH

/* Hides from the optimiser where a value came from. */
DEVICE_FN void make_opaque(uint32_t *value) { asm volatile("" : "+r"(*value)); }

/* The same address in global memory, worked out here rather than again in each use. */
DEVICE_FN void *opaque_address(void *address) {
    size_t bits = __cvta_generic_to_global(address);
    asm volatile("" : "+l"(bits));
    return __cvta_global_to_generic(bits);
}

/* What is computed from these two is not hoisted out of loops, where it would hold on to registers.
 */
DEVICE_FN unsigned opaque_thread_index() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

DEVICE_FN int opaque_lane_index() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane & (LANES - 1);
}

/* Keeps the compiler from holding in registers what has been stored. */
DEVICE_FN void compiler_fence() { asm volatile("" ::: "memory"); }

/* ptxas moves few instructions across a branch. It must not be able to tell that this is not taken.
 */
DEVICE_FN void end_basic_block(bool never) {
    if (never) __trap();
}

/* Keeps the compiler from moving uses of these registers across a neighbouring fence or wait. */
template <int COUNT> DEVICE_FN void fence_registers(float (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT> DEVICE_FN void fence_registers(uint32_t (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

#else

DEVICE_FN void make_opaque(uint32_t *) {}
DEVICE_FN void *opaque_address(void *address) { return address; }
DEVICE_FN unsigned opaque_thread_index() { return threadIdx.x; }
DEVICE_FN int opaque_lane_index() { return lane_index(); }
DEVICE_FN void compiler_fence() {}
DEVICE_FN void end_basic_block(bool) {}
template <typename Register, int COUNT> DEVICE_FN void fence_registers(Register (&)[COUNT]) {}

#endif

/* uniform(), but no earlier than here, where a load that gave the value has had time to end. */
DEVICE_FN int late_uniform(int value) {
    uint32_t held[1] = {(uint32_t)value};
    fence_registers(held);
    return uniform((int)held[0]);
}
