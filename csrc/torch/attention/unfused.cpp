// The unfused back end: matmul, scaled_softmax, matmul, all in fp32. The backward computes the
// weights again, so that it saves what the other back ends do. A varlen call is one long sequence
// with a block-diagonal mask.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include "backend.h"

namespace turbofan::attention {
namespace {

constexpr double HIDDEN = -std::numeric_limits<double>::infinity();

// What is known of each row of the queries, or of the keys. Each broadcasts to [batch, seq].
struct Rows {
    Tensor from_end; // its position minus its sequence's real length, so negative unless padding
    Tensor sequence; // in a varlen call: 1 for the first sequence, and 0 before that

    Rows(const Tensor &t, const OptionalTensor &offsets, const OptionalTensor &lengths) {
        const int64_t count = t.size(1);
        const Tensor row = at::arange(count, t.options().dtype(at::kInt)).unsqueeze(0);
        if (!offsets) {
            from_end = lengths ? row.sub(lengths->clamp(0, count).unsqueeze(1)) : row.sub(count);
            return;
        }
        const Tensor bounds = offsets->clamp(0, count).contiguous(),
                     starts = bounds.slice(0, 0, -1);
        const Tensor room = bounds.slice(0, 1).sub(starts);
        const Tensor ends = starts.add(lengths ? room.minimum(*lengths) : room);
        sequence = at::searchsorted(bounds, row, /*out_int32=*/false, /*right=*/true);
        from_end = row.sub(at::constant_pad_nd(ends, {1, 1}).take(sequence));
    }

    [[nodiscard]] Tensor is_padding() const { return from_end.ge(0); }

    // [batch, seq, heads, dim] -> fp32 [batch, heads * copies, seq, dim], with zeros for padding.
    [[nodiscard]] Tensor heads_first(const Tensor &t, int64_t copies = 1) const {
        const Tensor real =
            t.to(at::kFloat).transpose(1, 2).masked_fill(is_padding().unsqueeze(1).unsqueeze(3), 0);
        return copies == 1 ? real : real.repeat_interleave(copies, 1);
    }
};

// [batch, seq] along one axis of [batch, heads, seq_q, seq_k].
Tensor by_query(const Tensor &t) { return t.unsqueeze(1).unsqueeze(3); }
Tensor by_key(const Tensor &t) { return t.unsqueeze(1).unsqueeze(2); }

double highest_hiding_bias(at::ScalarType type) {
    if (type == at::kHalf) return std::numeric_limits<at::Half>::lowest();
    return type == at::kBFloat16 ? static_cast<float>(at::BFloat16(-1e9F)) : -1e9;
}

Tensor softmax(const Tensor &scores, const Tensor &visible) {
    static const auto op = handle_of("turbofan::scaled_softmax")
                               .typed<Tensor(const Tensor &, double, const OptionalTensor &,
                                             const OptionalTensor &, bool)>();
    return op.call(scores, 1, visible, {}, false);
}

Tensor softmax_gradient(const Tensor &dweights, const Tensor &weights) {
    static const auto op =
        handle_of("turbofan::_softmax_bwd")
            .typed<std::tuple<OptionalTensor, OptionalTensor>(
                const Tensor &, const Tensor &, double, std::array<bool, 2>, int64_t)>();
    return std::get<0>(op.call(dweights, weights, 1, {true, false}, 0)).value_or(Tensor());
}

// What both passes start from.
class Weights {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
    const Problem &problem_;
    const Arguments &x_ = problem_.given;
    Tensor dropped_;

  public:
    const int64_t seq_k = problem_.k.size(1);
    const int64_t group = problem_.q.size(2) / std::max<int64_t>(problem_.k.size(2), 1);
    const Rows queries{problem_.q, x_.offsets_q, x_.lengths_q};
    const Rows keys{problem_.k, x_.offsets_k, x_.lengths_k};
    const Tensor q = queries.heads_first(problem_.q);
    const Tensor k = keys.heads_first(problem_.k, group), v = keys.heads_first(problem_.v, group);
    Tensor tanh;                     // of scale * q.k / softcap
    Tensor scores, visible, weights; // with one more column if there is a sink

