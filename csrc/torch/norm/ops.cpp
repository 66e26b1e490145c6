// The norms that return their results, and their gradients. The public operators of one norm are
// all made of _norm_fwd and _norm_bwd.
#include "ops.h"

#include "common/rows.h"
#include "common/vector_totals.h"

namespace turbofan::norm {
namespace {

Tensor empty_if(bool wanted, const Tensor &like) {
    return wanted ? empty_like_shape(like) : Tensor();
}

// ---- One norm

bool subtracts_mean(std::string_view kind) {
    TORCH_CHECK_VALUE(kind == "rms" || kind == "layer", "kind is '", kind,
                      "'; it must be 'rms' or 'layer'");
    return kind == "layer";
}

Pair norm_fwd_meta(const Tensor &x, const OptionalTensor &weight, const OptionalTensor &residual,
                   const OptionalTensor &bias, double eps, bool, std::string_view, EnablePdl) {
    const Forward norm = empty_forward(x, weight, residual, bias, {eps}, true);
    return {norm.y, norm.sum};
}

Four norm_bwd_meta(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
                   const OptionalTensor &weight, double eps, bool, bool, std::array<bool, 3> wanted,
                   std::optional<at::ScalarType> bias_dtype) {
    const Backward norm = empty_backward(dy, dsum, s, weight, {eps}, wanted, bias_dtype);
    return {norm.dx, norm.dweight, norm.dresidual, norm.dbias};
}

struct Norm : torch::autograd::Function<Norm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &x,
                                 const OptionalTensor &weight, const OptionalTensor &residual,
                                 const OptionalTensor &bias, double eps, bool zero_centered,
                                 std::string_view kind, EnablePdl pdl) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        auto [y, sum] = norm_fwd_op.call(x, weight, residual, bias, eps, zero_centered, kind, pdl);
        ctx->save_for_backward({residual ? sum : x, weight.value_or(Tensor())});
        ctx->saved_data["options"] = std::tuple{eps, zero_centered, subtracts_mean(kind)};
        if (bias) ctx->saved_data["bias_dtype"] = bias->scalar_type();
        ctx->set_materialize_grads(false);
        return residual ? variable_list{y, sum} : variable_list{y};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const bool has_residual = grads.size() == 2;
        const Tensor &dy = grads[0], dsum = has_residual ? grads[1] : Tensor();
        if (!dy.defined()) return {dsum, {}, dsum, {}, {}, {}, {}, {}};

        const variable_list saved = ctx->get_saved_variables();
        const Tensor &s = saved[0];
        const OptionalTensor weight = if_defined(saved[1]);
        const auto [eps, zero_centered, subtract_mean] =
            ctx->saved_data["options"].to<std::tuple<double, bool, bool>>();
        const auto [wants_dx, wants_dweight, wants_dresidual, wants_dbias] =
            needs_input_grads(ctx, {true, weight.has_value(), has_residual,
                                    ctx->saved_data.count("bias_dtype") != 0});
        const bool dx_serves = wants_dresidual && wants_dx && s.scalar_type() == dy.scalar_type();
        VectorTotals::Edges edges;
        if (wants_dweight) edges[0] = 1;
        if (wants_dbias) edges[1] = 1 + weight.has_value() + has_residual;
        if (const auto found = VectorTotals::find<Norm>(ctx, edges, {dy, dsum, s})) {
            const ProducedGradients made = produce_backward(
                dy, s, if_defined(dsum), weight, {eps, zero_centered, subtract_mean},
                {.dresidual = wants_dresidual && !dx_serves,
                 .accumulation = found.accumulation,
                 .totals = found.totals},
                {.needs_original = wants_dx});
            const Tensor &dx = made.dx.original;
            return {dx, found.zero(0), dx_serves ? dx : made.dresidual, found.zero(1), {}, {}, {},
                    {}};
        }
        auto [dx, dweight, dresidual, dbias] = norm_bwd_op.call(
            dy, if_defined(dsum), s, weight, eps, zero_centered, subtract_mean,
            {wants_dx, wants_dweight, wants_dresidual && !dx_serves},
            wants_dbias ? std::optional(ctx->saved_data["bias_dtype"].toScalarType())
                        : std::nullopt);
        return {dx, dweight, dx_serves ? dx : dresidual, dbias, {}, {}, {}, {}};
    }
};

