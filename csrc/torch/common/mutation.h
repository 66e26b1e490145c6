// Operators that write into tensors of the caller's.
#pragma once

#include "overlap.h"
#include "registration.h"

namespace turbofan {

// As torch does, this refuses expanded targets and leaves other self-overlapping views to the
// caller. It also gives a copy-on-write target its own memory, so it goes before any look at
// addresses.
inline void claim_for_writing(const char *name, const Tensor &target) {
    target.mutable_data_ptr();
    for (int64_t dim = 0; dim < target.dim(); dim++)
        TORCH_CHECK_VALUE(target.stride(dim) != 0 || target.size(dim) < 2 || target.numel() == 0,
                          name, " is expanded along dimension ", dim,
                          ", so it cannot be written to");
}

inline void check_distinct(const char *name, const Tensor &a, const char *other_name,
                           const Tensor &b) {
    TORCH_CHECK_VALUE(!overlaps(a, b), name, " and ", other_name,
                      " share memory; both are written, so they must not");
}

// What a kernel writes in place of `target`: the target itself, unless it overlaps a tensor in
// `others`, or overlaps `source` without being the same view. Pass the result to deliver().
inline Tensor safe_target(const Tensor &target, const Tensor &source,
                          std::initializer_list<const Tensor *> others) {
    const bool clashes = (!is_same_view(target, source) && overlaps(target, source)) ||
                         std::any_of(others.begin(), others.end(),
                                     [&](const Tensor *other) { return overlaps(target, *other); });
    return clashes ? empty_like_shape(target) : target;
}

inline void deliver(const Tensor &target, const Tensor &written) {
    if (!written.is_same(target)) target.copy_(written);
}

inline void refuse_gradients(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                             torch::jit::Stack *stack) {
    const auto &arguments = op.schema().arguments();
    const auto values = torch::jit::last(*stack, arguments.size());
    for (size_t i = 0; i < values.size(); i++)
        TORCH_CHECK(
            !values[i].isTensor() || !needs_gradient(values[i].toTensor()), arguments[i].name(),
            " requires a gradient, and in-place and out= forms have no backward. Use the form "
            "that returns its result, or torch.no_grad()");
    const at::AutoDispatchBelowAutograd below_autograd;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// Lets autograd notice that a tensor which it saved has been overwritten.
inline void bump_versions(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                          torch::jit::Stack *stack) {
    const auto &arguments = op.schema().arguments();
    const auto values = torch::jit::last(*stack, arguments.size());
    c10::SmallVector<Tensor, 2> targets;
    for (size_t i = 0; i < values.size(); i++) {
        if (arguments[i].alias_info() == nullptr || !values[i].toTensor().defined()) continue;
        targets.push_back(values[i].toTensor());
        TORCH_CHECK(!targets.back().is_inference() || c10::InferenceMode::is_enabled(),
                    arguments[i].name(),
                    " was made in inference mode, and can be written to only in inference mode");
    }
    {
        const at::AutoDispatchBelowADInplaceOrView below_versions;
        op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    for (const Tensor &target : targets) torch::autograd::impl::bump_version(target);
}

// For lazily negated views, such as z.conj().imag. torch's own fallback takes a negated target for
// the operator's result, and with no result it corrupts the stack.
inline void resolve_negations(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                              torch::jit::Stack *stack) {
    const auto &arguments = op.schema().arguments();
    for (size_t i = 0; i < arguments.size(); i++) {
        c10::IValue &value = torch::jit::peek(*stack, i, arguments.size());
        if (!value.isTensor() || !value.toTensor().is_neg()) continue;
        TORCH_CHECK_VALUE(arguments[i].alias_info() == nullptr, arguments[i].name(),
                          " is a negated view, so it cannot be written to; use resolve_neg()");
        value = value.toTensor().resolve_neg();
    }
    op.redispatchBoxed(keys.remove(c10::DispatchKey::Negative), stack);
}

template <auto Kernel, auto Meta>
void implement_mutation(torch::Library &library, const char *name) {
    implement<Kernel, Meta>(library, name);
    library.impl(name, c10::DispatchKey::Autograd,
                 torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
    library.impl(name, c10::DispatchKey::ADInplaceOrView,
                 torch::CppFunction::makeFromBoxedFunction<bump_versions>());
    library.impl(name, c10::DispatchKey::Negative,
                 torch::CppFunction::makeFromBoxedFunction<resolve_negations>());
}

} // namespace turbofan
