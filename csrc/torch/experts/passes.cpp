// A grouped layer's forward and backward. Each is one operator, inside which FP8 copies that serve
// one product are made and freed, kept weights are found, and main_grad is added to.
#include <ATen/ops/empty_strided.h>

#include "products.h"

namespace turbofan::experts {
namespace {

// ---- Arguments

Tensor or_undefined(const OptionalTensor &t) { return t.value_or(Tensor()); }

Products checked_products(const Tensor &offsets, c10::SymInt rows, at::IntArrayRef precision) {
    check_dtype("offsets", offsets, at::kInt, "offsets", offsets);
    check_dimensions("offsets", offsets, 1, "[groups + 1]");
    return {{offsets.contiguous(), std::move(rows)}, Precision::unpack(precision)};
}

// The GPU's fast kernel needs dense rows that start at multiples of 16 bytes.
Tensor with_fast_rows(const Tensor &t) {
    const int64_t packet = 16 / t.element_size();
    const bool is_aligned = t.stride(0) % packet == 0 && t.storage_offset() % packet == 0,
               could_be = t.size(1) % packet == 0;
    const bool is_fast = t.stride(1) == 1 && t.stride(0) >= t.size(1) && (is_aligned || !could_be);
    return is_fast || t.is_cpu() ? t : t.clone(at::MemoryFormat::Contiguous);
}

// For real kernels. `like` has the values' dtype.
Rows checked_rows(const char *name, Rows x, const Products &products, Role role,
                  const Tensor &like) {
    const Groups &groups = products.groups;
    if (x.tokens.defined()) {
        check_dtype("tokens", x.tokens, at::kInt, "offsets", groups.offsets);
        check_shape("tokens", x.tokens, {groups.rows}, "one for each row");
        x.tokens = x.tokens.contiguous();
    }
    const QuantizedLayout layout = products.precision.layout(role, x.copies.plain.data.defined(),
                                                             x.copies.transposed.data.defined());
    x.copies = Copies::of_rows(layout, groups, x.cols)
                   .given(x.copies.plain, x.copies.transposed, groups.offsets);
    if (!x.values.defined() && layout.has_copies()) return x;
    check_same_dtype(name, x.values, "the results", like);
    check_dimensions(name, x.values, 2, "[rows, features]");
    check_shape(name, x.values, {x.tokens.defined() ? x.values.sym_size(0) : groups.rows, x.cols},
                "to match the weight and the groups");
    x.values = with_fast_rows(x.values);
    return x;
}

Rows empty_rows(const Groups &groups, const c10::SymInt &cols, bool has_values,
                const QuantizedLayout &layout, const Tensor &like) {
    return {cols, has_values ? at::empty_symint({groups.rows, cols}, like.options()) : Tensor(),
            Copies::of_rows(layout, groups, cols).empty(like)};
}

// At least the copies that are asked for. A kept copy has the bits of a new one.
Quantized weight_copies(const Precision &precision, const Tensor &weight,
                        const OptionalTensor &keeper, bool may_keep, bool plain, bool transposed) {
    if (!precision.recipe.quantizes) return {{}, {weight}, {transposed ? weight.mT() : Tensor()}};
    if (keeper) {
        Quantized kept = linear::kept_copies(*keeper, weight,
                                             precision.layout(Role::WEIGHT, true, true), may_keep);
        if (kept.plain.data.defined()) return kept;
    }
    return quantize_stack(weight, precision.layout(Role::WEIGHT, plain, transposed));
}

// ---- Forward

// y or its plain copy, that copy's scales, h, and the weight's transposed copy with its scales.
using ForwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// With scales, x is its plain copy.
template <bool IsMeta>
ForwardResults
forward_kernel(const Tensor &x, const OptionalTensor &x_scales, const Tensor &offsets,
               const OptionalTensor &tokens, const Tensor &weight, const OptionalTensor &bias,
               const OptionalTensor &keeper, at::IntArrayRef precision,
               std::optional<int64_t> activation, double alpha, std::optional<double> limit,
               double offset, bool returns_h, bool zeros_rest, bool wants_dx, bool wants_dweight) {
    const Products products = checked_products(offsets, tokens.value_or(x).sym_size(0), precision);
    const Groups &groups = products.groups;
    check_floating("weight", weight, "offsets", offsets);
    check_dimensions("weight", weight, 3, "[groups, n, k]");
    const c10::SymInt n = weight.sym_size(1), k = weight.sym_size(2);
    const bool quantizes = products.precision.recipe.quantizes,
               quantizes_y = quantizes && activation,
               saves_weight = quantizes && wants_dx && !keeper;
    const Rows y = empty_rows(groups, activation ? n / 2 : n, !quantizes_y,
                              products.precision.layout(Role::INPUT, quantizes_y, false), weight);
    const Tensor h = empty_rows(groups, n, activation && returns_h, {}, weight).values;
    const auto results = [&](const Quantized &w) {
        const QuantizedCopy saved = saves_weight ? w.transposed : QuantizedCopy{};
        return ForwardResults{quantizes_y ? y.copies.plain.data : y.values, y.copies.plain.scales,
                              h, saved.data, saved.scales};
    };
    if (IsMeta) {
        const QuantizedLayout layout = products.precision.layout(Role::WEIGHT, false, saves_weight);
        return results(Copies::of_stack(layout, weight.sym_sizes()).empty(weight));
    }

    check_shape("weight", weight, {groups.count(), n, k}, "a matrix for each group");
    if (bias) {
        check_same_dtype("bias", *bias, "weight", weight);
        check_shape("bias", *bias, {groups.count(), n}, "one for each row of weight");
    }
    const Rows given =
        x_scales ? Rows{k, {}, {.plain = {x, *x_scales}}} : Rows{k, x, {}, or_undefined(tokens)};
    const Products::Operands operands{
        products.ready_for(checked_rows("x", given, products, Role::INPUT, weight), n.expect_int()),
        Role::INPUT,
        weight_copies(products.precision, weight, keeper, wants_dx || wants_dweight, true,
                      saves_weight),
        or_undefined(bias)};
    if (activation)
        products.multiply_and_gate(operands, glu::options_of(*activation, alpha, limit, offset), h,
                                   y, dtype_of(weight));
    else
        products.multiply(operands, y.values, zeros_rest);
    return results(operands.b);
}

// ---- Backward

// The factor of dx. With scales, `weight` is its transposed copy.
Quantized transposed_weight(const Precision &precision, const QuantizedCopy &weight,
                            const OptionalTensor &keeper, c10::SymIntArrayRef sizes,
                            const Tensor &like) {
    if (weight.scales.defined())
        return Copies::of_stack(precision.layout(Role::WEIGHT, false, true), sizes)
            .given({}, weight, like)
            .t();
    check_same_dtype("weight", weight.data, "the results", like);
    check_shape("weight", weight.data, sizes, "as in the forward");
    return weight_copies(precision, weight.data, keeper, true, false, true).t();
}

// Only the first factor of a product can be E5M2, so that gradient cannot be made transposed.
Tensor empty_dweight(const Precision &precision, c10::SymIntArrayRef sizes, bool is_transposed,
                     const Tensor &like) {
    if (!is_transposed || (precision.quantized_wgrad && precision.e5m2_gradients))
        return at::empty_symint(sizes, like.options());
    return at::empty_strided_symint(sizes, {sizes[1] * sizes[2], 1, sizes[1]}, like.options());
}

Tensor checked_main_grad(const Tensor &handle, c10::SymIntArrayRef sizes, const Tensor &like) {
    Tensor total = linear::claim_main_grad(handle).total;
    check_floating("main_grad", total, "x", like);
    check_shape("main_grad", total, sizes, "like weight");
    TORCH_CHECK_VALUE(total.is_contiguous(), "main_grad has strides ", total.strides(),
                      "; it must be contiguous");
    return total;
}

// Where one gathered or grouped dy feeds both products, one pass makes both copies.
Rows with_both_copies(Rows dy, const Products &products, int64_t k) {
    const Precision &precision = products.precision;
    if (precision.quantized_wgrad && !dy.copies.layout.has_copies() &&
        !products.gathers_copy(dy, k))
        dy.copies =
            quantize_rows(dy, products.groups, precision.layout(Role::GRADIENT, true, true));
    return dy;
}

// dx, its two copies with their scales, drow_weights and dweight.
using BackwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// `once` is a new tensor in the results' dtype, which keeps a compiler from merging two equal
// additions to main_grad. With an activation, x is h, and the tokens gather dy; else they gather x.
// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher takes SymInt only by value
template <bool IsMeta>
BackwardResults backward_kernel(const Tensor &once, const OptionalTensor &dy_values,
                                const OptionalTensor &dy_data, const OptionalTensor &dy_scales,
                                const OptionalTensor &dy_data_t, const OptionalTensor &dy_scales_t,
                                const OptionalTensor &x_values, const OptionalTensor &row_weights,
                                const Tensor &offsets, const OptionalTensor &tokens,
                                const OptionalTensor &weight, const OptionalTensor &weight_scales,
                                const OptionalTensor &keeper, const OptionalTensor &main_grad,
                                c10::SymInt rows, c10::SymInt n, c10::SymInt k, bool is_transposed,
                                at::IntArrayRef packed, std::optional<int64_t> activation,
                                double alpha, std::optional<double> limit, double offset,
                                bool wants_dx, bool wants_dx_data, bool wants_dx_data_t,
                                bool wants_drow_weights, bool wants_dweight) {
    // NOLINTEND(performance-unnecessary-value-param)
    const Products products = checked_products(offsets, rows, packed);
    const auto &[groups, precision] = products;
    const c10::SymDimVector sizes{groups.count(), n, k};
    const bool multiplies = wants_dx || wants_dx_data || wants_dx_data_t || wants_drow_weights;
    check_floating("once", once, "offsets", offsets);
    TORCH_CHECK_VALUE(activation || !(wants_dx_data || wants_dx_data_t || wants_drow_weights),
                      "dx's copies and drow_weights need an activation");

    Tensor dweight;
    if (wants_dweight)
        dweight = main_grad ? at::empty_symint({sizes[0], n, k, 0}, once.options())
                            : empty_dweight(precision, sizes, is_transposed, once);
    Rows dy{n,
            or_undefined(dy_values),
            {.plain = {or_undefined(dy_data), or_undefined(dy_scales)},
             .transposed = {or_undefined(dy_data_t), or_undefined(dy_scales_t)}}};
    Rows x{activation ? 2 * k : k, or_undefined(x_values)};
    (activation ? dy : x).tokens = or_undefined(tokens);
    const auto weight_gradient = [&](const Rows &input) {
        const Tensor total = main_grad ? checked_main_grad(*main_grad, sizes, once) : dweight;
        products.weight_gradient(dy, products.ready_for(input, n.expect_int()), total,
                                 main_grad.has_value());
    };
    if (!IsMeta) {
        dy = products.ready_for(checked_rows("dy", dy, products, Role::GRADIENT, once),
                                k.expect_int());
        if (multiplies && wants_dweight) dy = with_both_copies(dy, products, k.expect_int());
        if (activation || wants_dweight) x = checked_rows("x", x, products, Role::INPUT, once);
        // First, so that x's copy is gone before dx is allocated.
        if (wants_dweight && !activation) weight_gradient(x);
    }

    const Rows dx =
        empty_rows(groups, x.cols, wants_dx,
                   precision.layout(Role::GRADIENT, wants_dx_data, wants_dx_data_t), once);
    const Tensor drow_weights =
        wants_drow_weights ? at::empty_symint(rows, once.options().dtype(at::kFloat)) : Tensor();
    const auto [data, scales, data_t, scales_t, amax] = dx.copies.results();
    BackwardResults results{dx.values, data, scales, data_t, scales_t, drow_weights, dweight};
    if (IsMeta) return results;

    Products::Operands operands{dy, Role::GRADIENT};
    if (multiplies)
        operands.b = transposed_weight(
            precision, {or_undefined(weight), or_undefined(weight_scales)}, keeper, sizes, once);
    if (!activation) {
        if (wants_dx) products.multiply(operands, dx.values, /*zeros_rest=*/!tokens);
        return results;
    }
    const Gate gate{glu::options_of(*activation, alpha, limit, offset), x.values,
                    or_undefined(row_weights)};
    check_dtype("row_weights", gate.row_weights, at::kFloat, "offsets", offsets);
    check_shape("row_weights", gate.row_weights, rows, "one for each row");
    const bool quantizes_input = wants_dweight && precision.quantized_wgrad;
    const Rows input = empty_rows(groups, k, wants_dweight && !quantizes_input,
                                  precision.layout(Role::INPUT, false, quantizes_input), once);
    products.multiply_and_ungate(operands, gate, dx, drow_weights, input);
    if (wants_dweight) weight_gradient(input);
    return results;
}

// ---- Operators. Each has a twin for calls with handles, which Inductor keeps out of CUDA graphs.

template <auto Kernel, auto Meta> struct Twins {
    const char *name, *with_handles;

    void define(torch::Library &library, const char *signature) const {
        turbofan::define(library, c10::str(name, signature).c_str());
        linear::define_with_handle(library, c10::str(with_handles, signature).c_str());
        for (const char *twin : {name, with_handles}) {
            implement_adapted<Kernel, Meta>(library, twin);
            refuse_double_backward(library, twin);
        }
    }

    // Adapted keeps one operator for each function, and these two have one signature.
    auto call(bool has_handles, const auto &...arguments) const {
        return has_handles ? Adapted<Meta>{with_handles}.call(arguments...)
                           : Adapted<Kernel>{name}.call(arguments...);
    }
};

constexpr Twins<forward_kernel<false>, forward_kernel<true>> FORWARD{
    "turbofan::_grouped_fwd", "turbofan::_grouped_fwd_with_handles"};
constexpr Twins<backward_kernel<false>, backward_kernel<true>> BACKWARD{
    "turbofan::_grouped_bwd", "turbofan::_grouped_bwd_with_handles"};

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    FORWARD.define(library,
                   "(Tensor x, Tensor? x_scales, Tensor offsets, Tensor? tokens, Tensor weight, "
                   "Tensor? bias, Tensor? keeper, int[] precision, int? activation, float alpha, "
                   "float? limit, float offset, bool returns_h, bool zeros_rest, bool wants_dx, "
                   "bool wants_dweight) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
    BACKWARD.define(
        library,
        "(Tensor once, Tensor? dy, Tensor? dy_data, Tensor? dy_scales, Tensor? dy_data_t, "
        "Tensor? dy_scales_t, Tensor? x, Tensor? row_weights, Tensor offsets, Tensor? tokens, "
        "Tensor? weight, Tensor? weight_scales, Tensor? keeper, Tensor? main_grad, SymInt rows, "
        "SymInt n, SymInt k, bool is_transposed, int[] precision, int? activation, float alpha, "
        "float? limit, float offset, bool wants_dx, bool wants_dx_data, bool wants_dx_data_t, "
        "bool wants_drow_weights, bool wants_dweight) "
        "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
}

std::optional<int64_t> activation_of(const glu::Options *glu) {
    return glu ? std::optional<int64_t>(glu->activation) : std::nullopt;
}

} // namespace

std::array<int64_t, 4> Precision::packed() const {
    return {recipe.quantizes, recipe.scaling, e5m2_gradients, quantized_wgrad};
}

Precision Precision::unpack(at::IntArrayRef packed) {
    TORCH_CHECK_VALUE(packed.size() == 4 && packed[1] >= 0 && packed[1] <= TFAN_PER_BLOCK,
                      "precision is ", packed, "; it must be 4 numbers, the second a recipe's");
    const bool quantizes = packed[0] != 0;
    return {{TFAN_E4M3, static_cast<tfan_scaling>(packed[1]), quantizes},
            packed[2] != 0,
            quantizes && packed[3] != 0};
}

Forward forward(const Pass &pass, const Rows &x, const Tensor &weight, const OptionalTensor &bias,
                const Epilogue &epilogue) {
    const glu::Options glu = epilogue.glu ? *epilogue.glu : glu::Options{};
    const QuantizedCopy &copy = x.copies.plain;
    auto [y, scales, h, weight_t, weight_scales] = FORWARD.call(
        pass.keeper.has_value(), x.values.defined() ? x.values : copy.data, if_defined(copy.scales),
        pass.offsets, if_defined(x.tokens), weight, bias, pass.keeper, pass.precision.packed(),
        activation_of(epilogue.glu), glu.alpha, glu.limit, glu.offset, epilogue.returns_h,
        epilogue.zeros_rest, pass.wants_dx, pass.wants_dweight);
    Rows result{weight.sym_size(1) / (epilogue.glu ? 2 : 1)};
    (scales.defined() ? result.copies.plain.data : result.values) = y;
    result.copies.plain.scales = scales;
    return {result, h, {weight_t, weight_scales}};
}

Backward backward(const Pass &pass, const Rows &dy, const Rows &x, const SavedWeight &weight,
                  at::ScalarType dtype, const GatedInput *gated) {
    const GatedInput g = gated ? *gated : GatedInput{.wants_dh = pass.wants_dx};
    const auto &[plain, transposed] = std::tie(dy.copies.plain, dy.copies.transposed);
    auto [dx, data, scales, data_t, scales_t, drow_weights, dweight] = BACKWARD.call(
        pass.keeper || pass.main_grad, at::empty({0}, pass.offsets.options().dtype(dtype)),
        if_defined(dy.values), if_defined(plain.data), if_defined(plain.scales),
        if_defined(transposed.data), if_defined(transposed.scales), if_defined(x.values),
        if_defined(g.row_weights), pass.offsets, if_defined((gated ? dy : x).tokens),
        if_defined(weight.copy.data), if_defined(weight.copy.scales), pass.keeper, pass.main_grad,
        pass.rows, dy.cols, weight.in_features, weight.is_transposed, pass.precision.packed(),
        activation_of(gated ? &g.glu : nullptr), g.glu.alpha, g.glu.limit, g.glu.offset, g.wants_dh,
        g.wants_plain_dh, g.wants_transposed_dh, g.wants_drow_weights, pass.wants_dweight);
    const Quantized copies{.plain = {data, scales}, .transposed = {data_t, scales_t}};
    return {{weight.in_features * (gated ? 2 : 1), dx, copies}, drow_weights, dweight};
}

} // namespace turbofan::experts
