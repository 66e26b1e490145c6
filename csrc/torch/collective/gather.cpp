// Two RMSNorms after an all-gather.
#include "collective.h"
#include "common/registration.h"
#include "common/rows.h"
#include "norm/norm.h"

namespace turbofan::collective {
namespace {

using OptionalSize = std::optional<c10::SymInt>;

// ---- Checks and allocations, which also serve as the Meta kernels

// The columns of q or kv: as many as were asked for, or else as its weight has.
c10::SymInt part_size(const char *part, const OptionalTensor &weight, OptionalSize size) {
    TORCH_CHECK_VALUE(weight || size, "weight_", part, " and ", part,
                      "_size are both None; one of them must say how many columns ", part, " has");
    TORCH_CHECK_VALUE(!weight || weight->dim() == 1, "weight_", part, " has shape ",
                      weight->sym_sizes(), "; it must have one dimension");
    return size ? *std::move(size) : weight->sym_size(0);
}

void check_part(const char *weight_name, const OptionalTensor &weight, const char *size_name,
                const c10::SymInt &size, const char *name, const Tensor &matrix) {
    TORCH_CHECK_VALUE(holds(size.sym_ge(0)), size_name, " is ", size, "; it must not be negative");
    if (!weight) return;
    check_floating(weight_name, *weight, name, matrix);
    check_shape(weight_name, *weight, {size}, "like its part");
}

void check_parts(const char *name, const Tensor &matrix, const OptionalTensor &weight_q,
                 const OptionalTensor &weight_kv, const c10::SymInt &q_size,
                 const c10::SymInt &kv_size) {
    check_tokens(name, matrix);
    check_part("weight_q", weight_q, "q_size", q_size, name, matrix);
    check_part("weight_kv", weight_kv, "kv_size", kv_size, name, matrix);
    const c10::SymInt normalised = q_size + kv_size;
    TORCH_CHECK_VALUE(holds(normalised.sym_le(matrix.sym_size(1))), name, " has shape ",
                      matrix.sym_sizes(), "; it must have at least the ", normalised,
                      " columns of q and kv together");
}

// (gathered, q, scale, raw_kv)
FourTensors gather_fwd_meta(const Tensor &qkv, const OptionalTensor &weight_q,
                            const OptionalTensor &weight_kv, c10::SymInt token_count,
                            c10::SymInt q_cols, c10::SymInt kv_cols, std::string_view, int64_t rank,
                            int64_t world_size, double eps_q, double eps_kv, bool keeps_raw_kv,
                            OptionalDtype fp8) {
    const c10::SymInt tokens = std::move(token_count), q_size = std::move(q_cols),
                      kv_size = std::move(kv_cols);
    check_parts("qkv", qkv, weight_q, weight_kv, q_size, kv_size);
    norm::check_eps("eps_q", eps_q);
    norm::check_eps("eps_kv", eps_kv);
    TORCH_CHECK_VALUE(holds(tokens.sym_ge(0)), "total_num_tokens is ", tokens,
                      "; it must not be negative");
    check_shape("qkv", qkv, {own_count(tokens, rank, world_size), qkv.sym_size(1)},
                "this rank's share of total_num_tokens");
    auto [q, scale] = empty_norm(tokens, q_size, qkv, fp8);
    return {empty_matrix(tokens, qkv.sym_size(1), qkv), q, scale,
            keeps_raw_kv ? empty_matrix(tokens, kv_size, qkv) : Tensor()};
}

// `wanted` is for the results: (dqkv, dweight_q, dweight_kv).
ThreeTensors gather_bwd_meta(const Tensor &dgathered, const Tensor &dq, const Tensor &gathered,
                             const Tensor &raw_kv, const OptionalTensor &weight_q,
                             const OptionalTensor &weight_kv, std::string_view, int64_t rank,
                             int64_t world_size, double, double, std::array<bool, 3> wanted) {
    check_tokens("dq", dq);
    check_tokens("raw_kv", raw_kv);
    check_parts("gathered", gathered, weight_q, weight_kv, dq.sym_size(1), raw_kv.sym_size(1));
    check_like("dgathered", dgathered, "gathered", gathered);
    const c10::SymInt tokens = gathered.sym_size(0), own = own_count(tokens, rank, world_size);
    check_same_dtype("dq", dq, "gathered", gathered);
    check_shape("dq", dq, {tokens, dq.sym_size(1)}, "like q");
    check_same_dtype("raw_kv", raw_kv, "gathered", gathered);
    check_shape("raw_kv", raw_kv, {tokens, raw_kv.sym_size(1)}, "like kv");
    return {wanted[0] ? empty_matrix(own, gathered.sym_size(1), gathered) : Tensor(),
            norm::empty_gradient(wanted[1], weight_q), norm::empty_gradient(wanted[2], weight_kv)};
}

// ---- Kernels

struct GatherForward {
    double eps_q, eps_kv;
    int64_t q_size, kv_size;
    Tensor weight_q, weight_kv;
    const Tensor &qkv, &gathered, &raw_kv;
    NormResult q;

