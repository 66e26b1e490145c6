/* What differs between CUDA and HIP. Kernels that serve both include this and name neither. */
#pragma once

#include "shared/common.h"

#define DEVICE_FN static __device__ __forceinline__

#ifdef __HIPCC__

#define KERNEL_ARGS(type) const type
enum { LANES = 64, ASSURED_SHARED_BYTES = 64 << 10 };

DEVICE_FN float shuffle_xor(float value, int mask) { return __shfl_xor(value, mask); }
DEVICE_FN bool any_lane(bool flag) { return __any(flag); }
DEVICE_FN int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

/* Rounds two floats to 16 bits each; `low` takes the lower address. */
template <tfan_dtype T> DEVICE_FN uint32_t pack_pair(float low, float high) {
    if (T == TFAN_BF16)
        return __builtin_bit_cast(uint16_t, (__bf16)low) |
               (uint32_t)__builtin_bit_cast(uint16_t, (__bf16)high) << 16;
    return __builtin_bit_cast(uint16_t, (_Float16)low) |
           (uint32_t)__builtin_bit_cast(uint16_t, (_Float16)high) << 16;
}

DEVICE_FN float widen_f16(uint16_t bits) { return (float)__builtin_bit_cast(_Float16, bits); }

DEVICE_FN float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

DEVICE_FN float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

DEVICE_FN float fast_tanh(float x) { return tanhf(x); }
DEVICE_FN float fast_log2(float x) { return __builtin_amdgcn_logf(x); }

/* HIP's own is a plain product, which the compiler may fuse into a sum. */
DEVICE_FN float unfused_product(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
}
#define __fmul_rn unfused_product

DEVICE_FN uint4 load_once(const uint4 *from) { return *from; }

DEVICE_FN void forget_origin(uint32_t *) {}
DEVICE_FN void *settled(void *address) { return address; }
DEVICE_FN void prefetch_to_l2(const void *) {}
DEVICE_FN void prefetch_span_to_l2(const void *, uint32_t) {}
DEVICE_FN void pdl_wait() {}
DEVICE_FN void pdl_launch_dependents() {}

#else

#define KERNEL_ARGS(type) const __grid_constant__ type
/* A block can have that much shared memory on all the vendor's GPUs. */
enum { LANES = 32, ASSURED_SHARED_BYTES = 99 << 10 };

#if __CUDA_ARCH__ >= 900
#define HAS_CLUSTERS 1
#endif

DEVICE_FN float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE_FN bool any_lane(bool flag) { return __any_sync(~0u, flag); }

/* The warp's copy of lane 0's value, which the compiler then knows to be uniform. */
DEVICE_FN int uniform(int value) { return __shfl_sync(~0u, value, 0); }

/* Rounds two floats to 16 bits each; `low` takes the lower address. */
template <tfan_dtype T> DEVICE_FN uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    if (T == TFAN_BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    if (T != TFAN_BF16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE_FN float widen_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

/* Results below 2^-126 become 0. */
DEVICE_FN float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* For x from 2^-126 to 2^126. */
DEVICE_FN float fast_reciprocal(float x) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
    return reciprocal;
}

/* Within 2^-11 of the result. */
DEVICE_FN float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Takes a subnormal for 0. */
DEVICE_FN float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE_FN uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Tells the caches that nothing will read it again. */
DEVICE_FN uint4 load_once(const uint4 *from) { return __ldcs(from); }

/* Hides from the optimiser where a value came from. */
DEVICE_FN void forget_origin(uint32_t *value) { asm volatile("" : "+r"(*value)); }

/* The same address in global memory, worked out here rather than again in each use. */
DEVICE_FN void *settled(void *address) {
    size_t bits = __cvta_generic_to_global(address);
    asm volatile("" : "+l"(bits));
    return __cvta_global_to_generic(bits);
}

DEVICE_FN void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Both are multiples of 16. */
DEVICE_FN void prefetch_span_to_l2(const void *address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/* See gpu_launch's `pdl`. */
DEVICE_FN void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE_FN void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif

/* The launch's `shared_bytes`. */
DEVICE_FN uint8_t *block_shared_memory() {
    extern __shared__ __attribute__((aligned(1024))) uint8_t shared_bytes[];
    return shared_bytes;
}

template <tfan_dtype T> DEVICE_FN float low_of_pair(uint32_t pair) {
    return T == TFAN_BF16 ? __uint_as_float(pair << 16) : widen_f16((uint16_t)pair);
}

template <tfan_dtype T> DEVICE_FN float high_of_pair(uint32_t pair) {
    return T == TFAN_BF16 ? __uint_as_float(pair & 0xFFFF0000u) : widen_f16((uint16_t)(pair >> 16));
}
