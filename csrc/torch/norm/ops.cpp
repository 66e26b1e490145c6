// The norms that return their results, and their gradients. The public operators of one norm are
// all made of _norm_fwd and _norm_bwd.
#include "call.h"
#include "common/registration.h"

namespace turbofan {
namespace {

using Pair = std::tuple<Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Tensor empty_if(bool wanted, const Tensor &like) {
    return wanted ? empty_like_shape(like) : Tensor();
}

// ---- One norm

bool subtracts_mean(std::string_view kind) {
    TORCH_CHECK_VALUE(kind == "rms" || kind == "layer", "kind is '", kind,
                      "'; it must be 'rms' or 'layer'");
    return kind == "layer";
}

Pair norm_fwd_meta(const Tensor &x, const Tensor &weight, const OptionalTensor &residual,
                   const OptionalTensor &bias, double eps, bool, std::string_view, Hint) {
    check_norm_input("x", x, "weight", weight);
    check_eps("eps", eps);
    if (residual) check_residual(*residual, x);
    if (bias) check_vector("bias", *bias, "x", x);
    return {empty_like_shape(x), residual ? empty_like_shape(*residual) : Tensor()};
}

Pair norm_fwd(const Tensor &x, const Tensor &weight, const OptionalTensor &residual,
              const OptionalTensor &bias, double eps, bool zero_centered, std::string_view kind,
              Hint pdl) {
    auto [y, sum] = norm_fwd_meta(x, weight, residual, bias, eps, zero_centered, kind, pdl);
    NormForward norm{{eps, zero_centered, subtracts_mean(kind)},
                     x,
                     weight,
                     y,
                     residual.value_or(Tensor()),
                     sum,
                     bias.value_or(Tensor())};
    run_forward(pdl, norm);
    return {y, sum};
}

// `wanted` is for dx, dweight and dresidual. A bias dtype asks for dbias.
Four norm_bwd_meta(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
                   const Tensor &weight, double, bool, bool, std::array<bool, 3> wanted,
                   std::optional<at::ScalarType> bias_dtype) {
    check_norm_input("dy", dy, "weight", weight);
    check_residual(s, dy);
    if (dsum) check_twin("dsum", *dsum, "s", s);
    const Tensor dbias = bias_dtype ? empty_like_shape(weight, *bias_dtype) : Tensor();
    if (bias_dtype) check_floating("dbias", dbias, "dbias", dbias);
    return {empty_if(wanted[0], dy), empty_if(wanted[1], weight), empty_if(wanted[2], s), dbias};
}

Four norm_bwd(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s, const Tensor &weight,
              double eps, bool zero_centered, bool subtract_mean, std::array<bool, 3> wanted,
              std::optional<at::ScalarType> bias_dtype) {
    auto [dx, dweight, dresidual, dbias] =
        norm_bwd_meta(dy, dsum, s, weight, eps, zero_centered, subtract_mean, wanted, bias_dtype);
    NormBackward norm{{eps, zero_centered, subtract_mean},
                      dy,
                      s,
                      weight,
                      dx,
                      dweight,
                      dsum.value_or(Tensor()),
                      dresidual,
                      dbias};
    run_backward(norm);
    return {dx, dweight, dresidual, dbias};
}

constexpr Adapted<norm_fwd> norm_fwd_op{"turbofan::_norm_fwd"};
constexpr Adapted<norm_bwd> norm_bwd_op{"turbofan::_norm_bwd"};

struct Norm : torch::autograd::Function<Norm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &x, const Tensor &weight,
                                 const OptionalTensor &residual, const OptionalTensor &bias,
                                 double eps, bool zero_centered, std::string_view kind, Hint pdl) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        auto [y, sum] = norm_fwd_op.call(x, weight, residual, bias, eps, zero_centered, kind, pdl);
        ctx->save_for_backward({residual ? sum : x, weight});
        ctx->saved_data["options"] = std::tuple{eps, zero_centered, subtracts_mean(kind)};
        if (bias) ctx->saved_data["bias_dtype"] = bias->scalar_type();
        ctx->set_materialize_grads(false);
        return residual ? variable_list{y, sum} : variable_list{y};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        // Autograd numbers only the tensors that were given: x, weight, residual and bias.
        const bool has_residual = grads.size() == 2,
                   has_bias = ctx->saved_data.count("bias_dtype") != 0;
        const Tensor &dy = grads[0], dsum = has_residual ? grads[1] : Tensor();
        if (!dy.defined()) return {dsum, {}, dsum, {}, {}, {}, {}, {}};