Pair record_norm(const Tensor &x, const OptionalTensor &weight, const OptionalTensor &residual,
                 const OptionalTensor &bias, double eps, bool zero_centered, std::string_view kind,
                 EnablePdl pdl) {
    const variable_list results =
        Norm::apply(x, weight, residual, bias, eps, zero_centered, kind, pdl);
    return {results[0], residual ? results[1] : Tensor()};
}

Tensor rmsnorm(const Tensor &x, const OptionalTensor &weight, double eps, bool zero_centered,
               EnablePdl pdl) {
    return std::get<0>(norm_fwd_op.call(x, weight, {}, {}, eps, zero_centered, "rms", pdl));
}

Pair add_rmsnorm(const Tensor &x, const Tensor &residual, const OptionalTensor &weight, double eps,
                 bool zero_centered, EnablePdl pdl) {
    TORCH_CHECK_TYPE(residual.defined(), "residual is None; it must be a tensor");
    return norm_fwd_op.call(x, weight, residual, {}, eps, zero_centered, "rms", pdl);
}

Tensor layernorm(const Tensor &x, const OptionalTensor &weight, const OptionalTensor &bias,
                 double eps, bool zero_centered) {
    return std::get<0>(norm_fwd_op.call(x, weight, {}, bias, eps, zero_centered, "layer", {}));
}

Pair add_layernorm(const Tensor &x, const Tensor &residual, const OptionalTensor &weight,
                   const OptionalTensor &bias, double eps, bool zero_centered) {
    TORCH_CHECK_TYPE(residual.defined(), "residual is None; it must be a tensor");
    return norm_fwd_op.call(x, weight, residual, bias, eps, zero_centered, "layer", {});
}

Tensor gemma_rmsnorm(const Tensor &x, const OptionalTensor &weight, double eps, EnablePdl pdl) {
    return rmsnorm(x, weight, eps, true, pdl);
}

Pair gemma_add_rmsnorm(const Tensor &x, const Tensor &residual, const OptionalTensor &weight,
                       double eps, EnablePdl pdl) {
    return add_rmsnorm(x, residual, weight, eps, true, pdl);
}

// ---- Two norms in one launch

Pair dual_fwd_meta(const Tensor &x1, const OptionalTensor &weight1, const Tensor &x2,
                   const OptionalTensor &weight2, double eps1, std::optional<double> eps2,
                   EnablePdl) {
    check_dual_inputs(x1, weight1, x2, weight2, eps1, eps2);
    return {empty_like_shape(x1), empty_like_shape(x2)};
}

Pair dual_fwd(const Tensor &x1, const OptionalTensor &weight1, const Tensor &x2,
              const OptionalTensor &weight2, double eps1, std::optional<double> eps2,
              EnablePdl pdl) {
    auto [y1, y2] = dual_fwd_meta(x1, weight1, x2, weight2, eps1, eps2, pdl);
    Forward first{{eps1}, x1, weight1.value_or(Tensor()), y1};
    Forward second{{eps2.value_or(eps1)}, x2, weight2.value_or(Tensor()), y2};
    run(first, second, pdl);
    return {y1, y2};
}

Four dual_bwd_meta(const Tensor &dy1, const Tensor &dy2, const Tensor &x1,
                   const OptionalTensor &weight1, const Tensor &x2, const OptionalTensor &weight2,
                   double eps1, double eps2, std::array<bool, 4> wanted) {
    check_dual_inputs(x1, weight1, x2, weight2, eps1, eps2);
    check_like("dy1", dy1, "x1", x1);
    check_like("dy2", dy2, "x2", x2);
    return {empty_if(wanted[0], x1), empty_gradient(wanted[1], weight1), empty_if(wanted[2], x2),
            empty_gradient(wanted[3], weight2)};
}

Four dual_bwd(const Tensor &dy1, const Tensor &dy2, const Tensor &x1, const OptionalTensor &weight1,
              const Tensor &x2, const OptionalTensor &weight2, double eps1, double eps2,
              std::array<bool, 4> wanted) {
    auto [dx1, dweight1, dx2, dweight2] =
        dual_bwd_meta(dy1, dy2, x1, weight1, x2, weight2, eps1, eps2, wanted);
    Backward first{{eps1}, dy1, x1, weight1.value_or(Tensor()), dx1, dweight1};
    Backward second{{eps2}, dy2, x2, weight2.value_or(Tensor()), dx2, dweight2};
    run(first, second);
    return {dx1, dweight1, dx2, dweight2};
}