    explicit Weights(const Problem &problem) : problem_(problem) {
        if (x_.dropout > 0) dropped_ = kept_pairs(problem, x_.dropout).logical_not_();
        const Tensor ahead = by_key(keys.from_end).sub(by_query(shifted(queries.from_end)));
        scores = scores_of_all_pairs(ahead).masked_fill_(hidden_pairs(ahead), HIDDEN);
        if (x_.sink) {
            const Tensor sink = x_.sink->to(at::kFloat)
                                    .unsqueeze(1)
                                    .unsqueeze(2)
                                    .expand({q.size(0), q.size(1), q.size(2), 1});
            scores = at::cat({scores, sink.masked_fill(by_query(queries.is_padding()), HIDDEN)}, 3);
        }
        visible = scores.ne(HIDDEN);
        weights = softmax(scores, visible);
    }

    // The keys' columns of `t`, after dropout.
    [[nodiscard]] Tensor drop(const Tensor &t) const {
        Tensor of_keys = t.narrow(3, 0, seq_k);
        if (!dropped_.defined()) return of_keys;
        const auto chance = static_cast<float>(x_.dropout);
        return of_keys.mul(chance < 1 ? 1 / (1 - chance) : 0).masked_fill_(dropped_, 0);
    }

    [[nodiscard]] Tensor to_queries(const Tensor &pairs, const Tensor &of_keys) const {
        return product(pairs, of_keys, keys, queries);
    }

    // Gives [batch, seq_k, kv_heads, dim].
    [[nodiscard]] Tensor to_keys(const Tensor &pairs, const Tensor &of_queries) const {
        const Tensor t = product(pairs.mT(), of_queries, queries, keys);
        return t.reshape({t.size(0), problem_.k.size(2), group, seq_k, t.size(3)})
            .sum(2)
            .transpose(1, 2);
    }

  private:
    // pairs @ operand, from the rows of one side to those of the other. In a varlen call a NaN or
    // an infinity stays within its sequence, although 0 times it is NaN.
    [[nodiscard]] Tensor product(const Tensor &pairs, const Tensor &operand, const Rows &from,
                                 const Rows &to) const {
        if (!x_.offsets_q) return pairs.matmul(operand);
        const Tensor is_apart = by_query(to.sequence).ne(by_key(from.sequence));
        const Tensor is_spoilt = operand.isfinite().logical_not_();
        const Tensor counts =
            at::zeros({1, operand.size(1), x_.offsets_q->numel() + 1, operand.size(3)},
                      operand.options())
                .index_add_(2, from.sequence[0], is_spoilt.to(at::kFloat));
        return pairs.masked_fill(is_apart, 0)
            .matmul(operand.masked_fill(is_spoilt, 0))
            .masked_fill_(counts.index_select(2, to.sequence[0]).gt(0), NAN)
            .masked_fill_(by_query(to.is_padding()), 0);
    }

    [[nodiscard]] Tensor shifted(const Tensor &of_queries) const {
        if (!problem_.shifts) return of_queries;
        const Tensor &shifts = *problem_.shifts;
        return of_queries.sub(x_.is_varlen()
                                  ? at::constant_pad_nd(shifts, {1, 1}).take(queries.sequence)
                                  : shifts.unsqueeze(1));
    }

    Tensor scores_of_all_pairs(const Tensor &ahead) {
        Tensor result = q.matmul(k.mT()).mul_(problem_.scale());
        if (x_.softcap > 0) {
            tanh = result.div_(x_.softcap).tanh_();
            result = tanh.mul(x_.softcap);
        }
        if (x_.bias) result.add_(*x_.bias, x_.bias_before_scale ? problem_.scale() : 1);
        if (x_.slopes) result.addcmul_(slope_by_query(*x_.slopes), ahead.abs().to(at::kFloat), -1);
        return result;
    }

    [[nodiscard]] Tensor slope_by_query(const Tensor &slopes) const {
        if (!x_.is_varlen() || slopes.dim() == 1) return slopes.unsqueeze(-1).unsqueeze(-1);
        return at::constant_pad_nd(slopes.t(), {1, 1})
            .index_select(1, queries.sequence.squeeze(0))
            .unsqueeze(2);
    }

