// The norms that are fused with collectives: public operators, autograd and registration.
#include <ATen/ops/zeros.h>

#include "common/capability.h"
#include "common/registration.h"
#include "run.h"

namespace turbofan {
namespace {

// group_name, rank and world_size
using NamedGroup = std::tuple<std::string, int64_t, int64_t>;

Tensor or_zeros(const Tensor &gradient, const c10::SymInt &rows, const c10::SymInt &cols,
                const at::TensorOptions &options) {
    return gradient.defined() ? gradient : at::zeros_symint({rows, cols}, options);
}

void refuse_quantized_gradient(OptionalDtype fp8) {
    TORCH_CHECK(!fp8, "block_quant_fp8 is True and an input requires a gradient, but a quantised "
                      "result has no backward. Leave it False, or use torch.no_grad()");
}

OptionalDtype fp8_if(bool quantizes, const Tensor &x) {
    return quantizes ? OptionalDtype(fp8_dtype(x, false)) : std::nullopt;
}

// ---- All-reduce and reduce-scatter

constexpr Adapted<reduce_fwd> reduce_fwd_op{"turbofan::_reduce_norm_fwd"};

struct ReduceNorm : torch::autograd::Function<ReduceNorm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &x, const Tensor &weight,
                                 const OptionalTensor &residual, const OptionalTensor &add_in,
                                 const NamedGroup &group, int64_t reduction, NormOptions options,
                                 bool wants_own_y) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const auto &[name, rank, world_size] = group;
        auto [y, sum, scale, own_y] =
            reduce_fwd_op.call(x, weight, residual, add_in, name, rank, world_size, reduction,
                               options.eps, options.zero_centered, wants_own_y, {});
        ctx->save_for_backward({sum, weight});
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

        // Autograd numbers only the tensors that were given.
        const bool wants_dx = ctx->needs_input_grad(0);
        const bool wants_dresidual = has_residual && ctx->needs_input_grad(2);
        const bool wants_dadd_in = has_add_in && ctx->needs_input_grad(has_residual ? 3 : 2);
        const bool dx_serves =
            wants_dx && reduction == TFAN_ALL_REDUCE && s.scalar_type() == dy.scalar_type();
        auto [dx, dweight, ds] = Adapted<reduce_bwd>{"turbofan::_reduce_norm_bwd"}.call(
            dy, if_defined(grads[1]), if_defined(own_dy), s, saved[1], tokens, name, rank,
            world_size, reduction, eps, zero_centered,
            {wants_dx, ctx->needs_input_grad(1), (wants_dresidual || wants_dadd_in) && !dx_serves});
        variable_list results{dx, dweight, {}, {}, {}, {}, {}, {}};
        if (wants_dresidual) results[2] = dx_serves ? dx : ds;
        if (wants_dadd_in) results[3] = ds.to(dy.scalar_type());
        return results;
    }
};

