// The norms that feed a linear layer: they give their result, or their input's gradient, quantised.
#include "common/rows.h"
#include "ops.h"

namespace turbofan::norm {
namespace {

template <typename Own> using WithQuantized = decltype(std::tuple_cat(Own(), QuantizedResults()));

template <bool IsMeta>
WithQuantized<Pair> quantize_fwd(const Tensor &x, const OptionalTensor &weight,
                                 const OptionalTensor &residual, const OptionalTensor &bias,
                                 double eps, bool zero_centered, bool subtract_mean, bool wants_y,
                                 at::IntArrayRef layout, int64_t scale_rule,
                                 const OptionalTensor &amax, const OptionalTensor &seed) {
    const Rounding rounding{amax, seed, static_cast<tfan_scale_rule>(scale_rule)};
    Forward norm =
        empty_forward(x, weight, residual, bias, {eps, zero_centered, subtract_mean}, wants_y);
    const Quantized y = empty_produced(layout, rounding, row_count(x), x.sym_size(-1), x);
    if (!IsMeta) run(norm, request_params(y, rounding));
    return std::tuple_cat(Pair(norm.y, norm.sum), y.results());
}

template <bool IsMeta>
WithQuantized<Four> quantize_bwd(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
                                 const OptionalTensor &weight, double eps, bool zero_centered,
                                 bool subtract_mean, std::array<bool, 3> wanted,
                                 std::optional<at::ScalarType> bias_dtype, at::IntArrayRef layout,
                                 int64_t scale_rule, const OptionalTensor &amax,
                                 const OptionalTensor &seed) {
    const Rounding rounding{amax, seed, static_cast<tfan_scale_rule>(scale_rule)};
    Backward norm = empty_backward(dy, dsum, s, weight, {eps, zero_centered, subtract_mean}, wanted,
                                   bias_dtype);
    const Quantized dx = empty_produced(layout, rounding, row_count(dy), dy.sym_size(-1), dy);
    if (!IsMeta) run(norm, request_params(dx, rounding));
    return std::tuple_cat(Four(norm.dx, norm.dweight, norm.dresidual, norm.dbias), dx.results());
}

// Of a matrix with the shape and dtype of `like`, and so far without its data.
Operand operand_like(const char *name, const Tensor &like, const Request &request) {
    check_has_rows(name, like);
    return {{request.layout}, row_count(like), like.sym_size(-1), like.scalar_type()};
}

auto results_in(Quantized &q) {
    return std::tie(q.plain.data, q.plain.scales, q.transposed.data, q.transposed.scales, q.amax);
}

void add_to_totals(ProducedGradients &made, Backward norm, const Wanted &wanted,
                   const Request &request) {
    norm.dweight = wanted.totals[0], norm.dbias = wanted.totals[1];
    norm.accumulation = wanted.accumulation;
    made.dx.original = norm.dx, made.dresidual = norm.dresidual;
    if (!request.layout.has_copies()) return run(norm);
    made.dx.quantized = empty_produced(request.layout.packed(), request.rounding,
                                       row_count(norm.dy), norm.dy.sym_size(-1), norm.dy);
    run(norm, request_params(made.dx.quantized, request.rounding));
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
    Produced made{operand_like("x", x, request), {}};
    auto unquantized = std::tie(made.y.original, made.sum);
    if (request.layout.has_copies())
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
    ProducedGradients made{operand_like("dy", dy, request), {}, {}, {}};
    auto unquantized = std::tie(made.dx.original, made.dweight, made.dresidual, made.dbias);
    if (wanted.accumulation.adds)
        add_to_totals(made,
                      empty_backward(dy, dsum, s, weight, options, {mask[0], false, mask[2]}, {}),
                      wanted, request);
    else if (request.layout.has_copies())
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
