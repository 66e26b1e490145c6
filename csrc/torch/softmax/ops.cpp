// scaled_softmax and its gradient. Each operator has a Meta kernel, which checks the arguments and
// allocates the results, and a kernel that calls it and then has the C API fill them.
#include <ATen/ExpandUtils.h>

#include "common/registration.h"
#include "common/rows.h"

namespace turbofan::softmax {
namespace {

// ---- Forward

void check_broadcasts(const char *name, const Tensor &t, const Tensor &x) {
    TORCH_CHECK_VALUE(at::is_expandable_to(t.sym_sizes(), x.sym_sizes()), name, " has shape ",
                      t.sym_sizes(), "; it must broadcast to x's, ", x.sym_sizes());
}

Tensor softmax_fwd_meta(const Tensor &x, double scale, const OptionalTensor &mask,
                        const OptionalTensor &bias, bool causal) {
    check_floating("x", x, "x", x);
    check_has_rows("x", x);
    TORCH_CHECK_VALUE(!causal || x.dim() >= 2, "x has shape ", x.sym_sizes(),
                      "; causal needs at least two dimensions, queries and keys");
    if (mask) {
        check_dtype("mask", *mask, at::kBool, "x", x,
                    ", True where a column is kept. Pass an additive mask as bias");
        check_broadcasts("mask", *mask, x);
    }
    if (bias) {
        check_floating("bias", *bias, "x", x);
        check_broadcasts("bias", *bias, x);
    }
    raise_unless_ok(tfan_check_softmax_scale(static_cast<float>(scale)));
    return empty_like_shape(x);
}

Tensor run_softmax(Tensor x, double scale, const OptionalTensor &mask, const OptionalTensor &bias,
                   bool causal, int64_t later_rows) {
    Tensor y = softmax_fwd_meta(x, scale, mask, bias, causal);
    Tensor full_mask = mask ? mask->expand(x.sizes()) : Tensor();
    Tensor full_bias = bias ? bias->expand(x.sizes()) : Tensor();
    const RowLayout layout{&x, &full_mask, &full_bias, &y};
    const tfan_softmax_fwd_params p{.shape = layout.shape,
                                    .x = layout.rows(x),
                                    .mask = layout.rows(full_mask),
                                    .bias = layout.rows(full_bias),
                                    .y = layout.rows(y),
                                    .scale = static_cast<float>(scale),
                                    .causal_rows = causal ? x.size(-2) : 0,
                                    .later_rows = later_rows};
    const Call call(x);
    raise_unless_ok(tfan_softmax_fwd(&p, &call.device));
    return y;
}

Tensor softmax_fwd(const Tensor &x, double scale, const OptionalTensor &mask,
                   const OptionalTensor &bias, bool causal) {
    return run_softmax(x, scale, mask, bias, causal, 0);
}

// For a DTensor's shard of the queries, whose gradient is the whole call's business.
template <bool IsMeta>
// The dispatcher takes no SymInt reference. NOLINTNEXTLINE(performance-unnecessary-value-param)
Tensor causal_softmax_of_slice(const Tensor &x, c10::SymInt later_rows, double scale,
                               const OptionalTensor &mask, const OptionalTensor &bias) {
    return IsMeta ? softmax_fwd_meta(x, scale, mask, bias, true)
                  : run_softmax(x, scale, mask, bias, true, later_rows.expect_int());
}

// ---- Backward. `wanted` is for the results: (dx, dlogits).

std::tuple<Tensor, Tensor> softmax_bwd_meta(const Tensor &dy, const Tensor &y, double,
                                            std::array<bool, 2> wanted,
                                            at::ScalarType dlogits_dtype) {
    check_floating("y", y, "y", y);
    check_has_rows("y", y);
    check_like("dy", dy, "y", y);
    const Tensor dlogits = wanted[1] ? empty_like_shape(y, dlogits_dtype) : Tensor();
    if (wanted[1]) check_floating("dlogits", dlogits, "y", y);
    return {wanted[0] ? empty_like_shape(y) : Tensor(), dlogits};
}

std::tuple<Tensor, Tensor> softmax_bwd(const Tensor &given_dy, const Tensor &given_y, double scale,
                                       std::array<bool, 2> wanted, at::ScalarType dlogits_dtype) {
    Tensor dy = given_dy, y = given_y;
    auto [dx, dlogits] = softmax_bwd_meta(dy, y, scale, wanted, dlogits_dtype);
    const RowLayout layout{&y, &dy, &dx, &dlogits};
    const tfan_softmax_bwd_params p{.shape = layout.shape,
                                    .y = layout.rows(y),
                                    .dy = layout.rows(dy),
                                    .dx = layout.rows(dx),
                                    .dlogits = layout.rows(dlogits),
                                    .scale = static_cast<float>(scale)};
    const Call call(y);
    raise_unless_ok(tfan_softmax_bwd(&p, &call.device));
    return {dx, dlogits};
}

// ---- Autograd. It calls the operators through the dispatcher, so that compilers can trace them.

struct Softmax : torch::autograd::Function<Softmax> {
    static Tensor forward(AutogradContext *ctx, const Tensor &x, const OptionalTensor &bias,
                          const OptionalTensor &mask, double scale, bool causal) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        Tensor y =
            dispatched<softmax_fwd>("turbofan::scaled_softmax").call(x, scale, mask, bias, causal);
        ctx->save_for_backward({y});
        ctx->saved_data["scale"] = scale;
        if (bias) {
            // Autograd sums dlogits to the bias's shape and casts it. Such a sum is taken in fp32.
            const bool summed = !TORCH_GUARD_OR_FALSE(bias->sym_numel().sym_eq(x.sym_numel()));
            ctx->saved_data["dlogits_dtype"] = summed ? at::kFloat : bias->scalar_type();
        }
        return y;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        auto &saved = ctx->saved_data;
        const auto wanted = needs_input_grads(ctx, {true, saved.count("dlogits_dtype") != 0});
        auto [dx, dlogits] = Adapted<softmax_bwd>{"turbofan::_softmax_bwd"}.call(
            grads[0], ctx->get_saved_variables()[0], saved["scale"].toDouble(), wanted,
            wanted[1] ? saved["dlogits_dtype"].toScalarType() : at::kFloat);
        return {dx, dlogits, {}, {}, {}};
    }
};

Tensor record_softmax(const Tensor &x, double scale, const OptionalTensor &mask,
                      const OptionalTensor &bias, bool causal) {
    return Softmax::apply(x, bias, mask, scale, causal);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library,
           "scaled_softmax(Tensor x, float scale=1.0, *, Tensor? mask=None, Tensor? bias=None, "
           "bool causal=False) -> Tensor");
    implement<softmax_fwd, softmax_fwd_meta>(library, "scaled_softmax");
    implement_autograd<record_softmax>(library, "scaled_softmax");

    const char *slice = "_causal_softmax_of_slice";
    define(library, "_causal_softmax_of_slice(Tensor x, SymInt later_rows, float scale=1.0, *, "
                    "Tensor? mask=None, Tensor? bias=None) -> Tensor");
    implement<causal_softmax_of_slice<false>, causal_softmax_of_slice<true>>(library, slice);
    refuse_double_backward(library, slice);

    define(library, "_softmax_bwd(Tensor dy, Tensor y, float scale, bool[2] wanted, "
                    "int dlogits_dtype) -> (Tensor? dx, Tensor? dlogits)");
    implement_adapted<softmax_bwd, softmax_bwd_meta>(library, "_softmax_bwd");
    refuse_double_backward(library, "_softmax_bwd");
}

} // namespace
} // namespace turbofan::softmax
