// The cuDNN back end. ATen's cuDNN operators have no bottom-right causal mask, take no lengths for
// a dense batch and keep every plan for ever, so this calls cuDNN itself.
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "cudnn.h"

namespace turbofan::attention {
namespace cudnn {
namespace {

// The last two do nothing without options that it lacks.
constexpr OptionSet OPTIONS = options_named({"softmax_scale", "causal", "seqlens_q", "seqlens_k",
                                             "fp8", "bias_before_scale", "dropout_seed"});

void check(const Problem &problem) {
    const std::string why = limit_broken(gpu_of(problem.q), loaded_version(), problem);
    TORCH_CHECK_NOT_IMPLEMENTED(why.empty(), "backend 'cudnn' ", why);
}

constexpr double NO_WEIGHT = -std::numeric_limits<double>::infinity();

// ---- One launch

// The tensors of a launch, by slot and shaped as in Problem. There is a key for every query.
using Launch = std::array<Tensor, SLOTS>;

Layout layout_of(const Tensor &t) {
    if (t.dim() == 1) return Layout::dense(Dtype::INT32, {t.size(0), 1, 1, 1});
    if (t.dim() == 3) return Layout::dense(Dtype::FP32, {t.size(0), t.size(1), t.size(2), 1});
    const at::ScalarType type = t.scalar_type();
    // The stride of a dimension of size 1 may be anything in torch, but not in cuDNN.
    const auto stride = [&](int dim) {
        const bool usable = t.stride(dim) > 0 && t.stride(dim) % 8 == 0;
        return usable ? t.stride(dim) : t.numel();
    };
    return {type == at::kFloat  ? Dtype::FP32
            : type == at::kHalf ? Dtype::FP16
                                : Dtype::BF16,
            {t.size(0), t.size(2), t.size(1), t.size(3)},
            {stride(0), stride(2), stride(1), 1}};
}

Tensor full_lengths(const Tensor &t) {
    return at::full({t.size(0)}, t.size(1), t.options().dtype(at::kInt));
}

// Here and below, false means that `run_plan` has none for the call, and the results are not
// written.
bool run(RunPlan &run_plan, const Problem &problem, Launch t) {
    Call call(problem.q);
    Staging staging(call.device);
    const bool is_backward = t[DOUT].defined();
    for (const Slot slot : {Q, K, V}) t[slot] = staging.input(t[slot]);
    t[OUT] = is_backward ? staging.input(t[OUT]) : staging.result(t[OUT]);
    const int64_t seq_q = t[Q].size(1), seq_k = t[K].size(1);
    const bool is_square = seq_q == seq_k && !t[LENGTHS_Q].defined();

    if (is_backward) {
        t[DOUT] = staging.input(t[DOUT]);
        for (const Slot slot : {DQ, DK, DV}) t[slot] = staging.result(t[slot]);
        if (reinterpret_cast<uintptr_t>(data_of(t[LSE])) % 16 != 0) t[LSE] = t[LSE].clone();
        t[ROW_SUMS] = empty_like_shape(t[LSE]);
        t[DQ_SUMS] = empty_like_shape(t[Q].transpose(1, 2), at::kFloat).transpose(1, 2);
        // Without lengths, the padding of a last tile scores 0, and exp(0 - lse) can overflow.
        if (!t[LENGTHS_Q].defined() && (seq_q % 128 != 0 || seq_k % 128 != 0)) {
            t[LENGTHS_Q] = full_lengths(t[Q]);
            t[LENGTHS_K] = full_lengths(t[K]);
        }
    }

    // A single query sees every key.
    const Diagonal causal = !problem.given.causal || seq_q == 1 ? Diagonal::NONE
                            : is_square                         ? Diagonal::TOP_LEFT
                                                                : Diagonal::BOTTOM_RIGHT;
    AttentionSpec spec{problem.q.get_device(), problem.scale(), causal};
    std::array<void *, SLOTS> pointers{};
    for (size_t slot = 0; slot < SLOTS; slot++) {
        if (t[slot].defined()) spec.layouts[slot] = layout_of(t[slot]);
        pointers[slot] = data_of(t[slot]);
    }
    if (!run_plan(spec, call, pointers)) return false;
    staging.deliver_results();
    return true;
}

// ---- Padding, and queries that see no key

// The rows of each sequence that take part: `count` of them from `first` on. cuDNN gets a copy with
// these at the top and zeros below, since it multiplies padding by 0, which keeps a NaN.
struct ActiveRows {
    Tensor first, count; // [batch]

    // cuDNN takes no empty sequence, so such a one gets a row of zeros.
    [[nodiscard]] Tensor lengths() const { return count.clamp_min(1); }

