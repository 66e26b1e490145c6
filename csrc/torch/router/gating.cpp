// A router's fp32 logits from 16-bit factors, with no fp32 product in either pass. The backward
// takes dlogits as two 16-bit parts, which hold 16 of its bits in bf16 and up to 22 in fp16.
#include <ATen/ops/add.h>

#include "common/rows.h"
#include "linear/linear.h"
#include "route.h"

namespace turbofan::router {
namespace {

// (parts, doubled) of tfan_gating_factors_params, as matrices.
template <bool IsMeta>
std::tuple<Tensor, Tensor> gating_factors(const Tensor &dlogits, const Tensor &weight,
                                          std::array<bool, 1> doubles) {
    check_floating("weight", weight, "dlogits", dlogits);
    check_dimensions("weight", weight, 2, "experts and features");
    check_dtype("dlogits", dlogits, at::kFloat, "dlogits", dlogits);
    check_shape("dlogits", dlogits, {dlogits.sym_size(0), weight.sym_size(0)},
                "as weight has rows");
    const c10::SymInt twice = 2 * weight.sym_size(0);
    Tensor parts = at::empty_symint({dlogits.sym_size(0), twice}, weight.options()), doubled;
    if (doubles[0]) doubled = at::empty_symint({twice, weight.sym_size(1)}, weight.options());
    if (IsMeta) return {parts, doubled};

    const Tensor gradient = dlogits.contiguous(), rows = weight.contiguous();
    const tfan_gating_factors_params p{.tokens = gradient.size(0),
                                       .experts = rows.size(0),
                                       .features = rows.size(1),
                                       .dtype = dtype_of(rows),
                                       .dlogits = array_of<float>(gradient),
                                       .weight = data_of(rows),
                                       .parts = data_of(parts),
                                       .doubled = data_of(doubled)};
    const Call call(gradient);
    raise_unless_ok(tfan_gating_factors(&p, &call.device));
    return {parts, doubled};
}

// a b^T + bias
Tensor product(const Tensor &a, const Tensor &b, at::ScalarType dtype,
               const OptionalTensor &bias = {}) {
    return linear::multiply(linear::unquantized(a), linear::unquantized(b), bias, a.sym_size(0),
                            b.sym_size(0), a.sym_size(1), dtype);
}

Tensor with_rows_of(const Tensor &like, const Tensor &matrix) {
    return matrix.view_symint(with_columns(like, matrix.sym_size(1)));
}

struct Gating : torch::autograd::Function<Gating> {
    static Tensor forward(AutogradContext *ctx, const Tensor &x, const Tensor &weight,
                          const OptionalTensor &bias) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        ctx->save_for_backward({x, weight});
        ctx->saved_data["has_bias"] = bias.has_value();
        return with_rows_of(x, product(as_matrix(x), weight, at::kFloat, bias));
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        const Tensor &x = saved[0], &weight = saved[1], dlogits = as_matrix(grads[0]);
        const auto wanted =
            needs_input_grads(ctx, {true, true, ctx->saved_data["has_bias"].toBool()});
        const auto [parts, doubled] =
            Adapted<gating_factors<false>>{"turbofan::_gating_factors"}.call(dlogits, weight,
                                                                             {wanted[0]});
        variable_list results(3);
        if (wanted[0]) results[0] = with_rows_of(x, product(parts, doubled.t(), x.scalar_type()));
        if (wanted[1]) {
            const Tensor pairs = product(parts.t(), as_matrix(x).t(), at::kFloat)
                                     .view_symint({weight.sym_size(0), 2, weight.sym_size(1)});
            results[1] = empty_like_shape(weight);
            at::add_out(results[1], pairs.select(1, 0), pairs.select(1, 1));
        }
        if (wanted[2]) results[2] = dlogits.sum(0);
        return results;
    }
};

Tensor gating(const Tensor &x, const Tensor &weight, const OptionalTensor &bias) {
    TORCH_CHECK_TYPE(x.scalar_type() == at::kBFloat16 || x.scalar_type() == at::kHalf, "x is ",
                     dtype_name(x.scalar_type()), "; it must be bfloat16 or float16");
    check_has_rows("x", x);
    check_same_dtype("weight", weight, "x", x);
    check_shape("weight", weight, {weight.sym_size(0), x.sym_size(-1)}, "with x's features");
    if (bias) {
        check_floating("bias", *bias, "x", x);
        check_shape("bias", *bias, {weight.sym_size(0)}, "as weight has rows");
    }
    return Gating::apply(x, weight, bias);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_gating(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
    library.impl("_gating", TORCH_FN(gating));

    define(library, "_gating_factors(Tensor dlogits, Tensor weight, bool[1] doubles) -> "
                    "(Tensor? parts, Tensor? doubled)");
    implement_adapted<gating_factors<false>, gating_factors<true>>(library, "_gating_factors");
    refuse_double_backward(library, "_gating_factors");
}

} // namespace
} // namespace turbofan::router
