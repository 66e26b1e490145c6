// Finds which tensors share memory, and gives mutating operators their place in the dispatcher.
#include "mutation.h"

namespace turbofan {
namespace {

bool is_same_view(const Tensor &a, const Tensor &b) {
    return data_of(a) == data_of(b) && a.scalar_type() == b.scalar_type() &&
           a.sizes() == b.sizes() && a.strides() == b.strides();
}

// Any multiple of `stride` bytes from `least` to `most`.
struct Steps {
    int64_t stride, least, most;
};

// Whether one choice from each of `steps`, which come in falling order of stride, adds up to `gap`.
bool can_bridge(c10::ArrayRef<Steps> steps, int64_t gap) {
    if (steps.empty()) return gap == 0;
    int64_t least = 0, most = 0;
    for (const Steps &later : steps.slice(1)) {
        least += later.least * later.stride;
        most += later.most * later.stride;
    }
    const Steps &first = steps.front();
    const int64_t last = std::min(first.most, (gap - least) / first.stride);
    for (int64_t count = std::max(first.least, (gap - most) / first.stride); count <= last; count++)
        if (can_bridge(steps.slice(1), gap - count * first.stride)) return true;
    return false;
}

// Whether the two share a byte. Unlike at::get_overlap_status, this also decides for strided views,
// such as column slices of one projection.
bool overlaps(const Tensor &a, const Tensor &b) {
    if (a.numel() == 0 || b.numel() == 0) return false;
    const auto gap = static_cast<int64_t>(reinterpret_cast<intptr_t>(data_of(b)) -
                                          reinterpret_cast<intptr_t>(data_of(a)));
    if (std::abs(gap) >= static_cast<int64_t>((gap > 0 ? a : b).storage().nbytes())) return false;

    // A byte's offset in a, less a byte's offset in b, has to equal the gap.
    c10::SmallVector<Steps, 8> steps{{1, 1 - b.element_size(), a.element_size() - 1}};
    for (const bool is_a : {true, false}) {
        const Tensor &t = is_a ? a : b;
        for (int64_t dim = 0; dim < t.dim(); dim++) {
            const int64_t stride = t.stride(dim) * t.element_size(), reach = t.size(dim) - 1;
            if (stride == 0 || reach == 0) continue;
            auto *at = std::find_if(steps.begin(), steps.end(),
                                    [&](const Steps &s) { return s.stride <= stride; });
            if (at->stride != stride) at = steps.insert(at, {stride, 0, 0});
            (is_a ? at->most : at->least) += is_a ? reach : -reach;
        }
    }
    return can_bridge(steps, gap);
}

void refuse_gradients(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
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
void bump_versions(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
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
void resolve_negations(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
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

} // namespace

void claim_for_writing(const char *name, const Tensor &target) {
    target.mutable_data_ptr();
    for (int64_t dim = 0; dim < target.dim(); dim++)
        TORCH_CHECK_VALUE(target.stride(dim) != 0 || target.size(dim) < 2 || target.numel() == 0,
                          name, " is expanded along dimension ", dim,
                          ", so it cannot be written to");
}

void check_distinct(const char *name, const Tensor &a, const char *other_name, const Tensor &b) {
    TORCH_CHECK_VALUE(!overlaps(a, b), name, " and ", other_name,
                      " share memory; both are written, so they must not");
}

Tensor safe_target(const Tensor &target, const Tensor &source,
                   std::initializer_list<const Tensor *> others) {
    const bool clashes = (!is_same_view(target, source) && overlaps(target, source)) ||
                         std::any_of(others.begin(), others.end(),
                                     [&](const Tensor *other) { return overlaps(target, *other); });
    return clashes ? empty_like_shape(target) : target;
}

void deliver(const Tensor &target, const Tensor &written) {
    if (!written.is_same(target)) target.copy_(written);
}

void guard_mutation(torch::Library &library, const char *name) {
    library.impl(name, c10::DispatchKey::Autograd,
                 torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
    library.impl(name, c10::DispatchKey::ADInplaceOrView,
                 torch::CppFunction::makeFromBoxedFunction<bump_versions>());
    library.impl(name, c10::DispatchKey::Negative,
                 torch::CppFunction::makeFromBoxedFunction<resolve_negations>());
}

} // namespace turbofan
