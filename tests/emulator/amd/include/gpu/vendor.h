/* kernels/gpu/vendor.h itself, less what host C++ cannot express. */
#pragma once

#define block_shared_memory declared_shared_memory
#include_next "gpu/vendor.h"
#undef block_shared_memory

DEVICE_FN uint8_t *block_shared_memory() { return emulator::dynamic_shared_memory(); }

/* Its own relies on a pragma of clang's. */
#undef __fmul_rn

/* By reference, so that every kernel can be called with a pointer whatever its struct's size. */
#undef KERNEL_ARGS
#define KERNEL_ARGS(type) const type &
