#include "capability.h"

#include <atomic>

#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

extern "C" {
__attribute__((weak, visibility("default"))) int cudaDeviceGetAttribute(int *value, int attribute,
                                                                        int gpu);
__attribute__((weak, visibility("default"))) int hipDeviceComputeCapability(int *major, int *minor,
                                                                            int gpu);
}

namespace turbofan {
namespace {

int ask_capability(Vendor vendor, int gpu) {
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

// Lets tests ask what another GPU would get, and run that choice on the device that they have.
void begin_stand_in(bool is_amd, int64_t capability, int64_t cuda_version, int64_t cudnn_version) {
    stand_in_gpu = {
        {is_amd ? Vendor::AMD : Vendor::NVIDIA, static_cast<int>(capability), cuda_version},
        cudnn_version};
}

void end_stand_in() { stand_in_gpu.reset(); }

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def(
        "_begin_stand_in(bool is_amd, int capability, int cuda_version, int cudnn_version) -> ()",
        TORCH_FN(begin_stand_in));
    library.def("_end_stand_in() -> ()", TORCH_FN(end_stand_in));
}

} // namespace

Vendor vendor_of(const Tensor &t) {
    if (stand_in_gpu) return stand_in_gpu->gpu.vendor;
    if (!t.is_cuda()) return Vendor::NONE;
    return at::detail::getCUDAHooks().hasROCM() ? Vendor::AMD : Vendor::NVIDIA;
}

Gpu gpu_of(const Tensor &t) {
    if (stand_in_gpu) return stand_in_gpu->gpu;
    const Vendor vendor = vendor_of(t);
    if (vendor == Vendor::NONE) return {};
    static std::array<std::atomic<int>, 256> capabilities;
    const auto gpu = static_cast<uint8_t>(t.get_device());
    if (capabilities[gpu] == 0) capabilities[gpu] = ask_capability(vendor, gpu);
    return {vendor, capabilities[gpu],
            vendor == Vendor::NVIDIA ? at::detail::getCUDAHooks().versionCUDART() : 0};
}

at::ScalarType fp8_dtype(const Tensor &t, bool e5m2) {
    if (vendor_of(t) == Vendor::AMD && gpu_of(t).capability == 94)
        return e5m2 ? at::kFloat8_e5m2fnuz : at::kFloat8_e4m3fnuz;
    return e5m2 ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
}

} // namespace turbofan
