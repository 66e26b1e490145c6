// RMSNorm after an all-reduce or a reduce-scatter.
#include "collective.h"
#include "common/registration.h"
#include "common/rows.h"
#include "norm/norm.h"

namespace turbofan::collective {
namespace {

// ---- Checks and allocations, which also serve as the Meta kernels

// (y, sum, scale, own_y)
FourTensors reduce_fwd_meta(const Tensor &x, const OptionalTensor &weight,
                            const OptionalTensor &residual, const OptionalTensor &add_in,
                            std::string_view, int64_t rank, int64_t world_size, int64_t reduction,
                            double eps, bool, bool wants_own_y, OptionalDtype fp8) {
    check_tokens("x", x);
    norm::check_vector("weight", weight, "x", x);
    norm::check_eps("eps", eps);
    raise_unless_ok(tfan_check_reduction(reduction, add_in.has_value(), wants_own_y));
    const c10::SymInt tokens = x.sym_size(0), cols = x.sym_size(1);
    const c10::SymInt own = own_count(tokens, rank, world_size);
    const c10::SymInt &held = reduction == TFAN_ALL_REDUCE ? tokens : own;
    const char *reason = reduction == TFAN_ALL_REDUCE ? "like x" : "this rank's share of x";
    if (residual) {
        norm::check_residual_dtype(*residual, x);
        check_shape("residual", *residual, {held, cols}, reason);
    }
    if (add_in) {
        check_same_dtype("add_in", *add_in, "x", x);
        check_shape("add_in", *add_in, {held, cols}, reason);
    }
    auto [y, scale] = empty_norm(reduction == TFAN_REDUCE_SCATTER ? own : tokens, cols, x, fp8);
    return {y, empty_matrix(held, cols, residual ? *residual : x), scale,
            wants_own_y ? empty_matrix(own, cols, x) : Tensor()};
}

// `wanted` is for the results: (dx, dweight, ds), where ds is the whole gradient of the sum `s`.
ThreeTensors reduce_bwd_meta(const Tensor &dy, const OptionalTensor &dsum,
                             const OptionalTensor &own_dy, const Tensor &s,
                             const OptionalTensor &weight, c10::SymInt token_count,
                             std::string_view, int64_t rank, int64_t world_size, int64_t reduction,
                             double, bool, std::array<bool, 3> wanted) {
    check_tokens("dy", dy);
    norm::check_vector("weight", weight, "dy", dy);
    raise_unless_ok(tfan_check_reduction(reduction, false, own_dy.has_value()));
    const c10::SymInt tokens = std::move(token_count), cols = dy.sym_size(1);
    const c10::SymInt own = own_count(tokens, rank, world_size);
    const char *reason = "as in the forward";
    check_shape("dy", dy, {reduction == TFAN_REDUCE_SCATTER ? own : tokens, cols}, reason);
    norm::check_residual_dtype(s, dy);
    check_shape("s", s, {reduction == TFAN_ALL_REDUCE ? tokens : own, cols}, reason);
    if (dsum) check_like("dsum", *dsum, "s", s);
    if (own_dy) check_same_dtype("own_dy", *own_dy, "dy", dy);
    if (own_dy) check_shape("own_dy", *own_dy, {own, cols}, reason);
    return {wanted[0] ? empty_matrix(tokens, cols, dy) : Tensor(),
            norm::empty_gradient(wanted[1], weight), wanted[2] ? empty_like_shape(s) : Tensor()};
}

// ---- Kernels

struct ReduceForward {
    tfan_reduction reduction;
    norm::Options options;
    const Tensor &x, &weight, &residual, &add_in, &sum, &own_y;
    NormResult y;