FourTensors reduce_fwd_autograd(const Tensor &x, const Tensor &weight,
                                const OptionalTensor &residual, const OptionalTensor &add_in,
                                std::string_view group_name, int64_t rank, int64_t world_size,
                                int64_t reduction, double eps, bool zero_centered, bool wants_own_y,
                                OptionalDtype fp8) {
    if (any_needs_gradient(x, weight, residual, add_in)) {
        refuse_quantized_gradient(fp8);
        const variable_list results =
            ReduceNorm::apply(x, weight, residual, add_in, NamedGroup(group_name, rank, world_size),
                              reduction, NormOptions{eps, zero_centered}, wants_own_y);
        return {results[0], results[1], Tensor(), wants_own_y ? results[2] : Tensor()};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return reduce_fwd_op.call(x, weight, residual, add_in, group_name, rank, world_size, reduction,
                              eps, zero_centered, wants_own_y, fp8);
}

std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor>
allreduce_residual_rmsnorm(const Tensor &x, const OptionalTensor &residual, const Tensor &weight,
                           std::string_view group_name, int64_t rank, int64_t world_size,
                           double eps, bool zero_centered, bool block_quant_fp8,
                           bool residual_reduce_scattered, bool has_partial_norm_out) {
    auto [y, sum, scale, own_y] =
        reduce_fwd_op.call(x, weight, residual, {}, group_name, rank, world_size,
                           residual_reduce_scattered ? TFAN_SCATTERED_RESIDUAL : TFAN_ALL_REDUCE,
                           eps, zero_centered, has_partial_norm_out, fp8_if(block_quant_fp8, x));
    return {y, if_defined(residual ? sum : Tensor()), if_defined(scale), if_defined(own_y)};
}

std::tuple<Tensor, OptionalTensor, OptionalTensor>
reducescatter_residual_rmsnorm(const Tensor &x, const OptionalTensor &residual,
                               const Tensor &weight, std::string_view group_name, int64_t rank,
                               int64_t world_size, double eps, bool zero_centered,
                               bool block_quant_fp8, const OptionalTensor &add_in) {
    auto [y, sum, scale, own_y] = reduce_fwd_op.call(
        x, weight, residual, add_in, group_name, rank, world_size, TFAN_REDUCE_SCATTER, eps,
        zero_centered, false, fp8_if(block_quant_fp8, x));
    return {y, if_defined(residual ? sum : Tensor()), if_defined(scale)};
}

// ---- All-gather

constexpr Adapted<gather_fwd> gather_fwd_op{"turbofan::_gather_norm_fwd"};

struct GatherNorm : torch::autograd::Function<GatherNorm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &qkv, const Tensor &weight_q,
                                 const Tensor &weight_kv, const c10::SymInt &tokens,
                                 const NamedGroup &group, double eps_q, double eps_kv) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const auto &[name, rank, world_size] = group;
        auto [gathered, q, scale, raw_kv] = gather_fwd_op.call(
            qkv, weight_q, weight_kv, tokens, name, rank, world_size, eps_q, eps_kv, true, {});
        ctx->save_for_backward({gathered, raw_kv, weight_q, weight_kv});
        ctx->saved_data["group"] = group;
        ctx->saved_data["eps"] = std::vector{eps_q, eps_kv};
        ctx->mark_non_differentiable({raw_kv});
        ctx->set_materialize_grads(false);
        return {gathered, q, raw_kv};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        const Tensor &gathered = saved[0];
        const auto [name, rank, world_size] = ctx->saved_data["group"].to<NamedGroup>();
        const std::vector<double> eps = ctx->saved_data["eps"].toDoubleVector();
        const c10::SymInt tokens = gathered.sym_size(0);
        variable_list results(7);
        std::tie(results[0], results[1], results[2]) =
            Adapted<gather_bwd>{"turbofan::_gather_norm_bwd"}.call(
                or_zeros(grads[0], tokens, gathered.sym_size(1), gathered.options()),
                or_zeros(grads[1], tokens, saved[2].sym_size(0), gathered.options()), gathered,
                saved[1], saved[2], saved[3], name, rank, world_size, eps[0], eps[1],
                {ctx->needs_input_grad(0), ctx->needs_input_grad(1), ctx->needs_input_grad(2)});
        return results;
    }
};

