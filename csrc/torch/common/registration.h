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

// A private operator's schema keeps to what Inductor's C++ wrappers pass on unharmed:
//
// - Several results are each `Tensor?`. AOTInductor cannot compile an undefined `Tensor`.
// - They need a list or a string among the arguments. With neither, cpp_wrapper calls the operator
//   through the stable ABI, where it misreads an optional result.
// - A dtype is an `int`. In torch 2.11 AOTInductor replaces a `ScalarType` with another one.
//
// Kernels and their callers use undefined tensors and ScalarType, and `Adapted` converts.
template <typename T> struct InSchema : std::type_identity<T> {};
template <> struct InSchema<at::ScalarType> : std::type_identity<int64_t> {};
template <>
struct InSchema<std::optional<at::ScalarType>> : std::type_identity<std::optional<int64_t>> {};
template <typename... Tensors>
struct InSchema<std::tuple<Tensors...>>
    : std::type_identity<std::tuple<std::optional<Tensors>...>> {};

template <typename T> using Declared = typename InSchema<T>::type;

// From a type to its declared one, or back.
template <typename To, typename From> To converted(From &&value) {
    using Given = std::decay_t<From>;
    if constexpr (std::is_same_v<std::decay_t<To>, Given>)
        return std::forward<From>(value);
    else if constexpr (std::is_same_v<Given, Tensor>)
        return value.defined() ? To(std::forward<From>(value)) : To();
    else if constexpr (std::is_same_v<Given, OptionalTensor>)
        return std::forward<From>(value).value_or(Tensor());
    else if constexpr (requires { value.has_value(); })
        return value ? To(static_cast<typename To::value_type>(*value)) : To();
    else if constexpr (std::is_scalar_v<Given>)
        return static_cast<To>(value);
    else
        return std::apply(
            [](auto &...t) { return To(converted<std::tuple_element_t<0, To>>(std::move(t))...); },
            value);
}

template <auto Kernel> struct Adapted;

template <typename Result, typename... Arguments, Result (*Kernel)(Arguments...)>
struct Adapted<Kernel> {
    const char *name;

    static Declared<Result> kernel(Declared<Arguments>... arguments) {
        return converted<Declared<Result>>(
            Kernel(converted<Arguments>(std::forward<Declared<Arguments>>(arguments))...));
    }

    [[nodiscard]] Result call(Arguments... arguments) const {
        return converted<Result>(dispatched<kernel>(name).call(
            converted<Declared<Arguments>>(std::forward<Arguments>(arguments))...));
    }
};

template <auto Kernel> constexpr auto adapted = Adapted<Kernel>::kernel;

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

template <auto Kernel, auto Meta>
void implement_adapted(torch::Library &library, const char *name) {
    implement<adapted<Kernel>, adapted<Meta>>(library, name);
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