    [[nodiscard]] bool run_over(const tfan_peers &peers) const {
        tfan_reduce_norm_params p{.norm = {.shape = {x.size(0), x.size(1)},
                                           .eps = static_cast<float>(options.eps),
                                           .zero_centered = options.zero_centered},
                                  .reduction = reduction,
                                  .x = {.dtype = dtype_of(x)},
                                  .quantized_y = y.block_fp8()};
        if (!tfan_reduce_norm_fits(&p, &peers)) return false;
        const Call call(x);
        AlignedOperands operands;
        p.norm.weight = operands.vector(weight);
        p.x = operands.rows(x);
        p.add_in = operands.rows(add_in);
        p.residual = operands.rows(residual);
        p.sum = operands.rows(sum);
        p.y = operands.rows(y.unless_quantized());
        p.own_y = operands.rows(own_y);
        raise_unless_ok(tfan_reduce_norm(&p, &peers, &call.device));
        return true;
    }

    // With a scattered residual only a row's owner can normalise it, so the norm comes between the
    // two halves of the all-reduce.
    void run_through(const RowGroup &ranks) const {
        const bool sums_all = reduction == TFAN_ALL_REDUCE;
        const Tensor reduced =
            sums_all ? x.clone(at::MemoryFormat::Contiguous) : ranks.reduce_scatter(x);
        if (sums_all) ranks.sum_in_place(reduced);
        if (add_in.defined()) reduced.add_(add_in);
        if (!residual.defined()) sum.copy_(reduced);

        const bool gathers = reduction == TFAN_SCATTERED_RESIDUAL;
        const Tensor whole = y.target(x);
        norm::Forward local{options,  reduced,
                            weight,   gathers ? reduced : whole,
                            residual, residual.defined() ? sum : Tensor()};
        norm::run(local);
        if (gathers) ranks.gather(reduced, whole);
        if (own_y.defined()) own_y.copy_(ranks.own_rows(whole));
        y.finish(whole);
    }
};

FourTensors reduce_fwd(const Tensor &x, const OptionalTensor &weight,
                       const OptionalTensor &residual, const OptionalTensor &add_in,
                       std::string_view group_name, int64_t rank, int64_t world_size,
                       int64_t reduction, double eps, bool zero_centered, bool wants_own_y,
                       OptionalDtype fp8) {
    FourTensors results = reduce_fwd_meta(x, weight, residual, add_in, group_name, rank, world_size,
                                          reduction, eps, zero_centered, wants_own_y, fp8);
    const auto &[y, sum, scale, own_y] = results;
    const Tensor none;
    const ReduceForward forward{static_cast<tfan_reduction>(reduction),
                                {eps, zero_centered},
                                x,
                                weight ? *weight : none,
                                residual ? *residual : none,
                                add_in ? *add_in : none,
                                sum,
                                own_y,
                                {y, scale}};
    const RowGroup ranks(group_name, rank, world_size);
    const std::optional<tfan_peers> peers = ranks.peers_for("x", x);
    if (!peers || !forward.run_over(*peers)) forward.run_through(ranks);
    return results;
}

// Where any gradient is known only to the rows' owner, each rank works on its own rows and the
// ranks then put the results together. Only a reduce-scatter leaves dweight a partial sum.
ThreeTensors reduce_bwd(const Tensor &dy, const OptionalTensor &dsum, const OptionalTensor &own_dy,
                        const Tensor &s, const OptionalTensor &weight, c10::SymInt tokens,
                        std::string_view group_name, int64_t rank, int64_t world_size,
                        int64_t reduction, double eps, bool zero_centered,
                        std::array<bool, 3> wanted) {
    ThreeTensors results =
        reduce_bwd_meta(dy, dsum, own_dy, s, weight, std::move(tokens), group_name, rank,
                        world_size, reduction, eps, zero_centered, wanted);
    const auto &[dx, dweight, ds] = results;
    norm::Backward local{{eps, zero_centered},    dy, s, weight.value_or(Tensor()), dx, dweight,
                         dsum.value_or(Tensor()), ds};
    const bool holds_all = reduction == TFAN_ALL_REDUCE;
    if (holds_all && !own_dy) {
        norm::run(local);
        return results;
    }

    const RowGroup ranks(group_name, rank, world_size);
    const bool sums_dweight = dweight.defined() && reduction != TFAN_REDUCE_SCATTER;
    if (reduction != TFAN_REDUCE_SCATTER) local.dy = ranks.own_rows(dy);
    if (own_dy) local.dy = local.dy.add(*own_dy);
    if (holds_all) local.s = ranks.own_rows(s);
    if (holds_all && dsum) local.dsum = ranks.own_rows(*dsum);
    if (holds_all && ds.defined()) local.dresidual = empty_like_shape(local.s);
    if (dx.defined()) local.dx = empty_like_shape(local.dy);
    if (sums_dweight) local.dweight = empty_like_shape(dweight, at::kFloat);
    norm::run(local);

    if (dx.defined()) ranks.gather(local.dx, dx);
    if (holds_all && ds.defined()) ranks.gather(local.dresidual, ds);
    if (sums_dweight) {
        ranks.sum_in_place(local.dweight);
        dweight.copy_(local.dweight);
    }
    return results;
}

// ---- Autograd, and the public operators

constexpr Adapted<reduce_fwd> reduce_fwd_op{"turbofan::_reduce_norm_fwd"};

struct ReduceNorm : torch::autograd::Function<ReduceNorm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &x,
                                 const OptionalTensor &weight, const OptionalTensor &residual,
                                 const OptionalTensor &add_in, const NamedGroup &group,
                                 int64_t reduction, norm::Options options, bool wants_own_y) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const auto &[name, rank, world_size] = group;
        auto [y, sum, scale, own_y] =
            reduce_fwd_op.call(x, weight, residual, add_in, name, rank, world_size, reduction,
                               options.eps, options.zero_centered, wants_own_y, {});
        ctx->save_for_backward({sum, weight.value_or(Tensor())});
        ctx->saved_data["group"] = group;
        ctx->saved_data["options"] = std::tuple{reduction, options.eps, options.zero_centered,
                                                residual.has_value(), add_in.has_value()};
        ctx->saved_data["tokens"] = x.sym_size(0);
        ctx->saved_data["dtype"] = x.scalar_type();
        ctx->set_materialize_grads(false);
        return wants_own_y ? variable_list{y, sum, own_y} : variable_list{y, sum};
    }

    // Whether the ranks communicate must not depend on which results each of them has used.
    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        const Tensor &s = saved[0];
        const auto [name, rank, world_size] = ctx->saved_data["group"].to<NamedGroup>();
        const auto [reduction, eps, zero_centered, has_residual, has_add_in] =
            ctx->saved_data["options"].to<std::tuple<int64_t, double, bool, bool, bool>>();
        const c10::SymInt tokens = ctx->saved_data["tokens"].toSymInt(), cols = s.sym_size(1);
        const c10::SymInt own = own_count(tokens, rank, world_size);
        const auto options = s.options().dtype(ctx->saved_data["dtype"].toScalarType());
        const Tensor dy =
            or_zeros(grads[0], reduction == TFAN_REDUCE_SCATTER ? own : tokens, cols, options);
        const Tensor own_dy = grads.size() > 2 ? or_zeros(grads[2], own, cols, options) : Tensor();

        const auto [wants_dx, wants_dweight, wants_dresidual, wants_dadd_in] =
            needs_input_grads(ctx, {true, saved[1].defined(), has_residual, has_add_in});
        const bool dx_serves =
            wants_dx && reduction == TFAN_ALL_REDUCE && s.scalar_type() == dy.scalar_type();
        auto [dx, dweight, ds] = Adapted<reduce_bwd>{"turbofan::_reduce_norm_bwd"}.call(
            dy, if_defined(grads[1]), if_defined(own_dy), s, if_defined(saved[1]), tokens, name,
            rank, world_size, reduction, eps, zero_centered,
            {wants_dx, wants_dweight, (wants_dresidual || wants_dadd_in) && !dx_serves});
        variable_list results{dx, dweight, {}, {}, {}, {}, {}, {}};
        if (wants_dresidual) results[2] = dx_serves ? dx : ds;
        if (wants_dadd_in) results[3] = ds.to(dy.scalar_type());
        return results;
    }
};

