// The norms that feed a linear layer: they give their result, or their input's gradient, quantised.
#include "ops.h"
#include "quantize/quantize.h"

namespace turbofan::norm {
namespace {

template <typename Own> using WithQuantized = decltype(std::tuple_cat(Own(), QuantizedResults()));

// A product reads nothing of an empty factor, whose rows would still get a scale each.
Tensor source_of(const Tensor &t) {
    return TORCH_GUARD_OR_FALSE(t.sym_numel().sym_eq(0)) ? at::empty({0, 0}, t.options())
                                                         : as_matrix(t);
}

template <bool IsMeta>
WithQuantized<Pair> quantize_fwd(const Tensor &x, const OptionalTensor &weight,
                                 const OptionalTensor &residual, const OptionalTensor &bias,
                                 double eps, bool zero_centered, bool subtract_mean, bool wants_y,
                                 at::IntArrayRef layout, int64_t scale_rule,
                                 const OptionalTensor &amax, const OptionalTensor &seed) {
    Forward norm =
        empty_forward(x, weight, residual, bias, {eps, zero_centered, subtract_mean}, true);
    const Rounding rounding{amax, seed, static_cast<tfan_scale_rule>(scale_rule)};
    const Tensor source = source_of(norm.y);
    const Quantized y = quantize::empty_for(source, QuantizedLayout::unpack(layout), rounding);
    if (!IsMeta) {
        run(norm);
        quantize::write(y.params(), source, rounding);
    }
    return std::tuple_cat(Pair(wants_y ? norm.y : Tensor(), norm.sum), y.results());
}

template <bool IsMeta>
WithQuantized<Four> quantize_bwd(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
                                 const OptionalTensor &weight, double eps, bool zero_centered,
                                 bool subtract_mean, std::array<bool, 3> wanted,
                                 std::optional<at::ScalarType> bias_dtype, at::IntArrayRef layout,
                                 int64_t scale_rule, const OptionalTensor &amax,
                                 const OptionalTensor &seed) {
    Backward norm = empty_backward(dy, dsum, s, weight, {eps, zero_centered, subtract_mean},
                                   {true, wanted[1], wanted[2]}, bias_dtype);
    const Rounding rounding{amax, seed, static_cast<tfan_scale_rule>(scale_rule)};
    const Tensor source = source_of(norm.dx);
    const Quantized dx = quantize::empty_for(source, QuantizedLayout::unpack(layout), rounding);
    if (!IsMeta) {
        run(norm);
        quantize::write(dx.params(), source, rounding);
    }
    return std::tuple_cat(
        Four(wanted[0] ? norm.dx : Tensor(), norm.dweight, norm.dresidual, norm.dbias),
        dx.results());
}

bool wants_copies(const Request &request) {
    return request.layout.plain.is_wanted() || request.layout.transposed.is_wanted();
}

// Of a matrix with the shape and dtype of `like`, and so far without its data.
Operand operand_like(const Tensor &like, const Request &request) {
    c10::SymInt rows = 1;
    for (int64_t dim = 0; dim + 1 < like.dim(); dim++) rows *= like.sym_size(dim);
    return {{request.layout}, rows, like.sym_size(-1), like.scalar_type()};
}

auto results_in(Quantized &q) {
    return std::tie(q.plain.data, q.plain.scales, q.transposed.data, q.transposed.scales, q.amax);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(
        library,
        "_norm_quantize_fwd(Tensor x, Tensor? weight, Tensor? residual, Tensor? bias, float eps, "
        "bool zero_centered, bool subtract_mean, bool wants_y, int[] layout, int scale_rule=0, "
        "Tensor? amax=None, Tensor? seed=None) -> (Tensor? y, Tensor? sum, Tensor? data, "
        "Tensor? scale, Tensor? data_t, Tensor? scale_t, Tensor? measured_amax)");
    implement_adapted<quantize_fwd<false>, quantize_fwd<true>>(library, "_norm_quantize_fwd");
    refuse_double_backward(library, "_norm_quantize_fwd");
    define(library,
           "_norm_quantize_bwd(Tensor dy, Tensor? dsum, Tensor s, Tensor? weight, float eps, "
           "bool zero_centered, bool subtract_mean, bool[3] wanted, int? bias_dtype, int[] layout, "
           "int scale_rule=0, Tensor? amax=None, Tensor? seed=None) -> (Tensor? dx, "
           "Tensor? dweight, Tensor? dresidual, Tensor? dbias, Tensor? data, Tensor? scale, "
           "Tensor? data_t, Tensor? scale_t, Tensor? measured_amax)");
    implement_adapted<quantize_bwd<false>, quantize_bwd<true>>(library, "_norm_quantize_bwd");
    refuse_double_backward(library, "_norm_quantize_bwd");
}

} // namespace

Produced produce(const Tensor &x, const OptionalTensor &residual, const OptionalTensor &weight,
                 const OptionalTensor &bias, const Options &options, const Request &request) {
    const auto &[eps, zero_centered, subtract_mean] = options;
    const auto &[amax, seed, scale_rule] = request.rounding;
    Produced made{operand_like(x, request), {}};
    auto unquantized = std::tie(made.y.original, made.sum);
    if (wants_copies(request))
        std::tuple_cat(unquantized, results_in(made.y.quantized)) =
            Adapted<quantize_fwd<false>>{"turbofan::_norm_quantize_fwd"}.call(
                x, weight, residual, bias, eps, zero_centered, subtract_mean,
                request.needs_original, request.layout.packed(), scale_rule, amax, seed);
    else
        unquantized = norm_fwd_op.call(x, weight, residual, bias, eps, zero_centered,
                                       subtract_mean ? "layer" : "rms", {});
    return made;
}

ProducedGradients produce_backward(const Tensor &dy, const Tensor &s, const OptionalTensor &dsum,
                                   const OptionalTensor &weight, const Options &options,
                                   const Wanted &wanted, const Request &request) {
    const auto &[eps, zero_centered, subtract_mean] = options;
    const auto &[amax, seed, scale_rule] = request.rounding;
    const std::array mask{request.needs_original, wanted.dweight, wanted.dresidual};
    ProducedGradients made{operand_like(dy, request), {}, {}, {}};
    auto unquantized = std::tie(made.dx.original, made.dweight, made.dresidual, made.dbias);
    if (wants_copies(request))
        std::tuple_cat(unquantized, results_in(made.dx.quantized)) =
            Adapted<quantize_bwd<false>>{"turbofan::_norm_quantize_bwd"}.call(
                dy, dsum, s, weight, eps, zero_centered, subtract_mean, mask, wanted.bias_dtype,
                request.layout.packed(), scale_rule, amax, seed);
    else
        unquantized = norm_bwd_op.call(dy, dsum, s, weight, eps, zero_centered, subtract_mean, mask,
                                       wanted.bias_dtype);
    return made;
}

} // namespace turbofan::norm