        const variable_list saved = ctx->get_saved_variables();
        const auto [eps, zero_centered, subtract_mean] =
            ctx->saved_data["options"].to<std::tuple<double, bool, bool>>();
        const bool wants_dresidual = has_residual && ctx->needs_input_grad(2);
        const bool dx_serves =
            ctx->needs_input_grad(0) && saved[0].scalar_type() == dy.scalar_type();
        auto [dx, dweight, dresidual, dbias] = norm_bwd_op.call(
            dy, if_defined(dsum), saved[0], saved[1], eps, zero_centered, subtract_mean,
            {ctx->needs_input_grad(0), ctx->needs_input_grad(1), wants_dresidual && !dx_serves},
            has_bias && ctx->needs_input_grad(has_residual ? 3 : 2)
                ? std::optional(ctx->saved_data["bias_dtype"].toScalarType())
                : std::nullopt);
        return {dx, dweight, wants_dresidual && dx_serves ? dx : dresidual, dbias, {}, {}, {}, {}};
    }
};

Pair norm_fwd_autograd(const Tensor &x, const Tensor &weight, const OptionalTensor &residual,
                       const OptionalTensor &bias, double eps, bool zero_centered,
                       std::string_view kind, Hint pdl) {
    if (any_needs_gradient(x, weight, residual, bias)) {
        const variable_list results =
            Norm::apply(x, weight, residual, bias, eps, zero_centered, kind, pdl);
        return {results[0], residual ? results[1] : Tensor()};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return norm_fwd_op.call(x, weight, residual, bias, eps, zero_centered, kind, pdl);
}

Tensor rmsnorm(const Tensor &x, const Tensor &weight, double eps, bool zero_centered, Hint pdl) {
    return std::get<0>(norm_fwd_op.call(x, weight, {}, {}, eps, zero_centered, "rms", pdl));
}

Pair add_rmsnorm(const Tensor &x, const Tensor &residual, const Tensor &weight, double eps,
                 bool zero_centered, Hint pdl) {
    TORCH_CHECK_TYPE(residual.defined(), "residual is None; it must be a tensor");
    return norm_fwd_op.call(x, weight, residual, {}, eps, zero_centered, "rms", pdl);
}

Tensor layernorm(const Tensor &x, const Tensor &weight, const OptionalTensor &bias, double eps,
                 bool zero_centered) {
    return std::get<0>(norm_fwd_op.call(x, weight, {}, bias, eps, zero_centered, "layer", {}));
}

Pair add_layernorm(const Tensor &x, const Tensor &residual, const Tensor &weight,
                   const OptionalTensor &bias, double eps, bool zero_centered) {
    TORCH_CHECK_TYPE(residual.defined(), "residual is None; it must be a tensor");
    return norm_fwd_op.call(x, weight, residual, bias, eps, zero_centered, "layer", {});
}

Tensor gemma_rmsnorm(const Tensor &x, const Tensor &weight, double eps, Hint pdl) {
    return rmsnorm(x, weight, eps, true, pdl);
}

Pair gemma_add_rmsnorm(const Tensor &x, const Tensor &residual, const Tensor &weight, double eps,
                       Hint pdl) {
    return add_rmsnorm(x, residual, weight, eps, true, pdl);
}

// ---- Two norms in one launch

Pair dual_fwd_meta(const Tensor &x1, const Tensor &weight1, const Tensor &x2, const Tensor &weight2,
                   double eps1, std::optional<double> eps2, Hint) {
    check_dual_inputs(x1, weight1, x2, weight2, eps1, eps2);
    return {empty_like_shape(x1), empty_like_shape(x2)};
}

Pair dual_fwd(const Tensor &x1, const Tensor &weight1, const Tensor &x2, const Tensor &weight2,
              double eps1, std::optional<double> eps2, Hint pdl) {
    auto [y1, y2] = dual_fwd_meta(x1, weight1, x2, weight2, eps1, eps2, pdl);
    NormForward first{{eps1}, x1, weight1, y1}, second{{eps2.value_or(eps1)}, x2, weight2, y2};
    run_forward(pdl, first, second);
    return {y1, y2};
}

Four dual_bwd_meta(const Tensor &dy1, const Tensor &dy2, const Tensor &x1, const Tensor &weight1,
                   const Tensor &x2, const Tensor &weight2, double eps1, double eps2,
                   std::array<bool, 4> wanted) {
    check_dual_inputs(x1, weight1, x2, weight2, eps1, eps2);
    check_twin("dy1", dy1, "x1", x1);
    check_twin("dy2", dy2, "x2", x2);
    return {empty_if(wanted[0], x1), empty_if(wanted[1], weight1), empty_if(wanted[2], x2),
            empty_if(wanted[3], weight2)};
}

Four dual_bwd(const Tensor &dy1, const Tensor &dy2, const Tensor &x1, const Tensor &weight1,
              const Tensor &x2, const Tensor &weight2, double eps1, double eps2,
              std::array<bool, 4> wanted) {
    auto [dx1, dweight1, dx2, dweight2] =
        dual_bwd_meta(dy1, dy2, x1, weight1, x2, weight2, eps1, eps2, wanted);
    NormBackward first{{eps1}, dy1, x1, weight1, dx1, dweight1},
        second{{eps2}, dy2, x2, weight2, dx2, dweight2};
    run_backward(first, second);
    return {dx1, dweight1, dx2, dweight2};
}

const auto &dual_fwd_op() { return dispatched<dual_fwd>("turbofan::dual_rmsnorm"); }

struct DualNorm : torch::autograd::Function<DualNorm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &x1, const Tensor &weight1,
                                 const Tensor &x2, const Tensor &weight2, double eps1, double eps2,
                                 Hint pdl) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        auto [y1, y2] = dual_fwd_op().call(x1, weight1, x2, weight2, eps1, eps2, pdl);
        ctx->save_for_backward({x1, weight1, x2, weight2});
        ctx->saved_data["eps"] = std::vector{eps1, eps2};
        ctx->set_materialize_grads(false);
        if (!x1.requires_grad() && !weight1.requires_grad()) ctx->mark_non_differentiable({y1});
        if (!x2.requires_grad() && !weight2.requires_grad()) ctx->mark_non_differentiable({y2});
        return {y1, y2};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &dy) {
        const variable_list saved = ctx->get_saved_variables();
        const std::vector<double> eps = ctx->saved_data["eps"].toDoubleVector();
        std::array<bool, 4> wanted{};
        for (size_t i = 0; i < wanted.size(); i++)
            wanted[i] = dy[i / 2].defined() && ctx->needs_input_grad(i);
        const std::array active{wanted[0] || wanted[1], wanted[2] || wanted[3]};

        variable_list grads(7);
        if (active[0] && active[1]) {
            std::tie(grads[0], grads[1], grads[2], grads[3]) =
                Adapted<dual_bwd>{"turbofan::_dual_rmsnorm_bwd"}.call(
                    dy[0], dy[1], saved[0], saved[1], saved[2], saved[3], eps[0], eps[1], wanted);
        } else if (active[0] || active[1]) {
            const size_t norm = active[0] ? 0 : 1, x = 2 * norm, weight = x + 1;
            std::tie(grads[x], grads[weight], std::ignore, std::ignore) =
                norm_bwd_op.call(dy[norm], {}, saved[x], saved[weight], eps[norm], false, false,
                                 {wanted[x], wanted[weight], false}, {});
        }
        return grads;
    }
};

