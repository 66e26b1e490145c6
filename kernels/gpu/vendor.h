/* What differs between CUDA and HIP. Kernels that serve both include this and name neither.
 *
 * All inline assembly is in ptx/, an instruction to a function, where a `uint32_t` address is one
 * in shared memory. Of those headers, HIP can include compiler, convert, math, memory, packed and
 * system_scope; mfma is for HIP alone. */
#pragma once

#include "shared/common.h"

#define DEVICE_FN static __device__ __forceinline__

#ifdef __HIPCC__

#define PTX_ARCH 0
#define KERNEL_ARGS(type) const type
enum { LANES = 64, ASSURED_SHARED_BYTES = 64 << 10 };

DEVICE_FN float shuffle_xor(float value, int mask) { return __shfl_xor(value, mask); }
DEVICE_FN bool any_lane(bool flag) { return __any(flag); }
DEVICE_FN int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

typedef uint64_t lane_set;
DEVICE_FN lane_set lanes_with(bool flag) { return __ballot(flag); }
DEVICE_FN int count_lanes(lane_set lanes) { return __builtin_popcountll(lanes); }

/* HIP's own is a plain product, which the compiler may fuse into a sum. */
DEVICE_FN float unfused_product(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
}
#define __fmul_rn unfused_product

#else

#ifdef __CUDA_ARCH__
#define PTX_ARCH __CUDA_ARCH__
#else
#define PTX_ARCH 800 /* the host's pass, which only parses kernels */
#endif

#define HAS_LDMATRIX 1
#if PTX_ARCH >= 900
#define HAS_CLUSTERS 1
#endif

#define KERNEL_ARGS(type) const __grid_constant__ type
/* A block can have that much shared memory on all the vendor's GPUs. */
enum { LANES = 32, ASSURED_SHARED_BYTES = 99 << 10 };

DEVICE_FN float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE_FN bool any_lane(bool flag) { return __any_sync(~0u, flag); }

typedef uint32_t lane_set; /* a bit for each lane */
DEVICE_FN lane_set lanes_with(bool flag) { return __ballot_sync(~0u, flag); }
DEVICE_FN int count_lanes(lane_set lanes) { return __popc(lanes); }

/* The warp's copy of lane 0's value, which the compiler then knows to be uniform. */
DEVICE_FN int uniform(int value) { return __shfl_sync(~0u, value, 0); }

DEVICE_FN uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

#endif

DEVICE_FN int lane_index() { return (int)threadIdx.x % LANES; }
DEVICE_FN int warp_index() { return (int)threadIdx.x / LANES; }

/* The launch's `shared_bytes`. */
DEVICE_FN uint8_t *block_shared_memory() {
    extern __shared__ __attribute__((aligned(1024))) uint8_t shared_bytes[];
    return shared_bytes;
}
