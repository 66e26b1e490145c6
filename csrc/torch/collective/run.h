// The fused collectives' real kernels. A forward takes one kernel over peer memory if the group has
// some and the call fits, and else the group's collective and the local kernels. A backward always
// takes the second route.
#pragma once

#include "meta.h"
#include "peer_memory.h"
#include "rows.h"

namespace turbofan {

// Tensors as the kernels over peer memory take them. It holds any copies that this needs.
class AlignedOperands {
  public:
    tfan_rows rows(const Tensor &matrix) {
        if (!matrix.defined()) return {};
        const Tensor &t = aligned(matrix);
        return {data_of(t), dtype_of(t), {t.stride(0)}};
    }

    tfan_vector vector(const Tensor &t) { return vector_of(aligned(t)); }

  private:
    c10::SmallVector<Tensor, 4> copies_;

    const Tensor &aligned(const Tensor &t) {
        const bool is_aligned = t.stride(-1) == 1 &&
                                reinterpret_cast<uintptr_t>(data_of(t)) % 16 == 0 &&
                                (t.dim() == 1 || t.stride(0) * t.element_size() % 16 == 0);
        return is_aligned ? t : copies_.emplace_back(t.clone(at::MemoryFormat::Contiguous));
    }
};

// The results of empty_norm.
struct NormResult {
    const Tensor &data, &scale;

    [[nodiscard]] Tensor unless_quantized() const { return scale.defined() ? Tensor() : data; }

    [[nodiscard]] tfan_block_fp8 if_quantized() const {
        if (!scale.defined()) return {};
        return {data_of(data), static_cast<float *>(data_of(scale)), scale.stride(1),
                fp8_format_of("fp8", data.scalar_type())};
    }

    // Where a local kernel writes the norm. Pass it to finish().
    [[nodiscard]] Tensor target(const Tensor &x) const {
        return scale.defined() ? empty_like_shape(data, x.scalar_type()) : data;
    }

    void finish(const Tensor &y) const {
        if (!scale.defined() || y.numel() == 0) return;
        const tfan_block_fp8 fp8 = if_quantized();
        const tfan_quantize_params p{.x = data_of(y),
                                     .dtype = dtype_of(y),
                                     .rows = y.size(0),
                                     .cols = y.size(1),
                                     .row_stride = y.size(1),
                                     .col_stride = 1,
                                     .format = fp8.format,
                                     .scaling = TFAN_PER_BLOCK,
                                     .plain = {fp8.data, fp8.scales, fp8.scale_stride, y.size(1)},
                                     .gemm_scales = true};
        const Call call(y);
        raise_unless_ok(tfan_quantize(&p, &call.device, {}));
    }
};

inline std::optional<tfan_peers> peers_for(const RowGroup &ranks, const char *name,
                                           const Tensor &t) {
    return ranks.group ? PeerMemories::table().find(ranks.group, name, t) : std::nullopt;
}

// ---- All-reduce and reduce-scatter

struct ReduceForward {
    tfan_reduction reduction;
    NormOptions options;
    const Tensor &x, &weight, &residual, &add_in, &sum, &own_y;
    NormResult y;

    [[nodiscard]] bool run_over(const tfan_peers &peers) const {
        tfan_reduce_norm_params p{.norm = {.shape = {x.size(0), x.size(1)},
                                           .eps = static_cast<float>(options.eps),
                                           .zero_centered = options.zero_centered},
                                  .reduction = reduction,
                                  .x = {.dtype = dtype_of(x)},
                                  .quantized_y = y.if_quantized()};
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
        NormForward norm{options,  reduced,
                         weight,   gathers ? reduced : whole,
                         residual, residual.defined() ? sum : Tensor()};
        run_forward({}, norm);
        if (gathers) ranks.gather(reduced, whole);
        if (own_y.defined()) own_y.copy_(ranks.own_rows(whole));
        y.finish(whole);
    }
};

inline FourTensors reduce_fwd(const Tensor &x, const Tensor &weight, const OptionalTensor &residual,
                              const OptionalTensor &add_in, std::string_view group_name,
                              int64_t rank, int64_t world_size, int64_t reduction, double eps,
                              bool zero_centered, bool wants_own_y, OptionalDtype fp8) {
    FourTensors results = reduce_fwd_meta(x, weight, residual, add_in, group_name, rank, world_size,
                                          reduction, eps, zero_centered, wants_own_y, fp8);
    const auto &[y, sum, scale, own_y] = results;
    const Tensor none;
    const ReduceForward forward{static_cast<tfan_reduction>(reduction),
                                {eps, zero_centered},
                                x,
                                weight,
                                residual ? *residual : none,
                                add_in ? *add_in : none,
                                sum,
                                own_y,
                                {y, scale}};
    const RowGroup ranks(group_name, rank, world_size);
    const std::optional<tfan_peers> peers = peers_for(ranks, "x", x);
    if (!peers || !forward.run_over(*peers)) forward.run_through(ranks);
    return results;
}

// Where any gradient is known only to the rows' owner, each rank works on its own rows and the
// ranks then put the results together. Only a reduce-scatter leaves dweight a partial sum.
inline ThreeTensors reduce_bwd(const Tensor &dy, const OptionalTensor &dsum,
                               const OptionalTensor &own_dy, const Tensor &s, const Tensor &weight,
                               c10::SymInt tokens, std::string_view group_name, int64_t rank,
                               int64_t world_size, int64_t reduction, double eps,
                               bool zero_centered, std::array<bool, 3> wanted) {
    ThreeTensors results =
        reduce_bwd_meta(dy, dsum, own_dy, s, weight, std::move(tokens), group_name, rank,
                        world_size, reduction, eps, zero_centered, wanted);
    const auto &[dx, dweight, ds] = results;
    NormBackward norm{{eps, zero_centered},    dy, s, weight, dx, dweight,
                      dsum.value_or(Tensor()), ds};
    const bool holds_all = reduction == TFAN_ALL_REDUCE;
    if (holds_all && !own_dy) {
        run_backward(norm);
        return results;
    }

    const RowGroup ranks(group_name, rank, world_size);
    const bool sums_dweight = dweight.defined() && reduction != TFAN_REDUCE_SCATTER;
    if (reduction != TFAN_REDUCE_SCATTER) norm.dy = ranks.own_rows(dy);
    if (own_dy) norm.dy = norm.dy.add(*own_dy);
    if (holds_all) norm.s = ranks.own_rows(s);
    if (holds_all && dsum) norm.dsum = ranks.own_rows(*dsum);
    if (holds_all && ds.defined()) norm.dresidual = empty_like_shape(norm.s);
    if (dx.defined()) norm.dx = empty_like_shape(norm.dy);
    if (sums_dweight) norm.dweight = empty_like_shape(weight, at::kFloat);
    run_backward(norm);

    if (dx.defined()) ranks.gather(norm.dx, dx);
    if (holds_all && ds.defined()) ranks.gather(norm.dresidual, ds);
    if (sums_dweight) {
        ranks.sum_in_place(norm.dweight);
        dweight.copy_(norm.dweight);
    }
    return results;
}

// ---- All-gather

struct GatherForward {
    double eps_q, eps_kv;
    const Tensor &qkv, &weight_q, &weight_kv, &gathered, &raw_kv;
    NormResult q;

