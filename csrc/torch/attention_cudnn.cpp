// The cuDNN back end. ATen's cuDNN operators have no bottom-right causal mask, take no lengths for
// a dense batch and keep every plan for ever, so this calls cuDNN itself.
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "attention.h"
#include "attention_staging.h"
#include "capability.h"
#include "cudnn_attention.h"

namespace turbofan {
namespace {

constexpr double NO_WEIGHT = -std::numeric_limits<double>::infinity();

// ---- What it supports

bool cudnn_is_loaded() {
    return at::native::getCudnnHandle != nullptr && cudnnGetVersion != nullptr &&
           cudaDeviceGetAttribute != nullptr && cudaStreamIsCapturing != nullptr &&
           cudnnGetVersion() >= 91000;
}

// 8 for sm_80 to sm_89, and so on.
int generation_of(const Tensor &t) { return capability_of(t) / 10; }

// The first option of the call that cuDNN lacks here, or null.
const char *lacking_option(const Problem &problem) {
    const Operands &x = problem.given;
    const Settings &s = problem.settings;
    const bool has_window = s.window_left >= 0 || (s.window_right >= 0 && !s.causal);
    for (const auto &[name, given] : {std::pair{"cu_seqlens_q and cu_seqlens_k", x.is_varlen()},
                                      {"dropout_p", s.dropout > 0},
                                      {"window_size", has_window},
                                      {"bias", x.bias.has_value()},
                                      {"alibi_slopes", x.slopes.has_value()},
                                      {"deterministic", s.deterministic},
                                      {"return_attn_probs", problem.probs.defined()},
                                      {"sink", x.sink.has_value()},
                                      {"softcap", s.softcap > 0},
                                      {"mask", x.mask.has_value()},
                                      {"a softmax_scale of 0", problem.scale() == 0}})
        if (given) return name;
    return nullptr;
}

// Why cuDNN cannot run the call and its backward; empty if it can.
std::string objection(const Problem &problem) {
    const Tensor &q = problem.q;
    if (const char *option = lacking_option(problem)) return c10::str("does not support ", option);
    if (q.scalar_type() == at::kFloat) return "takes bfloat16 or float16, but q is float32";
    if (!q.is_cuda()) return c10::str("needs an NVIDIA GPU, but q is on ", q.device());
    if (!cudnn_is_loaded()) return "needs a build of torch that comes with cuDNN 9.10 or later";
    const int generation = generation_of(q);
    if (generation < 8)
        return c10::str("needs sm_80 or later, but ", q.device(), " is sm_", generation, "x");

    const int64_t dim = q.size(3), dim_v = problem.v.size(3);
    const bool is_mla = generation == 10 && dim == 192 && dim_v == 128;
    if (generation != 9 && !is_mla && std::max(dim, dim_v) > 128)
        return c10::str("takes head dims up to 128 on this GPU, but they are ", dim, " and ",
                        dim_v);
    return {};
}

void cudnn_check(const Problem &problem) {
    const std::string why = objection(problem);
    TORCH_CHECK_NOT_IMPLEMENTED(why.empty(), "backend 'cudnn' ", why);
}

// ---- One launch

// The tensors of a launch, by slot and shaped as in Problem. There is a key for every query.
using Launch = std::array<Tensor, cudnn::SLOTS>;

cudnn::Layout layout_of(const Tensor &t) {
    using cudnn::Dtype;
    if (t.dim() == 1) return cudnn::Layout::dense(Dtype::INT32, {t.size(0), 1, 1, 1});
    if (t.dim() == 3)
        return cudnn::Layout::dense(Dtype::FP32, {t.size(0), t.size(1), t.size(2), 1});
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

void run(const Problem &problem, Launch t) {
    using namespace cudnn;
    // Never destroyed: at exit, CUDA may have gone first.
    static auto &plans = *new PlanCache;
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
    const Diagonal causal = !problem.settings.causal || seq_q == 1 ? Diagonal::NONE
                            : is_square                            ? Diagonal::TOP_LEFT
                                                                   : Diagonal::BOTTOM_RIGHT;
    AttentionSpec spec{call.device.gpu, problem.scale(), causal};
    std::array<void *, SLOTS> pointers{};
    for (size_t slot = 0; slot < SLOTS; slot++) {
        if (t[slot].defined()) spec.layouts[slot] = layout_of(t[slot]);
        pointers[slot] = data_of(t[slot]);
    }
    plans.run(spec, call, pointers);
    staging.deliver_results();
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

bool has_idle_rows(const Problem &problem) {
    const int64_t seq_q = problem.q.size(1), seq_k = problem.k.size(1);
    return problem.given.lengths_q || problem.given.lengths_k || seq_k == 1 ||
           (problem.settings.causal && seq_q > seq_k);
}

// Of the queries and of the keys.
std::pair<ActiveRows, ActiveRows> active_rows(const Problem &problem) {
    const auto lengths = [](const OptionalTensor &given, const Tensor &t) {
        return given ? given->clamp(0, t.size(1)) : full_lengths(t);
    };
    const Tensor queries = lengths(problem.given.lengths_q, problem.q);
    const Tensor keys = lengths(problem.given.lengths_k, problem.k);
    const Tensor seeing =
        problem.settings.causal ? queries.minimum(keys) : queries.masked_fill(keys.eq(0), 0);
    return {{queries.sub(seeing), seeing},
            {at::zeros(keys.sizes(), keys.options()), keys.masked_fill(queries.eq(0), 0)}};
}

Launch active_inputs(const Problem &problem, const ActiveRows &queries, const ActiveRows &keys) {
    Launch t;
    t[cudnn::Q] = queries.take(problem.q);
    t[cudnn::K] = keys.take(problem.k);
    t[cudnn::V] = keys.take(problem.v);
    t[cudnn::LENGTHS_Q] = queries.lengths();
    t[cudnn::LENGTHS_K] = keys.lengths();
    return t;
}

// ---- The passes

bool has_no_scores(const Problem &problem) {
    return problem.q.numel() == 0 || problem.k.numel() == 0;
}

void cudnn_forward(const Problem &problem) {
    using namespace cudnn;
    cudnn_check(problem);
    if (has_no_scores(problem)) {
        problem.out.zero_();
        problem.lse.fill_(NO_WEIGHT);
    } else if (!has_idle_rows(problem)) {
        run(problem, {problem.q, problem.k, problem.v, problem.out, problem.lse});
    } else {
        const auto [queries, keys] = active_rows(problem);
        Launch t = active_inputs(problem, queries, keys);
        const Tensor &q = t[Q];
        t[OUT] = at::empty({q.size(0), q.size(1), q.size(2), problem.v.size(3)}, q.options());
        t[LSE] = at::empty({q.size(0), q.size(2), q.size(1)}, problem.lse.options());
        run(problem, t);
        queries.give(problem.out, t[OUT]);
        queries.give(problem.lse.mT(), t[LSE].mT(), NO_WEIGHT);
    }
}

// Fills DQ, DK and DV, with scratch for those that are absent: cuDNN always writes all three.
void run_backward(const Problem &problem, Launch &t, const Tensor &dlse) {
    using namespace cudnn;
    for (const auto &[gradient, input] : {std::pair{DQ, Q}, {DK, K}, {DV, V}})
        if (!t[gradient].defined()) t[gradient] = empty_like_shape(t[input]);
    run(problem, t);
    if (!dlse.defined()) return;

    // cuDNN takes no dlse. Its dscores = weights * (dout.v - dout.out) is weights * dlse in a
    // second pass with v = 0, dout = (dlse, 0, ...) and out = (-1, 0, ...).
    Launch second = t;
    for (const Slot slot : {V, OUT, DOUT})
        second[slot] = at::zeros(t[slot].sizes(), t[slot].options());
    second[DOUT].select(3, 0).copy_(dlse.mT());
    second[OUT].select(3, 0).fill_(-1);
    for (const Slot slot : {DQ, DK, DV}) second[slot] = empty_like_shape(t[slot]);
    run(problem, second);
    for (const Slot slot : {DQ, DK}) t[slot].add_(second[slot]);
}

void cudnn_backward(const Problem &problem, const Gradients &g) {
    using namespace cudnn;
    cudnn_check(problem);
    if (g.dq.defined()) report_nondeterminism(problem.settings, "cuDNN sums dq in no fixed order");
    if (has_no_scores(problem)) {
        for (const Tensor &gradient : {g.dq, g.dk, g.dv})
            if (gradient.defined()) gradient.zero_();
    } else if (!has_idle_rows(problem)) {
        Launch t{problem.q, problem.k, problem.v, problem.out, problem.lse, {},
                 {},        g.dout,    g.dq,      g.dk,        g.dv};
        run_backward(problem, t, g.dlse);
    } else {
        const auto [queries, keys] = active_rows(problem);
        Launch t = active_inputs(problem, queries, keys);
        t[OUT] = queries.take(problem.out);
        t[DOUT] = queries.take(g.dout);
        t[LSE] = queries.take(problem.lse.mT()).mT().contiguous();
        run_backward(problem, t, g.dlse.defined() ? queries.take(g.dlse.mT()).mT() : Tensor());
        queries.give(g.dq, t[DQ]);
        keys.give(g.dk, t[DK]);
        keys.give(g.dv, t[DV]);
    }
}

} // namespace

const Backend cudnn_backend{"cudnn", cudnn_check, cudnn_forward, cudnn_backward};

bool cudnn_is_preferred(const Problem &problem) {
    return cudnn_is_loaded() && generation_of(problem.q) > 9 && objection(problem).empty() &&
           !at::globalContext().deterministicAlgorithms();
}

} // namespace turbofan