Pair dual_fwd_autograd(const Tensor &x1, const Tensor &weight1, const Tensor &x2,
                       const Tensor &weight2, double eps1, std::optional<double> eps2, Hint pdl) {
    if (any_needs_gradient(x1, weight1, x2, weight2)) {
        const variable_list results =
            DualNorm::apply(x1, weight1, x2, weight2, eps1, eps2.value_or(eps1), pdl);
        return {results[0], results[1]};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return dual_fwd_op().call(x1, weight1, x2, weight2, eps1, eps2, pdl);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "rmsnorm(Tensor x, Tensor weight, float eps=1e-6, *, bool zero_centered=False, "
                    "bool? enable_pdl=None) -> Tensor");
    library.impl("rmsnorm", TORCH_FN(rmsnorm));
    define(library, "add_rmsnorm(Tensor x, Tensor residual, Tensor weight, float eps=1e-6, *, "
                    "bool zero_centered=False, bool? enable_pdl=None) -> (Tensor, Tensor)");
    library.impl("add_rmsnorm", TORCH_FN(add_rmsnorm));
    define(library, "layernorm(Tensor x, Tensor weight, Tensor? bias=None, float eps=1e-6, *, "
                    "bool zero_centered=False) -> Tensor");
    library.impl("layernorm", TORCH_FN(layernorm));
    define(library, "add_layernorm(Tensor x, Tensor residual, Tensor weight, Tensor? bias=None, "
                    "float eps=1e-6, *, bool zero_centered=False) -> (Tensor, Tensor)");
    library.impl("add_layernorm", TORCH_FN(add_layernorm));
    define(library, "gemma_rmsnorm(Tensor x, Tensor weight, float eps=1e-6, *, bool? "
                    "enable_pdl=None) -> Tensor");
    library.impl("gemma_rmsnorm", TORCH_FN(gemma_rmsnorm));
    define(library,
           "gemma_add_rmsnorm(Tensor x, Tensor residual, Tensor weight, float eps=1e-6, *, "
           "bool? enable_pdl=None) -> (Tensor, Tensor)");
    library.impl("gemma_add_rmsnorm", TORCH_FN(gemma_add_rmsnorm));

    define(library, "_norm_fwd(Tensor x, Tensor weight, Tensor? residual, Tensor? bias, float eps, "
                    "bool zero_centered, str kind, bool? enable_pdl) -> (Tensor? y, Tensor? sum)");
    implement_adapted<norm_fwd, norm_fwd_meta>(library, "_norm_fwd");
    implement_autograd<adapted<norm_fwd_autograd>>(library, "_norm_fwd");
    define(library, "_norm_bwd(Tensor dy, Tensor? dsum, Tensor s, Tensor weight, float eps, "
                    "bool zero_centered, bool subtract_mean, bool[3] wanted, int? bias_dtype) "
                    "-> (Tensor? dx, Tensor? dweight, Tensor? dresidual, Tensor? dbias)");
    implement_adapted<norm_bwd, norm_bwd_meta>(library, "_norm_bwd");
    refuse_double_backward(library, "_norm_bwd");

    define(library,
           "dual_rmsnorm(Tensor x1, Tensor weight1, Tensor x2, Tensor weight2, float eps1=1e-6, "
           "float? eps2=None, *, bool? enable_pdl=None) -> (Tensor, Tensor)");
    implement<dual_fwd, dual_fwd_meta>(library, "dual_rmsnorm");
    implement_autograd<dual_fwd_autograd>(library, "dual_rmsnorm");
    define(library,
           "_dual_rmsnorm_bwd(Tensor dy1, Tensor dy2, Tensor x1, Tensor weight1, Tensor x2, "
           "Tensor weight2, float eps1, float eps2, bool[4] wanted) "
           "-> (Tensor? dx1, Tensor? dweight1, Tensor? dx2, Tensor? dweight2)");
    implement_adapted<dual_bwd, dual_bwd_meta>(library, "_dual_rmsnorm_bwd");
    refuse_double_backward(library, "_dual_rmsnorm_bwd");
}

} // namespace
} // namespace turbofan