FourTensors reduce_fwd_autograd(const Tensor &x, const OptionalTensor &weight,
                                const OptionalTensor &residual, const OptionalTensor &add_in,
                                std::string_view group_name, int64_t rank, int64_t world_size,
                                int64_t reduction, double eps, bool zero_centered, bool wants_own_y,
                                OptionalDtype fp8) {
    refuse_quantized_gradient(fp8);
    const variable_list results =
        ReduceNorm::apply(x, weight, residual, add_in, NamedGroup(group_name, rank, world_size),
                          reduction, norm::Options{eps, zero_centered}, wants_own_y);
    return {results[0], results[1], Tensor(), wants_own_y ? results[2] : Tensor()};
}

std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor>
allreduce_residual_rmsnorm(const Tensor &x, const OptionalTensor &residual,
                           const OptionalTensor &weight, std::string_view group_name, int64_t rank,
                           int64_t world_size, double eps, bool zero_centered, bool block_quant_fp8,
                           bool residual_reduce_scattered, bool has_partial_norm_out) {
    auto [y, sum, scale, own_y] =
        reduce_fwd_op.call(x, weight, residual, {}, group_name, rank, world_size,
                           residual_reduce_scattered ? TFAN_SCATTERED_RESIDUAL : TFAN_ALL_REDUCE,
                           eps, zero_centered, has_partial_norm_out, fp8_if(block_quant_fp8, x));
    return {y, if_defined(residual ? sum : Tensor()), if_defined(scale), if_defined(own_y)};
}

