// Adds a weight's gradient to Megatron's main_grad, inside the GEMM.
//
// No schema shows that write, and main_grad is no argument: a compiled backward would refuse a
// buffer that other microbatches have written since its forward. The placeholder is the weight's
// gradient and depends on the receipt, so no compiler drops the addition.
#include <ATen/ops/zeros.h>

#include "common/registration.h"
#include "linear.h"

namespace turbofan::linear {
namespace {

// Its kernel is in Python: main_grad, the weight's dtype, and whether the placeholder is read.
std::tuple<Tensor, at::ScalarType, bool> claim_in_python(const Tensor &) { return {}; }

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

template <bool IsMeta> Tensor placeholder_kernel(const Tensor &handle, const Tensor &receipt) {
    if (IsMeta)
        return at::empty_symint(receipt.sym_sizes().slice(0, receipt.dim() - 1), receipt.options());
    MainGrad claimed = claim_main_grad(handle);
    claimed.weight_dtype = receipt.scalar_type(); // autocast's
    return claimed.placeholder();
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_claim_main_grad(Tensor handle) -> (Tensor, ScalarType, bool)");
    define_with_handle(library,
                       "_add_to_main_grad(Tensor handle, Tensor a, Tensor? a_scales, "
                       "int[] a_layout, Tensor b, Tensor? b_scales, int[] b_layout, SymInt rows, "
                       "SymInt columns, SymInt depth, Tensor once) -> Tensor");
    implement<addition_kernel<false>, addition_kernel<true>>(library, "_add_to_main_grad");
    define_with_handle(library, "_placeholder(Tensor handle, Tensor receipt) -> Tensor");
    implement<placeholder_kernel<false>, placeholder_kernel<true>>(library, "_placeholder");
}

} // namespace

Tensor MainGrad::placeholder() const {
    const at::TensorOptions options = total.options().dtype(weight_dtype);
    return reads_placeholder ? at::zeros(total.sizes(), options)
                             : at::empty(total.sizes(), options);
}

MainGrad claim_main_grad(const Tensor &handle) {
    const auto [total, dtype, is_read] =
        dispatched<claim_in_python>("turbofan::_claim_main_grad").call(handle);
    return {total, dtype, is_read};
}

Tensor add_to_main_grad(const Tensor &handle, const Quantized &a, const Quantized &b,
                        c10::SymInt rows, c10::SymInt columns, c10::SymInt depth,
                        at::ScalarType dtype) {
    return dispatched<addition_kernel<false>>("turbofan::_add_to_main_grad")
        .call(handle, a.plain.data, if_defined(a.plain.scales), a.layout.packed(), b.plain.data,
              if_defined(b.plain.scales), b.layout.packed(), std::move(rows), std::move(columns),
              std::move(depth), at::empty({0}, a.plain.data.options().dtype(dtype)));
}

Tensor placeholder(const Tensor &handle, const Tensor &receipt) {
    return dispatched<placeholder_kernel<false>>("turbofan::_placeholder").call(handle, receipt);
}

} // namespace turbofan::linear