    [[nodiscard]] bool run_over(const tfan_peers &peers) const {
        tfan_gather_norm_params p{
            .rows = gathered.size(0),
            .cols = gathered.size(1),
            .q_norm = {.shape = {.cols = q_size}, .eps = static_cast<float>(eps_q)},
            .kv_norm = {.shape = {.cols = kv_size}, .eps = static_cast<float>(eps_kv)},
            .x = {.dtype = dtype_of(qkv)},
            .quantized_q = q.block_fp8()};
        if (!tfan_gather_norm_fits(&p, &peers)) return false;
        const Call call(qkv);
        AlignedOperands operands;
        p.q_norm.weight = operands.vector(weight_q);
        p.kv_norm.weight = operands.vector(weight_kv);
        p.x = operands.rows(qkv);
        p.gathered = operands.rows(gathered);
        p.q = operands.rows(q.unless_quantized());
        p.raw_kv = operands.rows(raw_kv);
        raise_unless_ok(tfan_gather_norm(&p, &peers, &call.device));
        return true;
    }

    void run_through(const RowGroup &ranks) const {
        ranks.gather(qkv, gathered);
        const Tensor kv = gathered.narrow(1, q_size, kv_size);
        if (raw_kv.defined()) raw_kv.copy_(kv);
        norm::Forward q_norm{{eps_q}, gathered.narrow(1, 0, q_size), weight_q, q.target(qkv)};
        norm::Forward kv_norm{{eps_kv}, kv, weight_kv, kv};
        norm::run(q_norm, kv_norm);
        q.finish(q_norm.y);
    }
};

FourTensors gather_fwd(const Tensor &qkv, const OptionalTensor &weight_q,
                       const OptionalTensor &weight_kv, c10::SymInt tokens, c10::SymInt q_size,
                       c10::SymInt kv_size, std::string_view group_name, int64_t rank,
                       int64_t world_size, double eps_q, double eps_kv, bool keeps_raw_kv,
                       OptionalDtype fp8) {
    const int64_t q_cols = q_size.expect_int(), kv_cols = kv_size.expect_int();
    FourTensors results = gather_fwd_meta(qkv, weight_q, weight_kv, std::move(tokens),
                                          std::move(q_size), std::move(kv_size), group_name, rank,
                                          world_size, eps_q, eps_kv, keeps_raw_kv, fp8);
    const auto &[gathered, q, scale, raw_kv] = results;
    const GatherForward forward{eps_q,
                                eps_kv,
                                q_cols,
                                kv_cols,
                                weight_q.value_or(Tensor()),
                                weight_kv.value_or(Tensor()),
                                qkv,
                                gathered,
                                raw_kv,
                                {q, scale}};
    const RowGroup ranks(group_name, rank, world_size);
    const std::optional<tfan_peers> peers = ranks.peers_for("qkv", qkv);
    if (!peers || !forward.run_over(*peers)) forward.run_through(ranks);
    return results;
}

// The norms' backward is linear in the gradients, so it runs on this rank's part of them, and the
// ranks' results are added up.
ThreeTensors gather_bwd(const Tensor &dgathered, const Tensor &dq, const Tensor &gathered,
                        const Tensor &raw_kv, const OptionalTensor &weight_q,
                        const OptionalTensor &weight_kv, std::string_view group_name, int64_t rank,
                        int64_t world_size, double eps_q, double eps_kv,
                        std::array<bool, 3> wanted) {
    const auto [dqkv, dweight_q, dweight_kv] =
        gather_bwd_meta(dgathered, dq, gathered, raw_kv, weight_q, weight_kv, group_name, rank,
                        world_size, eps_q, eps_kv, wanted);
    const Tensor partial = wanted[0] ? empty_like_shape(gathered) : Tensor();
    const int64_t q_end = dq.size(1), kv_end = q_end + raw_kv.size(1);
    const auto columns = [](const Tensor &t, int64_t first, int64_t end) {
        return t.defined() ? t.slice(1, first, end) : t;
    };
    if (wanted[0] || wanted[1]) {
        norm::Backward local{{eps_q},
                             dq,
                             columns(gathered, 0, q_end),
                             weight_q.value_or(Tensor()),
                             columns(partial, 0, q_end),
                             dweight_q,
                             columns(dgathered, 0, q_end)};
        norm::run(local);
    }
    if (wanted[0] || wanted[2]) {
        norm::Backward local{{eps_kv},
                             columns(dgathered, q_end, kv_end),
                             raw_kv,
                             weight_kv.value_or(Tensor()),
                             columns(partial, q_end, kv_end),
                             dweight_kv};
        norm::run(local);
    }
    if (wanted[0]) {
        partial.slice(1, kv_end).copy_(dgathered.slice(1, kv_end));
        dqkv.copy_(RowGroup(group_name, rank, world_size).reduce_scatter(partial));
    }
    return {dqkv, dweight_q, dweight_kv};
}

// ---- Autograd, and the public operator

constexpr Adapted<gather_fwd> gather_fwd_op{"turbofan::_gather_norm_fwd"};

struct GatherNorm : torch::autograd::Function<GatherNorm> {
    static variable_list forward(AutogradContext *ctx, const Tensor &qkv,
                                 const OptionalTensor &weight_q, const OptionalTensor &weight_kv,
                                 const c10::SymInt &tokens, const c10::SymInt &q_size,
                                 const c10::SymInt &kv_size, const NamedGroup &group, double eps_q,
                                 double eps_kv) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const auto &[name, rank, world_size] = group;
        auto [gathered, q, scale, raw_kv] =
            gather_fwd_op.call(qkv, weight_q, weight_kv, tokens, q_size, kv_size, name, rank,
                               world_size, eps_q, eps_kv, true, {});
        ctx->save_for_backward(
            {gathered, raw_kv, weight_q.value_or(Tensor()), weight_kv.value_or(Tensor())});
        ctx->saved_data["q_size"] = q_size;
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
        variable_list results(9);
        std::tie(results[0], results[1], results[2]) =
            Adapted<gather_bwd>{"turbofan::_gather_norm_bwd"}.call(
                or_zeros(grads[0], tokens, gathered.sym_size(1), gathered.options()),
                or_zeros(grads[1], tokens, ctx->saved_data["q_size"].toSymInt(),
                         gathered.options()),
                gathered, saved[1], if_defined(saved[2]), if_defined(saved[3]), name, rank,
                world_size, eps[0], eps[1],
                needs_input_grads(ctx, {true, saved[2].defined(), saved[3].defined()}));
        return results;
    }
};

FourTensors gather_fwd_autograd(const Tensor &qkv, const OptionalTensor &weight_q,
                                const OptionalTensor &weight_kv, c10::SymInt token_count,
                                c10::SymInt q_cols, c10::SymInt kv_cols,
                                std::string_view group_name, int64_t rank, int64_t world_size,
                                double eps_q, double eps_kv, bool keeps_raw_kv, OptionalDtype fp8) {
    refuse_quantized_gradient(fp8);
    const c10::SymInt tokens = std::move(token_count), q_size = std::move(q_cols),
                      kv_size = std::move(kv_cols);
    const variable_list results =
        GatherNorm::apply(qkv, weight_q, weight_kv, tokens, q_size, kv_size,
                          NamedGroup(group_name, rank, world_size), eps_q, eps_kv);
    return {results[0], results[1], Tensor(), keeps_raw_kv ? results[2] : Tensor()};
}

std::tuple<Tensor, Tensor, Tensor, OptionalTensor>
allgather_dual_rmsnorm(const Tensor &qkv, c10::SymInt tokens, const OptionalTensor &weight_q,
                       const OptionalTensor &weight_kv, std::string_view group_name, int64_t rank,
                       int64_t world_size, double eps_q, double eps_kv, bool block_quant_fp8,
                       OptionalSize q_size, OptionalSize kv_size) {
    const c10::SymInt q_cols = part_size("q", weight_q, std::move(q_size)),
                      kv_cols = part_size("kv", weight_kv, std::move(kv_size));
    auto [gathered, q, scale, raw_kv] =
        gather_fwd_op.call(qkv, weight_q, weight_kv, std::move(tokens), q_cols, kv_cols, group_name,
                           rank, world_size, eps_q, eps_kv, false, fp8_if(block_quant_fp8, qkv));
    return {gathered, q, gathered.narrow_symint(1, q_cols, kv_cols), if_defined(scale)};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library,
           "allgather_dual_rmsnorm(Tensor qkv, SymInt total_num_tokens, Tensor? weight_q, "
           "Tensor? weight_kv, str group_name, int rank, int world_size, float eps_q=1e-6, "
           "float eps_kv=1e-6, *, bool block_quant_fp8=False, SymInt? q_size=None, "
           "SymInt? kv_size=None) "
           "-> (Tensor, Tensor, Tensor, Tensor?)");
    library.impl("allgather_dual_rmsnorm", TORCH_FN(allgather_dual_rmsnorm));

    define(
        library,
        "_gather_norm_fwd(Tensor qkv, Tensor? weight_q, Tensor? weight_kv, SymInt tokens, "
        "SymInt q_size, SymInt kv_size, "
        "str group_name, int rank, int world_size, float eps_q, float eps_kv, bool keeps_raw_kv, "
        "int? fp8) -> (Tensor? gathered, Tensor? q, Tensor? scale, Tensor? raw_kv)");
    implement_adapted<gather_fwd, gather_fwd_meta>(library, "_gather_norm_fwd");
    implement_autograd<adapted<gather_fwd_autograd>>(library, "_gather_norm_fwd");
    define(library,
           "_gather_norm_bwd(Tensor dgathered, Tensor dq, Tensor gathered, Tensor raw_kv, "
           "Tensor? weight_q, Tensor? weight_kv, str group_name, int rank, int world_size, "
           "float eps_q, float eps_kv, bool[3] wanted) "
           "-> (Tensor? dqkv, Tensor? dweight_q, Tensor? dweight_kv)");
    implement_adapted<gather_bwd, gather_bwd_meta>(library, "_gather_norm_bwd");
    refuse_double_backward(library, "_gather_norm_bwd");
}

} // namespace
} // namespace turbofan::collective