std::tuple<Tensor, OptionalTensor, OptionalTensor>
reducescatter_residual_rmsnorm(const Tensor &x, const OptionalTensor &residual,
                               const OptionalTensor &weight, std::string_view group_name,
                               int64_t rank, int64_t world_size, double eps, bool zero_centered,
                               bool block_quant_fp8, const OptionalTensor &add_in) {
    auto [y, sum, scale, own_y] = reduce_fwd_op.call(
        x, weight, residual, add_in, group_name, rank, world_size, TFAN_REDUCE_SCATTER, eps,
        zero_centered, false, fp8_if(block_quant_fp8, x));
    return {y, if_defined(residual ? sum : Tensor()), if_defined(scale)};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library,
           "allreduce_residual_rmsnorm(Tensor x, Tensor? residual, Tensor? weight, str group_name, "
           "int rank, int world_size, float eps=1e-6, *, bool zero_centered=False, "
           "bool block_quant_fp8=False, bool residual_reduce_scattered=False, "
           "bool has_partial_norm_out=False) -> (Tensor, Tensor?, Tensor?, Tensor?)");
    library.impl("allreduce_residual_rmsnorm", TORCH_FN(allreduce_residual_rmsnorm));
    define(library,
           "reducescatter_residual_rmsnorm(Tensor x, Tensor? residual, Tensor? weight, "
           "str group_name, int rank, int world_size, float eps=1e-6, *, bool zero_centered=False, "
           "bool block_quant_fp8=False, Tensor? add_in=None) -> (Tensor, Tensor?, Tensor?)");
    library.impl("reducescatter_residual_rmsnorm", TORCH_FN(reducescatter_residual_rmsnorm));

    define(
        library,
        "_reduce_norm_fwd(Tensor x, Tensor? weight, Tensor? residual, Tensor? add_in, "
        "str group_name, int rank, int world_size, int reduction, float eps, bool zero_centered, "
        "bool wants_own_y, int? fp8) "
        "-> (Tensor? y, Tensor? sum, Tensor? scale, Tensor? own_y)");
    implement_adapted<reduce_fwd, reduce_fwd_meta>(library, "_reduce_norm_fwd");
    implement_autograd<adapted<reduce_fwd_autograd>>(library, "_reduce_norm_fwd");
    define(library,
           "_reduce_norm_bwd(Tensor dy, Tensor? dsum, Tensor? own_dy, Tensor s, Tensor? weight, "
           "SymInt tokens, str group_name, int rank, int world_size, int reduction, float eps, "
           "bool zero_centered, bool[3] wanted) -> (Tensor? dx, Tensor? dweight, Tensor? ds)");
    implement_adapted<reduce_bwd, reduce_bwd_meta>(library, "_reduce_norm_bwd");
    refuse_double_backward(library, "_reduce_norm_bwd");
}

} // namespace
} // namespace turbofan::collective
