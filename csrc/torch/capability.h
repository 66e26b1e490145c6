// Which GPU a tensor is on, from the CUDA or HIP runtime that torch has loaded.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>

#include "glue.h"

extern "C" {
__attribute__((weak, visibility("default"))) int cudaDeviceGetAttribute(int *value, int attribute,
                                                                        int gpu);
__attribute__((weak, visibility("default"))) int hipDeviceComputeCapability(int *major, int *minor,
                                                                            int gpu);
}

namespace turbofan {

inline bool is_on_amd(const Tensor &t) {
    return t.is_cuda() && at::detail::getCUDAHooks().hasROCM();
}

// 10 * major + minor: 90 for sm_90, and 94 for gfx942.
inline int capability_of(const Tensor &t) {
    constexpr int COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76;
    const int gpu = static_cast<uint8_t>(t.get_device());
    int major = 0, minor = 0;
    const bool is_known =
        is_on_amd(t) ? hipDeviceComputeCapability != nullptr &&
                           hipDeviceComputeCapability(&major, &minor, gpu) == 0
                     : cudaDeviceGetAttribute != nullptr &&
                           cudaDeviceGetAttribute(&major, COMPUTE_CAPABILITY_MAJOR, gpu) == 0 &&
                           cudaDeviceGetAttribute(&minor, COMPUTE_CAPABILITY_MINOR, gpu) == 0;
    TORCH_CHECK(is_known, "the GPU runtime could not give the compute capability of ", t.device());
    return 10 * major + minor;
}

// The E4M3 or E5M2 of the tensor's device.
inline at::ScalarType fp8_dtype(const Tensor &t, bool e5m2) {
    if (is_on_amd(t) && capability_of(t) == 94)
        return e5m2 ? at::kFloat8_e5m2fnuz : at::kFloat8_e4m3fnuz;
    return e5m2 ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
}

} // namespace turbofan
