// Operators that write into tensors of the caller's.
#pragma once

#include <numeric>

#include "glue.h"

namespace turbofan {

inline bool is_same_view(const Tensor &a, const Tensor &b) {
    return data_of(a) == data_of(b) && a.scalar_type() == b.scalar_type() &&
           a.sizes() == b.sizes() && a.strides() == b.strides();
}

// False only if the two certainly share no byte: their address ranges are apart, or they are
// different columns of rows with a common pitch.
inline bool may_overlap(const Tensor &a, const Tensor &b) {
    if (!a.defined() || !b.defined() || a.numel() == 0 || b.numel() == 0) return false;
    int64_t pitch = 0;
    const auto measure = [&](const Tensor &t) {
        const int64_t element = t.element_size(),
                      row = ((t.size(-1) - 1) * t.stride(-1) + 1) * element;
        int64_t all = row;
        for (int64_t dim = 0; dim + 1 < t.dim(); dim++) {
            all += (t.size(dim) - 1) * t.stride(dim) * element;
            if (t.size(dim) > 1) pitch = std::gcd(pitch, t.stride(dim) * element);
        }
        return std::pair{row, all};
    };
    const auto [a_row, a_all] = measure(a);
    const auto [b_row, b_all] = measure(b);
    const auto gap = static_cast<int64_t>(reinterpret_cast<intptr_t>(data_of(b)) -
                                          reinterpret_cast<intptr_t>(data_of(a)));
    if (gap >= a_all || -gap >= b_all) return false;
    if (pitch == 0) return true;
    const int64_t column = (gap % pitch + pitch) % pitch;
    return column < a_row || column + b_row > pitch;
}

// As torch does, this refuses expanded targets and leaves other self-overlapping views to the
// caller.
inline void check_writable(const char *name, const Tensor &target) {
    for (int64_t dim = 0; dim < target.dim(); dim++)
        TORCH_CHECK_VALUE(target.stride(dim) != 0 || target.size(dim) < 2 || target.numel() == 0,
                          name, " is expanded along dimension ", dim,
                          ", so it cannot be written to");
}

inline void check_distinct(const char *name, const Tensor &a, const char *other_name,
                           const Tensor &b) {
    const bool certain =
        data_of(a) == data_of(b) ||
        (a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense()) ||
        (a.dim() == 2 && b.dim() == 2 && a.strides() == b.strides() && a.stride(1) == 1);
    TORCH_CHECK_VALUE(!may_overlap(a, b) || !certain, name, " and ", other_name,
                      " share memory; both are written, so they must not");
}

// What a kernel writes in place of `target`: the target itself, unless it might overlap a tensor in
// `others`, or overlap `source` without being the same view. Pass the result to deliver().
inline Tensor safe_target(const Tensor &target, const Tensor &source,
                          std::initializer_list<const Tensor *> others) {
    const bool clashes = (!is_same_view(target, source) && may_overlap(target, source)) ||
                         std::any_of(others.begin(), others.end(), [&](const Tensor *other) {
                             return may_overlap(target, *other);
                         });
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

template <auto Kernel, auto Meta>
void implement_mutation(torch::Library &library, const char *name) {
    implement<Kernel, Meta>(library, name);
    library.impl(name, c10::DispatchKey::Autograd,
                 torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
    library.impl(name, c10::DispatchKey::ADInplaceOrView,
                 torch::CppFunction::makeFromBoxedFunction<bump_versions>());
}

} // namespace turbofan