    // Along dimension 1. cuDNN's backward also takes no tensor of a single key.
    [[nodiscard]] Tensor take(const Tensor &t) const {
        const Tensor row =
            at::arange(std::max<int64_t>(t.size(1), 2), t.options().dtype(at::kLong));
        return rows_of(t, row.add(first.unsqueeze(1)), row.ge(count.unsqueeze(1)), 0);
    }

    void give(const Tensor &target, const Tensor &t, double elsewhere = 0) const {
        if (!target.defined()) return;
        const Tensor row =
            at::arange(target.size(1), t.options().dtype(at::kLong)).sub(first.unsqueeze(1));
        target.copy_(rows_of(t, row, row.lt(0).logical_or_(row.ge(count.unsqueeze(1))), elsewhere));
    }

  private:
    static Tensor rows_of(const Tensor &t, const Tensor &rows, const Tensor &absent, double fill) {
        c10::DimVector shape(t.sizes()), column(t.dim(), 1);
        column[0] = shape[0];
        column[1] = shape[1] = rows.size(1);
        return t.gather(1, rows.clamp(0, t.size(1) - 1).view(column).expand(shape))
            .masked_fill_(absent.view(column), fill);
    }
};

// A lone query gets an idle one beside it, since cuDNN 9.26 crashes as it plans its backward.
bool has_idle_rows(const Problem &problem) {
    const int64_t seq_q = problem.q.size(1), seq_k = problem.k.size(1);
    return problem.given.lengths_q || problem.given.lengths_k || seq_k == 1 ||
           problem.lse.numel() == 1 || (problem.given.causal && seq_q > seq_k);
}

// Of the queries and of the keys.
std::pair<ActiveRows, ActiveRows> active_rows(const Problem &problem) {
    const auto lengths = [](const OptionalTensor &given, const Tensor &t) {
        return given ? given->clamp(0, t.size(1)) : full_lengths(t);
    };
    const Tensor queries = lengths(problem.given.lengths_q, problem.q);
    const Tensor keys = lengths(problem.given.lengths_k, problem.k);
    const Tensor seeing =
        problem.given.causal ? queries.minimum(keys) : queries.masked_fill(keys.eq(0), 0);
    return {{queries.sub(seeing), seeing},
            {at::zeros(keys.sizes(), keys.options()), keys.masked_fill(queries.eq(0), 0)}};
}

Launch active_inputs(const Problem &problem, const ActiveRows &queries, const ActiveRows &keys) {
    Launch t;
    t[Q] = queries.take(problem.q);
    t[K] = keys.take(problem.k);
    t[V] = keys.take(problem.v);
    t[LENGTHS_Q] = queries.lengths();
    t[LENGTHS_K] = keys.lengths();
    return t;
}

// ---- The passes

bool forward_with(RunPlan &run_plan, const Problem &problem) {
    if (problem.remainder.defined()) problem.remainder.zero_(); // cuDNN gives only the rounded out
    if (problem.k.numel() == 0) {
        problem.out.zero_();
        problem.lse.fill_(NO_WEIGHT);
    } else if (!has_idle_rows(problem)) {
        return run(run_plan, problem, {problem.q, problem.k, problem.v, problem.out, problem.lse});
    } else {
        const auto [queries, keys] = active_rows(problem);
        Launch t = active_inputs(problem, queries, keys);
        const Tensor &q = t[Q];
        t[OUT] = at::empty({q.size(0), q.size(1), q.size(2), problem.v.size(3)}, q.options());
        t[LSE] = at::empty({q.size(0), q.size(2), q.size(1)}, problem.lse.options());
        if (!run(run_plan, problem, t)) return false;
        queries.give(problem.out, t[OUT]);
        queries.give(problem.lse.mT(), t[LSE].mT(), NO_WEIGHT);
    }
    return true;
}

// Fills DQ, DK and DV, with scratch for those that are absent: cuDNN always writes all three.
bool launch_backward(RunPlan &run_plan, const Problem &problem, Launch &t, const Tensor &dlse) {
    for (const auto &[gradient, input] : {std::pair{DQ, Q}, {DK, K}, {DV, V}})
        if (!t[gradient].defined()) t[gradient] = empty_like_shape(t[input]);
    if (!run(run_plan, problem, t)) return false;
    if (!dlse.defined()) return true;

    // cuDNN takes no dlse. Its dscores = weights * (dout.v - dout.out) is weights * dlse in a
    // second pass with v = 0, dout = (dlse, 0, ...) and out = (-1, 0, ...).
    Launch second = t;
    for (const Slot slot : {V, OUT, DOUT})
        second[slot] = at::zeros(t[slot].sizes(), t[slot].options());
    second[DOUT].select(3, 0).copy_(dlse.mT());
    second[OUT].select(3, 0).fill_(-1);
    for (const Slot slot : {DQ, DK, DV}) second[slot] = empty_like_shape(t[slot]);
    if (!run(run_plan, problem, second)) return false;
    for (const Slot slot : {DQ, DK}) t[slot].add_(second[slot]);
    return true;
}

bool backward_from_out(RunPlan &run_plan, const Problem &problem, const Gradients &g) {
    if (problem.k.numel() == 0) {
        if (g.dq.defined()) g.dq.zero_();
    } else if (!has_idle_rows(problem)) {
        Launch t{problem.q, problem.k, problem.v, problem.out, problem.lse, {},
                 {},        g.dout,    g.dq,      g.dk,        g.dv};
        return launch_backward(run_plan, problem, t, g.dlse);
    } else {
        const auto [queries, keys] = active_rows(problem);
        Launch t = active_inputs(problem, queries, keys);
        t[OUT] = queries.take(problem.out);
        t[DOUT] = queries.take(g.dout);
        t[LSE] = queries.take(problem.lse.mT()).mT().contiguous();
        const Tensor dlse = g.dlse.defined() ? queries.take(g.dlse.mT()).mT() : Tensor();
        if (!launch_backward(run_plan, problem, t, dlse)) return false;
        queries.give(g.dq, t[DQ]);
        keys.give(g.dk, t[DK]);
        keys.give(g.dv, t[DV]);
    }
    return true;
}

// Leaves in `problem` the results from which another back end's backward could start.
bool backward_with(RunPlan &run_plan, Problem &problem, const Gradients &g) {
    if (!wants_exact_row_sums(problem, g)) return backward_from_out(run_plan, problem, g);
    Problem own = with_own_results(problem);
    std::tie(problem.out, problem.lse, problem.remainder) =
        std::tie(own.out, own.lse, own.remainder);
    own.out = out_with_exact_row_sums(own, g.dout);
    return backward_from_out(run_plan, own, g);
}

// ---- backend="cudnn"

void cudnn_forward(const Problem &problem) {
    check(problem);
    forward_with(run_recent_plan, problem);
}

void cudnn_backward(const Problem &problem, const Gradients &g) {
    check(problem);
    if (g.dq.defined()) report_nondeterminism(problem, "cuDNN sums dq in no fixed order");
    Problem own = problem;
    backward_with(run_recent_plan, own, g);
}

// ---- backend="auto"

Problem rounded_if_fp8(Problem problem) {
    if (problem.given.fp8) round_to_fp8(problem);
    return problem;
}

void cudnn_or_native_forward(const Problem &problem) {
    if (!forward_with(run_first_plan, rounded_if_fp8(problem))) native_backend.forward(problem);
}

void cudnn_or_native_backward(const Problem &problem, const Gradients &g) {
    Problem own = rounded_if_fp8(problem);
    if (backward_with(run_first_plan, own, g)) return;
    std::tie(own.q, own.k, own.v) = std::tie(problem.q, problem.k, problem.v);
    native_backend.backward(own, g);
}

// A pass for which cuDNN has no plan runs natively. Both keep the same out and lse, so either's
// backward can follow either's forward.
constexpr Backend OR_NATIVE{.name = "cudnn",
                            .options = OPTIONS,
                            .rounds_to_fp8 = true,
                            .check = check,
                            .forward = cudnn_or_native_forward,
                            .backward = cudnn_or_native_backward};

} // namespace
} // namespace cudnn

constexpr Backend cudnn_backend{.name = "cudnn",
                                .options = cudnn::OPTIONS,
                                .check = cudnn::check,
                                .forward = cudnn::cudnn_forward,
                                .backward = cudnn::cudnn_backward};

bool cudnn_is_switched_on() {
    return at::globalContext().userEnabledCuDNNSDP() && at::globalContext().userEnabledCuDNN();
}

const Backend *cudnn_if_preferred(const Problem &problem) {
    if (problem.given.backend == AUTO_WITHOUT_CUDNN || !cudnn_is_switched_on() ||
        at::globalContext().deterministicAlgorithms())
        return nullptr;
    const int64_t version = cudnn::loaded_version();
    const bool is_preferred = version > 0 &&
                              cudnn::is_preferred(gpu_of(problem.q), version, problem) &&
                              cudnn::OR_NATIVE.objection(problem).empty();
    return is_preferred ? &cudnn::OR_NATIVE : nullptr;
}

} // namespace turbofan::attention
