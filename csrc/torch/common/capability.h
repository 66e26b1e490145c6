// Which GPU a tensor is on, from the CUDA or HIP runtime that torch has loaded. Back ends, GEMMs
// and FP8 types are chosen from these facts alone.
#pragma once

#include <atomic>

#include <ATen/detail/CUDAHooksInterface.h>

#include "glue.h"

extern "C" {
__attribute__((weak, visibility("default"))) int cudaDeviceGetAttribute(int *value, int attribute,
                                                                        int gpu);
__attribute__((weak, visibility("default"))) int hipDeviceComputeCapability(int *major, int *minor,
                                                                            int gpu);
}

namespace turbofan {

enum class Vendor : uint8_t { NONE, NVIDIA, AMD };

struct Gpu {
    Vendor vendor = Vendor::NONE;
    int capability = 0;       // 10 * major + minor: 90 for sm_90, and 94 for gfx942
    int64_t cuda_version = 0; // 12090 for 12.9

    [[nodiscard]] int generation() const { return capability / 10; }
};

// While a test has set this, every tensor counts as being on its GPU. Only choices follow it:
// kernels are still those of the real device.
struct StandIn {
    Gpu gpu;
    int64_t cudnn_version;
};
inline std::optional<StandIn> stand_in_gpu;

inline Vendor vendor_of(const Tensor &t) {
    if (stand_in_gpu) return stand_in_gpu->gpu.vendor;
    if (!t.is_cuda()) return Vendor::NONE;
    return at::detail::getCUDAHooks().hasROCM() ? Vendor::AMD : Vendor::NVIDIA;
}

inline int ask_capability(Vendor vendor, int gpu) {
    constexpr int COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76;
    int major = 0, minor = 0;
    const bool is_known =
        vendor == Vendor::AMD
            ? hipDeviceComputeCapability != nullptr &&
                  hipDeviceComputeCapability(&major, &minor, gpu) == 0
            : cudaDeviceGetAttribute != nullptr &&
                  cudaDeviceGetAttribute(&major, COMPUTE_CAPABILITY_MAJOR, gpu) == 0 &&
                  cudaDeviceGetAttribute(&minor, COMPUTE_CAPABILITY_MINOR, gpu) == 0;
    TORCH_CHECK(is_known, "the GPU runtime could not give the compute capability of cuda:", gpu);
    return 10 * major + minor;
}

inline Gpu gpu_of(const Tensor &t) {
    if (stand_in_gpu) return stand_in_gpu->gpu;
    const Vendor vendor = vendor_of(t);
    if (vendor == Vendor::NONE) return {};
    static std::array<std::atomic<int>, 256> capabilities;
    const auto gpu = static_cast<uint8_t>(t.get_device());
    if (capabilities[gpu] == 0) capabilities[gpu] = ask_capability(vendor, gpu);
    return {vendor, capabilities[gpu],
            vendor == Vendor::NVIDIA ? at::detail::getCUDAHooks().versionCUDART() : 0};
}

// The E4M3 or E5M2 of the tensor's device. A fake tensor on an NVIDIA GPU needs no real one.
inline at::ScalarType fp8_dtype(const Tensor &t, bool e5m2) {
    if (vendor_of(t) == Vendor::AMD && gpu_of(t).capability == 94)
        return e5m2 ? at::kFloat8_e5m2fnuz : at::kFloat8_e4m3fnuz;
    return e5m2 ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
}

} // namespace turbofan