bool is_constant(const Tensor &x, const OptionalTensor &weight) {
    return !x.requires_grad() && !(weight && weight->requires_grad());
}

struct DualNorm : torch::autograd::Function<DualNorm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &x1,
                                 const OptionalTensor &weight1, const Tensor &x2,
                                 const OptionalTensor &weight2, double eps1, double eps2,
                                 EnablePdl pdl) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        auto [y1, y2] = dispatched<dual_fwd>("turbofan::dual_rmsnorm")
                            .call(x1, weight1, x2, weight2, eps1, eps2, pdl);
        ctx->save_for_backward({x1, weight1.value_or(Tensor()), x2, weight2.value_or(Tensor())});
        ctx->saved_data["eps"] = std::vector{eps1, eps2};
        ctx->set_materialize_grads(false);
        if (is_constant(x1, weight1)) ctx->mark_non_differentiable({y1});
        if (is_constant(x2, weight2)) ctx->mark_non_differentiable({y2});
        return {y1, y2};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &dy) {
        const variable_list saved = ctx->get_saved_variables();
        const std::vector<double> eps = ctx->saved_data["eps"].toDoubleVector();
        std::array wanted =
            needs_input_grads(ctx, {true, saved[1].defined(), true, saved[3].defined()});
        for (size_t i = 0; i < wanted.size(); i++) wanted[i] &= dy[i / 2].defined();
        const std::array active{wanted[0] || wanted[1], wanted[2] || wanted[3]};

        variable_list grads(7);
        if (active[0] && active[1]) {
            std::tie(grads[0], grads[1], grads[2], grads[3]) =
                Adapted<dual_bwd>{"turbofan::_dual_rmsnorm_bwd"}.call(
                    dy[0], dy[1], saved[0], if_defined(saved[1]), saved[2], if_defined(saved[3]),
                    eps[0], eps[1], wanted);
        } else if (active[0] || active[1]) {
            const size_t norm = active[0] ? 0 : 1, x = 2 * norm, weight = x + 1;
            std::tie(grads[x], grads[weight], std::ignore, std::ignore) =
                norm_bwd_op.call(dy[norm], {}, saved[x], if_defined(saved[weight]), eps[norm],
                                 false, false, {wanted[x], wanted[weight], false}, {});
        }
        return grads;
    }
};

Pair record_dual(const Tensor &x1, const OptionalTensor &weight1, const Tensor &x2,
                 const OptionalTensor &weight2, double eps1, std::optional<double> eps2,
                 EnablePdl pdl) {
    const variable_list results =
        DualNorm::apply(x1, weight1, x2, weight2, eps1, eps2.value_or(eps1), pdl);
    return {results[0], results[1]};
}