    [[nodiscard]] bool run_over(const tfan_peers &peers) const {
        tfan_gather_norm_params p{
            .rows = gathered.size(0),
            .cols = gathered.size(1),
            .q_norm = {.shape = {.cols = weight_q.size(0)}, .eps = static_cast<float>(eps_q)},
            .kv_norm = {.shape = {.cols = weight_kv.size(0)}, .eps = static_cast<float>(eps_kv)},
            .x = {.dtype = dtype_of(qkv)},
            .quantized_q = q.if_quantized()};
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
        const Tensor kv = gathered.narrow(1, weight_q.size(0), weight_kv.size(0));
        if (raw_kv.defined()) raw_kv.copy_(kv);
        NormForward q_norm{
            {eps_q}, gathered.narrow(1, 0, weight_q.size(0)), weight_q, q.target(qkv)};
        NormForward kv_norm{{eps_kv}, kv, weight_kv, kv};
        run_forward({}, q_norm, kv_norm);
        q.finish(q_norm.y);
    }
};

inline FourTensors gather_fwd(const Tensor &qkv, const Tensor &weight_q, const Tensor &weight_kv,
                              c10::SymInt tokens, std::string_view group_name, int64_t rank,
                              int64_t world_size, double eps_q, double eps_kv, bool keeps_raw_kv,
                              OptionalDtype fp8) {
    FourTensors results = gather_fwd_meta(qkv, weight_q, weight_kv, std::move(tokens), group_name,
                                          rank, world_size, eps_q, eps_kv, keeps_raw_kv, fp8);
    const auto &[gathered, q, scale, raw_kv] = results;
    const GatherForward forward{eps_q,     eps_kv,   qkv,    weight_q,
                                weight_kv, gathered, raw_kv, {q, scale}};
    const RowGroup ranks(group_name, rank, world_size);
    const std::optional<tfan_peers> peers = peers_for(ranks, "qkv", qkv);
    if (!peers || !forward.run_over(*peers)) forward.run_through(ranks);
    return results;
}

// The norms' backward is linear in the gradients, so it runs on this rank's part of them, and the
// ranks' results are added up.
inline ThreeTensors gather_bwd(const Tensor &dgathered, const Tensor &dq, const Tensor &gathered,
                               const Tensor &raw_kv, const Tensor &weight_q,
                               const Tensor &weight_kv, std::string_view group_name, int64_t rank,
                               int64_t world_size, double eps_q, double eps_kv,
                               std::array<bool, 3> wanted) {
    const auto [dqkv, dweight_q, dweight_kv] =
        gather_bwd_meta(dgathered, dq, gathered, raw_kv, weight_q, weight_kv, group_name, rank,
                        world_size, eps_q, eps_kv, wanted);
    const Tensor partial = wanted[0] ? empty_like_shape(gathered) : Tensor();
    const int64_t q_end = weight_q.size(0), kv_end = q_end + weight_kv.size(0);
    const auto columns = [](const Tensor &t, int64_t first, int64_t end) {
        return t.defined() ? t.slice(1, first, end) : t;
    };
    if (wanted[0] || wanted[1]) {
        NormBackward norm{{eps_q},
                          dq,
                          columns(gathered, 0, q_end),
                          weight_q,
                          columns(partial, 0, q_end),
                          dweight_q,
                          columns(dgathered, 0, q_end)};
        run_backward(norm);
    }
    if (wanted[0] || wanted[2]) {
        NormBackward norm{{eps_kv},  columns(dgathered, q_end, kv_end), raw_kv,
                          weight_kv, columns(partial, q_end, kv_end),   dweight_kv};
        run_backward(norm);
    }
    if (wanted[0]) {
        partial.slice(1, kv_end).copy_(dgathered.slice(1, kv_end));
        dqkv.copy_(RowGroup(group_name, rank, world_size).reduce_scatter(partial));
    }
    return {dqkv, dweight_q, dweight_kv};
}

} // namespace turbofan
