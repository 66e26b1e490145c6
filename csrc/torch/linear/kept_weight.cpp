// Products with a weight whose quantised copies may be kept from one microbatch to the next.
//
// One operator finds or makes the copy and multiplies by it, so no graph holds a kept tensor, whose
// memory a compiler would reuse. The weight is scaled by its own amax, even under delayed scaling.
// A kept copy and a new one therefore have the same bits, and a recompute may get either.
#include "common/registration.h"
#include "linear.h"

namespace turbofan::linear {
namespace {

// Its kernel is in Python.
QuantizedResults find_in_python(const Tensor &, const Tensor &, at::IntArrayRef, bool) {
    return {};
}

Quantized weight_factor(const Tensor &handle, const Tensor &weight, QuantizedLayout layout,
                        bool transposed, bool may_keep) {
    Quantized copies = kept_copies(handle, weight, layout, may_keep);
    if (!(transposed ? copies.transposed : copies.plain).data.defined()) {
        (transposed ? layout.plain : layout.transposed) = {};
        copies = produce(weight, {layout}).quantized;
    }
    return transposed ? copies.t() : copies;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher takes SymInt only by value
template <bool IsMeta>
std::tuple<Tensor, Tensor> kept_product(const Tensor &handle, const Tensor &a_data,
                                        const Tensor &a_scales, at::IntArrayRef a_layout,
                                        const Tensor &weight, at::IntArrayRef kept_layout,
                                        bool transposed, bool may_keep, bool wants_amax,
                                        const OptionalTensor &bias, const OptionalTensor &addend,
                                        c10::SymInt rows, c10::SymInt columns, c10::SymInt depth) {
    // NOLINTEND(performance-unnecessary-value-param)
    if (IsMeta)
        return {at::empty_symint({rows, columns}, weight.options()),
                wants_amax ? at::empty({}, a_scales.options()) : Tensor()};
    const Quantized b =
        weight_factor(handle, weight, QuantizedLayout::unpack(kept_layout), transposed, may_keep);
    return {multiply({QuantizedLayout::unpack(a_layout), {a_data, a_scales}}, b, bias, rows,
                     columns, std::move(depth), weight.scalar_type(), addend),
            wants_amax ? b.amax.clone() : Tensor()};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_kept_weight(Tensor handle, Tensor weight, int[] layout, bool may_keep) "
                "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
    define_with_handle(library,
                       "_kept_weight_mm(Tensor handle, Tensor a, Tensor a_scales, int[] a_layout, "
                       "Tensor weight, int[] kept_layout, bool transposed, bool may_keep, "
                       "bool wants_amax, Tensor? bias, Tensor? addend, SymInt rows, "
                       "SymInt columns, SymInt depth) -> (Tensor?, Tensor?)");
    implement_adapted<kept_product<false>, kept_product<true>>(library, "_kept_weight_mm");
    refuse_double_backward(library, "_kept_weight_mm");
}

} // namespace

Quantized kept_copies(const Tensor &handle, const Tensor &weight, const QuantizedLayout &layout,
                      bool may_keep) {
    return Quantized::from_results(layout, Adapted<find_in_python>{"turbofan::_kept_weight"}.call(
                                               handle, weight, layout.packed(), may_keep));
}

// Only a pass that has a backward starts to keep a weight, since nothing would end the others'.
std::tuple<Tensor, Tensor> multiply_by_kept_weight(const Pass &pass, const Tensor &handle,
                                                   Role role, const Operand &a,
                                                   const Tensor &weight, const OptionalTensor &bias,
                                                   const OptionalTensor &addend) {
    const Settings &s = pass.settings;
    const bool is_backward = role == Role::GRADIENT, has_one_recipe = s.forward == s.backward;
    const QuantizedLayout kept = is_backward
                                     ? layout_of(s.backward, Role::WEIGHT, has_one_recipe, true)
                                     : layout_of(s.forward, Role::WEIGHT, true, has_one_recipe);
    const auto &[data, scales] = a.quantized.plain;
    return Adapted<kept_product<false>>{"turbofan::_kept_weight_mm"}.call(
        handle, data, scales, a.quantized.layout.packed(), weight, kept.packed(), is_backward,
        pass.wants_dx || pass.wants_dweight, !is_backward && pass.in_force.defined(), bias, addend,
        a.rows, weight.sym_size(is_backward ? 1 : 0), a.cols);
}

} // namespace turbofan::linear