FourTensors gather_fwd_autograd(const Tensor &qkv, const Tensor &weight_q, const Tensor &weight_kv,
                                c10::SymInt tokens, std::string_view group_name, int64_t rank,
                                int64_t world_size, double eps_q, double eps_kv, bool keeps_raw_kv,
                                OptionalDtype fp8) {
    if (any_needs_gradient(qkv, weight_q, weight_kv)) {
        refuse_quantized_gradient(fp8);
        const variable_list results =
            GatherNorm::apply(qkv, weight_q, weight_kv, tokens,
                              NamedGroup(group_name, rank, world_size), eps_q, eps_kv);
        return {results[0], results[1], Tensor(), keeps_raw_kv ? results[2] : Tensor()};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return gather_fwd_op.call(qkv, weight_q, weight_kv, std::move(tokens), group_name, rank,
                              world_size, eps_q, eps_kv, keeps_raw_kv, fp8);
}

std::tuple<Tensor, Tensor, Tensor, OptionalTensor>
allgather_dual_rmsnorm(const Tensor &qkv, c10::SymInt tokens, const Tensor &weight_q,
                       const Tensor &weight_kv, std::string_view group_name, int64_t rank,
                       int64_t world_size, double eps_q, double eps_kv, bool block_quant_fp8) {
    auto [gathered, q, scale, raw_kv] =
        gather_fwd_op.call(qkv, weight_q, weight_kv, std::move(tokens), group_name, rank,
                           world_size, eps_q, eps_kv, false, fp8_if(block_quant_fp8, qkv));
    return {gathered, q, gathered.narrow_symint(1, weight_q.sym_size(0), weight_kv.sym_size(0)),
            if_defined(scale)};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library,
           "allreduce_residual_rmsnorm(Tensor x, Tensor? residual, Tensor weight, str group_name, "
           "int rank, int world_size, float eps=1e-6, *, bool zero_centered=False, "
           "bool block_quant_fp8=False, bool residual_reduce_scattered=False, "
           "bool has_partial_norm_out=False) -> (Tensor, Tensor?, Tensor?, Tensor?)");
    library.impl("allreduce_residual_rmsnorm", TORCH_FN(allreduce_residual_rmsnorm));
    define(library,
           "reducescatter_residual_rmsnorm(Tensor x, Tensor? residual, Tensor weight, "
           "str group_name, int rank, int world_size, float eps=1e-6, *, bool zero_centered=False, "
           "bool block_quant_fp8=False, Tensor? add_in=None) -> (Tensor, Tensor?, Tensor?)");
    library.impl("reducescatter_residual_rmsnorm", TORCH_FN(reducescatter_residual_rmsnorm));
    define(library, "allgather_dual_rmsnorm(Tensor qkv, SymInt total_num_tokens, Tensor weight_q, "
                    "Tensor weight_kv, str group_name, int rank, int world_size, float eps_q=1e-6, "
                    "float eps_kv=1e-6, *, bool block_quant_fp8=False) "
                    "-> (Tensor, Tensor, Tensor, Tensor?)");
    library.impl("allgather_dual_rmsnorm", TORCH_FN(allgather_dual_rmsnorm));

    define(
        library,
        "_reduce_norm_fwd(Tensor x, Tensor weight, Tensor? residual, Tensor? add_in, "
        "str group_name, int rank, int world_size, int reduction, float eps, bool zero_centered, "
        "bool wants_own_y, int? fp8) -> (Tensor? y, Tensor? sum, Tensor? scale, Tensor? "
        "own_y)");
    implement_adapted<reduce_fwd, reduce_fwd_meta>(library, "_reduce_norm_fwd");
    implement_autograd<adapted<reduce_fwd_autograd>>(library, "_reduce_norm_fwd");
    define(library,
           "_reduce_norm_bwd(Tensor dy, Tensor? dsum, Tensor? own_dy, Tensor s, Tensor weight, "
           "SymInt tokens, str group_name, int rank, int world_size, int reduction, float eps, "
           "bool zero_centered, bool[3] wanted) -> (Tensor? dx, Tensor? dweight, Tensor? ds)");
    implement_adapted<reduce_bwd, reduce_bwd_meta>(library, "_reduce_norm_bwd");
    refuse_double_backward(library, "_reduce_norm_bwd");

    define(
        library,
        "_gather_norm_fwd(Tensor qkv, Tensor weight_q, Tensor weight_kv, SymInt tokens, "
        "str group_name, int rank, int world_size, float eps_q, float eps_kv, bool keeps_raw_kv, "
        "int? fp8) -> (Tensor? gathered, Tensor? q, Tensor? scale, Tensor? raw_kv)");
    implement_adapted<gather_fwd, gather_fwd_meta>(library, "_gather_norm_fwd");
    implement_autograd<adapted<gather_fwd_autograd>>(library, "_gather_norm_fwd");
    define(library, "_gather_norm_bwd(Tensor dgathered, Tensor dq, Tensor gathered, Tensor raw_kv, "
                    "Tensor weight_q, Tensor weight_kv, str group_name, int rank, int world_size, "
                    "float eps_q, float eps_kv, bool[3] wanted) "
                    "-> (Tensor? dqkv, Tensor? dweight_q, Tensor? dweight_kv)");
    implement_adapted<gather_bwd, gather_bwd_meta>(library, "_gather_norm_bwd");
    refuse_double_backward(library, "_gather_norm_bwd");

    library.def("_peer_buffer_bytes(int max_bytes) -> int", TORCH_FN(peer_buffer_bytes));
    library.def("_attach_peer_memory(Tensor[] buffers, str group_name, int max_bytes, "
                "int sms, float timeout) -> ()",
                TORCH_FN(attach_peer_memory));
    library.def("_detach_peer_memory(Tensor own_buffer) -> ()", TORCH_FN(detach_peer_memory));
    library.def("_has_peer_memory(str group_name) -> bool", TORCH_FN(has_peer_memory));
}

} // namespace
} // namespace turbofan
