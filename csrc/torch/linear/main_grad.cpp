// Adds a weight's gradient to Megatron's main_grad, inside the GEMM.
//
// No schema shows that write, and main_grad is no argument: a compiled backward would refuse a
// buffer that other microbatches have written since its forward. The placeholder is the weight's
// gradient and depends on the receipt, so no compiler drops the addition.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include "common/leaves.h"
#include "common/registration.h"
#include "linear.h"

namespace turbofan::linear {
namespace {

// Its kernel is in Python, and gives a MainGrad's members.
std::tuple<Tensor, Tensor, bool, bool> claim_in_python(const Tensor &) { return {}; }

// `once` is a new tensor, which keeps a compiler from merging two equal additions.
// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher takes SymInt only by value
template <bool IsMeta>
Tensor addition_kernel(const Tensor &handle, const Tensor &a_data, const OptionalTensor &a_scales,
                       at::IntArrayRef a_layout, const Tensor &b_data,
                       const OptionalTensor &b_scales, at::IntArrayRef b_layout, c10::SymInt rows,
                       c10::SymInt columns, c10::SymInt, const Tensor &once) {
    // NOLINTEND(performance-unnecessary-value-param)
    if (!IsMeta) {
        const Tensor total = claim_main_grad(handle).total;
        check_floating("main_grad", total, "x", b_data);
        check_shape("main_grad", total, {rows, columns}, "like weight");
        accumulate_now(total,
                       {QuantizedLayout::unpack(a_layout), {a_data, a_scales.value_or(Tensor())}},
                       {QuantizedLayout::unpack(b_layout), {b_data, b_scales.value_or(Tensor())}});
    }
    return at::empty_symint({rows, columns, 0}, once.options());
}

// Uninitialised only if nothing will read it. Anomaly detection looks for NaNs in it.
Tensor dense_placeholder(const MainGrad &claimed, const Tensor &receipt) {
    return claimed.is_in_ddp && !claimed.is_placeholder_added &&
                   !torch::autograd::AnomalyMode::is_enabled()
               ? at::empty(claimed.total.sizes(), receipt.options())
               : at::zeros(claimed.total.sizes(), receipt.options());
}

// Megatron's hook takes a sparse gradient. Autocast's cast does not, and another hook may not.
bool takes_sparse(const MainGrad &claimed, const torch::autograd::Node &node) {
    return claimed.is_in_ddp && std::ranges::any_of(node.next_edges(), [&](const auto &edge) {
               const auto *leaf = unhooked_leaf(edge);
               return leaf && leaf->variable.is_same(claimed.weight);
           });
}

template <bool IsMeta> Tensor placeholder_kernel(const Tensor &handle, const Tensor &receipt) {
    if (IsMeta)
        return at::empty_symint(receipt.sym_sizes().slice(0, receipt.dim() - 1), receipt.options());
    return dense_placeholder(claim_main_grad(handle), receipt);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_claim_main_grad(Tensor handle) -> (Tensor, Tensor, bool, bool)");
    define_with_handle(library,
                       "_add_to_main_grad(Tensor handle, Tensor a, Tensor? a_scales, "
                       "int[] a_layout, Tensor b, Tensor? b_scales, int[] b_layout, SymInt rows, "
                       "SymInt columns, SymInt depth, Tensor once) -> Tensor");
    implement<addition_kernel<false>, addition_kernel<true>>(library, "_add_to_main_grad");
    define_with_handle(library, "_placeholder(Tensor handle, Tensor receipt) -> Tensor");
    implement<placeholder_kernel<false>, placeholder_kernel<true>>(library, "_placeholder");
}

} // namespace

MainGrad claim_main_grad(const Tensor &handle) {
    const auto [total, weight, is_in_ddp, is_added] =
        dispatched<claim_in_python>("turbofan::_claim_main_grad").call(handle);
    return {total, weight, is_in_ddp, is_added};
}

Tensor add_to_main_grad(const Tensor &handle, const Quantized &a, const Quantized &b,
                        c10::SymInt rows, c10::SymInt columns, c10::SymInt depth,
                        at::ScalarType dtype) {
    return dispatched<addition_kernel<false>>("turbofan::_add_to_main_grad")
        .call(handle, a.plain.data, if_defined(a.plain.scales), a.layout.packed(), b.plain.data,
              if_defined(b.plain.scales), b.layout.packed(), std::move(rows), std::move(columns),
              std::move(depth), at::empty({0}, a.plain.data.options().dtype(dtype)));
}

// Adding a sparse zero costs nothing, where a dense one is filled and then read.
Tensor placeholder(const Tensor &handle, const Tensor &receipt, bool prefers_sparse) {
    const auto node = torch::autograd::get_current_node();
    if (at::isTensorSubclassLike(receipt) || !node)
        return dispatched<placeholder_kernel<false>>("turbofan::_placeholder")
            .call(handle, receipt);
    const MainGrad claimed = claim_main_grad(handle);
    if ((claimed.is_placeholder_added || prefers_sparse) && takes_sparse(claimed, *node))
        return at::zeros(claimed.total.sizes(), receipt.options().layout(at::kSparse));
    return dense_placeholder(claimed, receipt);
}

} // namespace turbofan::linear