// For modules, which keep an eps for later.
void check_module_eps(std::string_view name, double eps) {
    check_eps(std::string(name).c_str(), eps);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_check_eps(str name, float eps) -> ()", TORCH_FN(check_module_eps));

    define(library,
           "rmsnorm(Tensor x, Tensor? weight, float eps=1e-6, *, bool zero_centered=False, "
           "bool? enable_pdl=None) -> Tensor");
    library.impl("rmsnorm", TORCH_FN(rmsnorm));
    define(library, "add_rmsnorm(Tensor x, Tensor residual, Tensor? weight, float eps=1e-6, *, "
                    "bool zero_centered=False, bool? enable_pdl=None) -> (Tensor, Tensor)");
    library.impl("add_rmsnorm", TORCH_FN(add_rmsnorm));
    define(library, "layernorm(Tensor x, Tensor? weight, Tensor? bias=None, float eps=1e-6, *, "
                    "bool zero_centered=False) -> Tensor");
    library.impl("layernorm", TORCH_FN(layernorm));
    define(library, "add_layernorm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias=None, "
                    "float eps=1e-6, *, bool zero_centered=False) -> (Tensor, Tensor)");
    library.impl("add_layernorm", TORCH_FN(add_layernorm));
    define(library, "gemma_rmsnorm(Tensor x, Tensor? weight, float eps=1e-6, *, bool? "
                    "enable_pdl=None) -> Tensor");
    library.impl("gemma_rmsnorm", TORCH_FN(gemma_rmsnorm));
    define(library,
           "gemma_add_rmsnorm(Tensor x, Tensor residual, Tensor? weight, float eps=1e-6, *, "
           "bool? enable_pdl=None) -> (Tensor, Tensor)");
    library.impl("gemma_add_rmsnorm", TORCH_FN(gemma_add_rmsnorm));

    define(library,
           "_norm_fwd(Tensor x, Tensor? weight, Tensor? residual, Tensor? bias, float eps, "
           "bool zero_centered, str kind, bool? enable_pdl) -> (Tensor? y, Tensor? sum)");
    implement_adapted<norm_fwd, norm_fwd_meta>(library, "_norm_fwd");
    implement_autograd<adapted<record_norm>>(library, "_norm_fwd");
    define(library, "_norm_bwd(Tensor dy, Tensor? dsum, Tensor s, Tensor? weight, float eps, "
                    "bool zero_centered, bool subtract_mean, bool[3] wanted, int? bias_dtype) "
                    "-> (Tensor? dx, Tensor? dweight, Tensor? dresidual, Tensor? dbias)");
    implement_adapted<norm_bwd, norm_bwd_meta>(library, "_norm_bwd");
    refuse_double_backward(library, "_norm_bwd");

    define(library,
           "dual_rmsnorm(Tensor x1, Tensor? weight1, Tensor x2, Tensor? weight2, float eps1=1e-6, "
           "float? eps2=None, *, bool? enable_pdl=None) -> (Tensor, Tensor)");
    implement<dual_fwd, dual_fwd_meta>(library, "dual_rmsnorm");
    implement_autograd<record_dual>(library, "dual_rmsnorm");
    define(library,
           "_dual_rmsnorm_bwd(Tensor dy1, Tensor dy2, Tensor x1, Tensor? weight1, Tensor x2, "
           "Tensor? weight2, float eps1, float eps2, bool[4] wanted) "
           "-> (Tensor? dx1, Tensor? dweight1, Tensor? dx2, Tensor? dweight2)");
    implement_adapted<dual_bwd, dual_bwd_meta>(library, "_dual_rmsnorm_bwd");
    refuse_double_backward(library, "_dual_rmsnorm_bwd");
}

} // namespace

Forward empty_forward(const Tensor &x, const OptionalTensor &weight, const OptionalTensor &residual,
                      const OptionalTensor &bias, const Options &options, bool wants_y) {
    check_input("x", x, "weight", weight);
    check_eps("eps", options.eps);
    if (residual) check_residual(*residual, x);
    check_vector("bias", bias, "x", x);
    return {options,
            x,
            weight.value_or(Tensor()),
            empty_if(wants_y, x),
            residual.value_or(Tensor()),
            residual ? empty_like_shape(*residual) : Tensor(),
            bias.value_or(Tensor())};
}

Backward empty_backward(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
                        const OptionalTensor &weight, const Options &options,
                        std::array<bool, 3> wanted, std::optional<at::ScalarType> bias_dtype) {
    check_input("dy", dy, "weight", weight);
    check_residual(s, dy);
    if (dsum) check_like("dsum", *dsum, "s", s);
    const Tensor dbias =
        bias_dtype ? at::empty_symint({dy.sym_size(-1)}, dy.options().dtype(bias_dtype)) : Tensor();
    if (bias_dtype) check_floating("dbias", dbias, "dbias", dbias);
    return {options,
            dy,
            s,
            weight.value_or(Tensor()),
            empty_if(wanted[0], dy),
            empty_gradient(wanted[1], weight),
            dsum.value_or(Tensor()),
            empty_if(wanted[2], s),
            dbias};
}

Pair norm_fwd(const Tensor &x, const OptionalTensor &weight, const OptionalTensor &residual,
              const OptionalTensor &bias, double eps, bool zero_centered, std::string_view kind,
              EnablePdl pdl) {
    Forward norm =
        empty_forward(x, weight, residual, bias, {eps, zero_centered, subtracts_mean(kind)}, true);
    run(norm, pdl);
    return {norm.y, norm.sum};
}

Four norm_bwd(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
              const OptionalTensor &weight, double eps, bool zero_centered, bool subtract_mean,
              std::array<bool, 3> wanted, std::optional<at::ScalarType> bias_dtype) {
    Backward norm = empty_backward(dy, dsum, s, weight, {eps, zero_centered, subtract_mean}, wanted,
                                   bias_dtype);
    run(norm);
    return {norm.dx, norm.dweight, norm.dresidual, norm.dbias};
}

} // namespace turbofan::norm