    [[nodiscard]] Tensor hidden_pairs(const Tensor &ahead) const {
        Tensor hidden = kept_pairs(problem_, 0).logical_not_();
        const auto hide = [&](const Tensor &more) { hidden.logical_or_(more); };
        const int64_t left = std::min<int64_t>(x_.window_left, INT32_MAX);
        const int64_t right = x_.causal ? 0 : std::min<int64_t>(x_.window_right, INT32_MAX);
        if (left >= 0) hide(ahead.lt(-left));
        if (right >= 0) hide(ahead.gt(right));
        if (x_.mask) hide(x_.mask->logical_not());
        if (x_.bias) hide(x_.bias->le(highest_hiding_bias(x_.bias->scalar_type())));
        return hidden;
    }
};

// It takes whatever the Meta kernel does.
void unfused_check(const Problem &) {}

void unfused_forward(const Problem &problem) {
    const Weights w(problem);
    const Tensor probs = w.drop(w.weights);
    const tfan_range all{0, problem.out.size(1)};
    merge({}, {all, w.to_queries(probs, w.v).contiguous().transpose(1, 2)},
          {all, problem.out, {}, problem.remainder});
    problem.lse.copy_(w.scores.logsumexp(3));
    if (problem.probs.defined()) problem.probs.copy_(probs);
}

Tensor unrounded_out(const Problem &problem) {
    const tfan_range all{0, problem.out.size(1)};
    Tensor out = empty_like_shape(problem.out, at::kFloat);
    const Tensor rounded = problem.out.contiguous();
    merge({{all, rounded, {}, problem.remainder}}, {}, {all, out});
    return out;
}

void unfused_backward(const Problem &problem, const Gradients &g) {
    Weights w(problem);
    if (problem.is_block)
        w.weights = w.scores.sub(problem.lse.unsqueeze(3)).exp_().where(w.visible, 0);
    const Arguments &x = problem.given;
    const Tensor dout = w.queries.heads_first(g.dout);
    if (g.dv.defined()) g.dv.copy_(w.to_keys(w.drop(w.weights), dout));
    if (!(g.dq.defined() || g.dk.defined() || g.dbias.defined() || g.dsink.defined())) return;

    Tensor dweights = w.drop(dout.matmul(w.v.mT()));
    if (x.sink) dweights = at::constant_pad_nd(dweights, {0, 1});
    dweights.masked_fill_(w.visible.logical_not(), 0);
    Tensor dscores =
        problem.is_block
            ? dweights.sub(dout.mul(w.queries.heads_first(unrounded_out(problem))).sum(3, true))
                  .mul_(w.weights)
            : softmax_gradient(dweights, w.weights);
    if (g.dlse.defined()) dscores.addcmul_(g.dlse.unsqueeze(3), w.weights);
    dscores.masked_fill_(w.visible.logical_not(), 0);
    if (g.dsink.defined()) g.dsink.copy_(dscores.select(3, w.seq_k).sum(at::IntArrayRef{0, 2}));

    dscores = dscores.narrow(3, 0, w.seq_k);
    if (g.dbias.defined()) {
        g.dbias.copy_(dscores.sum_to_size(g.dbias.sizes()));
        if (x.bias_before_scale) g.dbias.mul_(problem.scale());
    }
    if (x.softcap > 0) dscores.mul_(w.tanh.square().neg_().add_(1));
    dscores.mul_(problem.scale());
    if (g.dq.defined()) g.dq.copy_(w.to_queries(dscores, w.k).transpose(1, 2));
    if (g.dk.defined()) g.dk.copy_(w.to_keys(dscores, w.q));
}

} // namespace

constexpr Backend unfused_backend{
    .name = "unfused",
    .options = options_named({"bias", "sink", "mask", "alibi_slopes", "dropout_seed",
                              "cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "dropout_p",
                              "softmax_scale", "causal", "window_size", "softcap",
                              "bias_before_scale", "deterministic", "fp8", "return_attn_probs"}),
    .runs_blocks = true,
    .check = unfused_check,
    .forward = unfused_forward,
    .backward = unfused_backward};

} // namespace turbofan::attention
