/* Adapts Debian's HIP 5.2 headers to clang 22, for tools/check_targets.py. A build against ROCm
 * does not use it. */
#pragma once

#define __AMDGCN_WAVEFRONT_SIZE 64
#define __llvm_amdgcn_rcp_f16(x) __builtin_amdgcn_rcph(x)
#define __llvm_amdgcn_rcp_2f16(x) __half2(hrcp(__low2half(x)), hrcp(__high2half(x)))

#include <hip/hip_runtime.h>

extern "C" __device__ inline void __atomic_work_item_fence(__cl_mem_fence_flags, __memory_order o,
                                                           __memory_scope s) {
    if (s != __memory_scope_work_group)
        __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
    else if (o == __memory_order_release)
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    else if (o == __memory_order_acquire)
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    else
        __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
}
