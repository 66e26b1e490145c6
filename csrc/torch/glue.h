// What every operator family needs between ATen and the C API.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include "turbofan.h"

// In torch's GPU library, which a CPU-only torch does not have.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void **stream);

namespace turbofan {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<Tensor>;

// ---- Checks. These also run on fake tensors with symbolic sizes.

inline void check_on_device(const char *name, const Tensor &t, const char *first_name,
                            const Tensor &first) {
    TORCH_CHECK_TYPE(t.defined(), name, " is None; it must be a tensor");
    TORCH_CHECK_VALUE(t.device() == first.device(), name, " is on ", t.device(), "; it must be on ",
                      first.device(), ", like ", first_name);
}

inline std::string dtype_name(at::ScalarType type) {
    return "torch." + std::string(c10::getDtypeNames(type).first);
}

inline void check_floating(const char *name, const Tensor &t, const char *first_name,
                           const Tensor &first) {
    check_on_device(name, t, first_name, first);
    const at::ScalarType type = t.scalar_type();
    TORCH_CHECK_TYPE(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf, name, " is ",
                     dtype_name(type), "; it must be float32, bfloat16 or float16");
}

inline void check_same_dtype(const char *name, const Tensor &t, const char *like,
                             const Tensor &other) {
    check_on_device(name, t, like, other);
    TORCH_CHECK_TYPE(t.scalar_type() == other.scalar_type(), name, " is ",
                     dtype_name(t.scalar_type()), "; it must be ", dtype_name(other.scalar_type()),
                     ", like ", like);
}

inline void check_shape(const char *name, const Tensor &t, c10::SymIntArrayRef shape,
                        const char *reason) {
    bool same = t.dim() == static_cast<int64_t>(shape.size());
    for (int64_t i = 0; same && i < t.dim(); i++)
        same = t.sym_size(i).sym_eq(shape[i]).expect_true(__FILE__, __LINE__);
    TORCH_CHECK_VALUE(same, name, " has shape ", t.sym_sizes(), "; it must have ", shape, ", ",
                      reason);
}

inline void raise_unless_ok(const tfan_status &status) {
    const char *why = status.why;
    TORCH_CHECK_VALUE(status.code != TFAN_INVALID, why);
    TORCH_CHECK_TYPE(status.code != TFAN_INVALID_DTYPE, why);
    TORCH_CHECK_NOT_IMPLEMENTED(status.code != TFAN_UNSUPPORTED, why);
    TORCH_CHECK(status.code == TFAN_OK, why);
}

// ---- Tensors to params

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

inline void run_workers(int64_t workers, tfan_worker_fn work, void *job) {
    TORCH_CHECK(torch_parallel_for(0, workers, 1, work, job) == AOTI_TORCH_SUCCESS,
                "torch could not start its threads");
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
        return {data_of(scratch), bytes};
    }
};

// ---- Registration

// The dispatcher's entry for an operator whose kernel has the signature of `Kernel`.
template <auto Kernel> const auto &dispatched(const char *name) {
    static const auto handle = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow(name, "")
                                   .typed<std::remove_pointer_t<decltype(Kernel)>>();
    return handle;
}

// Output strides may follow input strides, so compilers must pass inputs as they were traced.
inline void define(torch::Library &library, const char *schema) {
    library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
}

// `Meta` checks the arguments and allocates the results. `Kernel` calls it and then fills them.
template <auto Kernel, auto Meta> void implement(torch::Library &library, const char *name) {
    library.impl(name, torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(Kernel)));
    library.impl(name, torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(Kernel)));
    library.impl(name, torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(Meta)));
}

template <auto Kernel> void implement_autograd(torch::Library &library, const char *name) {
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(Kernel)));
}

// For backward operators: differentiating through one raises.
inline void refuse_double_backward(torch::Library &library, const char *name) {
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                       torch::autograd::autogradNotImplementedFallback()));
}

// Forward-mode gradients count too, so that autograd gets to refuse them.
inline bool needs_gradient(const Tensor &t) {
    return t.defined() &&
           ((t.requires_grad() && c10::GradMode::is_enabled()) || t._fw_grad(0).defined());
}

inline bool needs_gradient(const OptionalTensor &t) { return t && needs_gradient(*t); }

template <typename... Tensors> bool any_needs_gradient(const Tensors &...tensors) {
    return (needs_gradient(tensors) || ...);
}

inline OptionalTensor if_defined(const Tensor &t) {
    return t.defined() ? OptionalTensor(t) : std::nullopt;
}

} // namespace turbofan
