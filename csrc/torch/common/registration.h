// Defining operators, and their place in autograd. These headers are the slow ones to compile.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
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

// ---- Autograd

// Forward-mode gradients count too, so that autograd gets to refuse them.
inline bool needs_gradient(const Tensor &t) {
    return t.defined() &&
           ((t.requires_grad() && c10::GradMode::is_enabled()) || t._fw_grad(0).defined());
}

inline bool needs_gradient(const OptionalTensor &t) { return t && needs_gradient(*t); }

// Arguments that are not tensors need none.
template <typename... Arguments> bool any_needs_gradient(const Arguments &...arguments) {
    const auto needs = [](const auto &argument) {
        if constexpr (requires { needs_gradient(argument); })
            return needs_gradient(argument);
        else
            return false;
    };
    return (needs(arguments) || ...);
}

template <auto Record> struct RecordOrRedispatch;

template <typename Result, typename... Arguments, Result (*Record)(Arguments...)>
struct RecordOrRedispatch<Record> {
    static inline const char *name;

    static Result kernel(Arguments... arguments) {
        if (any_needs_gradient(arguments...)) return Record(std::forward<Arguments>(arguments)...);
        static const auto &op = dispatched<Record>(c10::str("turbofan::", name).c_str());
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        return op.call(std::forward<Arguments>(arguments)...);
    }
};

// `Record` applies the operator's autograd Function. A call in which no tensor needs a gradient
// skips it, and goes straight below autograd.
template <auto Record> void implement_autograd(torch::Library &library, const char *name) {
    RecordOrRedispatch<Record>::name = name;
    library.impl(name, c10::DispatchKey::Autograd, TORCH_FN(RecordOrRedispatch<Record>::kernel));
}

// For each of a Function's first inputs, whether it was `given` and needs a gradient. Autograd
// numbers only the tensors that were given.
template <size_t N>
std::array<bool, N> needs_input_grads(const AutogradContext *ctx, const bool (&given)[N]) {
    std::array<bool, N> needs{};
    for (size_t i = 0, edge = 0; i < N; i++) needs[i] = given[i] && ctx->needs_input_grad(edge++);
    return needs;
}

// Forward-mode AD is off in inference mode and in the forward of a custom autograd function, which
// is what a reentrant checkpoint is. no_grad leaves it on.
inline bool in_custom_function() {
    return !c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
           !c10::InferenceMode::is_enabled();
}

inline OptionalTensor if_defined(const Tensor &t) {
    return t.defined() ? OptionalTensor(t) : std::nullopt;
}

// For backward operators: differentiating through one raises.
inline void refuse_double_backward(torch::Library &library, const char *name) {
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                       torch::autograd::autogradNotImplementedFallback()));
}

struct Undifferentiable : torch::autograd::Function<Undifferentiable> {
    static Tensor forward(AutogradContext *ctx, const char *name, const Tensor &gradient,
                          at::TensorList) {
        ctx->saved_data["name"] = name;
        return gradient.tensor_data();
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &) {
        TORCH_CHECK(false, "derivative for ", ctx->saved_data["name"].toStringRef(),
                    " is not implemented");
    }
};

// refuse_double_backward() is enough for a backward operator that takes its forward's own inputs
// or results. One that takes copies, quantised or from other ranks, has no path to those inputs,
// so autograd.grad() would never visit it, and would leave its second derivative out.
//
// Such a backward ends with this. Under create_graph=True, each of `results` then depends on the
// `incoming` gradients and, through the running node, on all inputs of the forward.
inline void refuse_second_order(const char *name, variable_list &results,
                                const variable_list &incoming) {
    if (!at::GradMode::is_enabled()) return;
    const auto node = torch::autograd::get_current_node();
    TORCH_CHECK(node, name, " does not support create_graph=True under compiled autograd");
    variable_list sources{at::empty({0}, incoming[0].options())};
    torch::autograd::impl::set_gradient_edge(sources[0], {node, 0});
    sources.insert(sources.end(), incoming.begin(), incoming.end());
    for (Tensor &result : results)
        if (result.defined())
            result = Undifferentiable::apply(name, result, at::TensorList(sources));
}

} // namespace turbofan
