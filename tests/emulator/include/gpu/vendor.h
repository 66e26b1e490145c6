/* Stands in for kernels/gpu/vendor.h, which says what these do. */
#pragma once

#include "cuda_builtins.h"
#include "shared/common.h"

#define PTX_ARCH 0 /* runs the plain C that stands beside an instruction */
#define HAS_LDMATRIX 1

#define DEVICE_FN static inline
/* By reference, so that every kernel can be called with a pointer whatever its struct's size. */
#define KERNEL_ARGS(type) const type &

enum { LANES = 32, ASSURED_SHARED_BYTES = 99 << 10 };

DEVICE_FN float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE_FN int uniform(int value) { return __shfl_sync(~0u, value, 0); }
DEVICE_FN bool any_lane(bool flag) { return __any_sync(~0u, flag); }

using lane_set = uint32_t;
DEVICE_FN lane_set lanes_with(bool flag) { return __ballot_sync(~0u, flag); }
DEVICE_FN int count_lanes(lane_set lanes) { return __popc(lanes); }

DEVICE_FN int lane_index() { return (int)threadIdx.x % LANES; }
DEVICE_FN int warp_index() { return (int)threadIdx.x / LANES; }

DEVICE_FN uint32_t shared_address(const void *pointer) { return emulator::shared_address(pointer); }
DEVICE_FN uint8_t *block_shared_memory() { return emulator::dynamic_shared_memory(); }
