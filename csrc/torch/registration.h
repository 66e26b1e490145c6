// Defining operators, and their place in autograd. These headers are the slow ones to compile.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "glue.h"

namespace turbofan {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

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
