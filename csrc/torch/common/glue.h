// What every operator family needs between ATen and the C API.
#pragma once

#include <memory>

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>

#include "checks.h"

// In torch's GPU library, which a CPU-only torch does not have.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void **stream);

namespace turbofan {

inline tfan_dtype dtype_of(const Tensor &t) {
    const at::ScalarType type = t.scalar_type();
    return type == at::kBFloat16 ? TFAN_BF16 : type == at::kHalf ? TFAN_F16 : TFAN_F32;
}

// Null for an absent or empty tensor.
inline void *data_of(const Tensor &t) {
    return t.defined() ? const_cast<void *>(t.const_data_ptr()) : nullptr;
}

inline Tensor empty_like_shape(const Tensor &t, at::ScalarType type) {
    return at::empty_symint(t.sym_sizes(), t.options().dtype(type));
}

inline Tensor empty_like_shape(const Tensor &t) { return empty_like_shape(t, t.scalar_type()); }

// Whether TURBOFAN_DEBUG asks for the checks that wait for the device.
inline bool is_debugging() {
    const char *variable = std::getenv("TURBOFAN_DEBUG");
    return variable != nullptr && *variable != '\0' && std::string_view(variable) != "0";
}

inline void run_workers(int64_t workers, tfan_worker_fn work, void *job) {
    TORCH_CHECK(torch_parallel_for(0, workers, 1, work, job) == AOTI_TORCH_SUCCESS,
                "torch could not start its threads");
}

// malloc maps a block of 32 MB or more anew each time. In small pages, faulting it in can take a
// fifth as long as the attention that uses it. The advice may be refused, which costs only that.
inline void ask_for_huge_pages(void *memory, size_t bytes) {
    constexpr size_t huge_page = size_t{1} << 21;
    if (bytes >= 16 * huge_page && std::align(huge_page, huge_page, memory, bytes))
        madvise(memory, bytes - bytes % huge_page, MADV_HUGEPAGE);
}

// For the length of one call: the tensor's device, with torch's current stream or its threads.
struct Call {
    c10::DeviceGuard guard;
    tfan_device device{};
    Tensor scratch;

    explicit Call(const Tensor &t) : guard(t.device()) {
        if (t.is_cpu()) {
            uint32_t threads = 1;
            torch_get_num_threads(&threads);
            device.threads = static_cast<int>(threads);
            device.run_workers = run_workers;
            return;
        }
        device.kind = TFAN_GPU;
        device.gpu = static_cast<uint8_t>(t.get_device());
        TORCH_CHECK_NOT_IMPLEMENTED(aoti_torch_get_current_cuda_stream != nullptr,
                                    "turbofan cannot find the GPU streams of this build of torch");
        TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.gpu, &device.stream) ==
                        AOTI_TORCH_SUCCESS,
                    "torch could not name its current stream");
    }

    tfan_workspace workspace(size_t bytes) {
        if (bytes > 0)
            scratch = at::empty({static_cast<int64_t>(bytes)},
                                at::TensorOptions(at::kByte).device(guard.current_device()));
        if (device.kind != TFAN_GPU) ask_for_huge_pages(data_of(scratch), bytes);
        return {data_of(scratch), bytes};
    }
};

// An entry point and its query of the workspace, on the device of `t`.
template <auto Query, auto Run, typename Params> void call_c(const Params &p, const Tensor &t) {
    Call call(t);
    size_t bytes = 0;
    raise_unless_ok(Query(&p, &call.device, &bytes));
    raise_unless_ok(Run(&p, &call.device, call.workspace(bytes)));
}

} // namespace turbofan
