// Which GPU a tensor is on, from the CUDA or HIP runtime that torch has loaded. Back ends, GEMMs
// and FP8 types are chosen from these facts alone.
#pragma once

#include "glue.h"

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

Vendor vendor_of(const Tensor &t);
Gpu gpu_of(const Tensor &t);

// The E4M3 or E5M2 of the tensor's device. A fake tensor on an NVIDIA GPU needs no real one.
at::ScalarType fp8_dtype(const Tensor &t, bool e5m2);

} // namespace turbofan
