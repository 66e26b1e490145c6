// The native back end: an attention call as the C library's params.
#include "attention.h"

namespace turbofan {
namespace {

tfan_attn_tensor view_of(const Tensor &t) {
    const auto stride = [&](int dim) { return t.size(dim) > 1 ? t.stride(dim) : 8; };
    return {data_of(t), stride(0), stride(1), stride(2)};
}

// Aligned to the right of [batch, heads, seq_q, seq_k].
tfan_attn_matrix matrix_of(const Tensor &t) {
    if (!t.defined()) return {};
    const auto stride = [&](int dim) {
        return t.dim() >= -dim && t.size(dim) > 1 ? t.stride(dim) : 0;
    };
    return {data_of(t), dtype_of(t), stride(-4), stride(-3), stride(-2), stride(-1)};
}

// A window of INT64_MAX is as unbounded as one of -1.
int64_t reach_of(int64_t window) { return window < INT64_MAX ? window + 1 : 0; }

// Points params at tensors, through copies where the kernels cannot address them as they are.
class Staging {
  public:
    Call call;

    explicit Staging(const Problem &problem) : call(problem.q), problem_(problem) {}

    // All but q, k, v and the results.
    tfan_attn_params options() {
        const Operands &x = problem_.given;
        const Settings &s = problem_.settings;
        tfan_attn_params p = sizes_and_dropout(s.dropout);
        p.kv_heads = problem_.k.size(2);
        p.dim = padded_dim(problem_.q);
        p.dim_v = padded_dim(problem_.v);
        p.dtype = dtype_of(problem_.q);
        p.scale = problem_.scale();
        p.causal = s.causal;
        p.deterministic = s.deterministic;
        p.reach_left = reach_of(s.window_left);
        p.reach_right = reach_of(s.window_right);
        p.softcap = static_cast<float>(s.softcap);
        p.bias_before_scale = s.bias_before_scale;
        if (x.mask) p.mask = matrix_of(*x.mask);
        if (x.bias) p.bias = matrix_of(*x.bias);
        p.sink = dense<float>(x.sink);
        p.slopes = dense<float>(x.slopes);
        p.slopes_batch_stride = x.slopes && x.slopes->dim() == 2 ? p.heads : 0;
        return p;
    }

    tfan_attn_params sizes_and_dropout(double dropout) {
        const Operands &x = problem_.given;
        tfan_attn_params p{};
        p.batch = x.sequences().expect_int();
        p.seq_q = problem_.q.size(1);
        p.seq_k = problem_.k.size(1);
        p.heads = problem_.q.size(2);
        p.queries = {dense<int32_t>(x.offsets_q), dense<int32_t>(x.lengths_q)};
        p.keys = {dense<int32_t>(x.offsets_k), dense<int32_t>(x.lengths_k)};
        p.dropout = static_cast<float>(dropout);
        if (p.dropout > 0) p.seeds = dense<int64_t>(x.seed);
        return p;
    }

    // All but out and probs.
    tfan_attn_params inputs() {
        tfan_attn_params p = options();
        p.q = input(problem_.q);
        p.k = input(problem_.k);
        p.v = input(problem_.v);
        p.lse = static_cast<float *>(data_of(problem_.lse));
        return p;
    }

    tfan_attn_tensor input(const Tensor &t) {
        if (is_addressable(t)) return view_of(t);
        const Tensor copy = padded_like(t);
        copy.narrow(3, 0, t.size(3)).copy_(t);
        copy.slice(3, t.size(3)).zero_();
        return view_of(copies_.emplace_back(copy));
    }

    tfan_attn_tensor result(const Tensor &t) {
        if (!t.defined()) return {};
        if (is_addressable(t)) return view_of(t);
        return view_of(results_.emplace_back(t, padded_like(t)).second);
    }

    void deliver_results() const {
        for (const auto &[target, copy] : results_) target.copy_(copy.narrow(3, 0, target.size(3)));
    }

  private:
    const Problem &problem_;
    std::vector<Tensor> copies_;
    std::vector<std::pair<Tensor, Tensor>> results_; // each with the copy that stands in for it

    [[nodiscard]] int64_t padded_dim(const Tensor &t) const {
        return tfan_attn_padded_dim(t.size(3), &call.device);
    }

    [[nodiscard]] Tensor padded_like(const Tensor &t) const {
        return at::empty({t.size(0), t.size(1), t.size(2), padded_dim(t)}, t.options());
    }

    [[nodiscard]] bool is_addressable(const Tensor &t) const {
        const tfan_attn_tensor view = view_of(t);
        return padded_dim(t) == t.size(3) && (t.stride(3) == 1 || t.size(3) == 1) &&
               tfan_attn_layout_ok(&view, &call.device);
    }

    // A check has no results, and must launch no copy. Nothing reads through its pointers.
    template <typename Element> const Element *dense(const OptionalTensor &t) {
        if (!t) return nullptr;
        const Tensor &usable =
            problem_.out.defined()
                ? copies_.emplace_back(t->to(c10::CppTypeToScalarType<Element>::value).contiguous())
                : *t;
        return static_cast<const Element *>(data_of(usable));
    }
};

void check(const Problem &problem) {
    alignas(16) static int64_t stand_in[2];
    Staging staging(problem);
    tfan_attn_params p = staging.options();
    p.q = p.k = p.v = p.out = {stand_in, 8, 8, 8};
    p.lse = reinterpret_cast<float *>(stand_in);
    if (problem.probs.defined()) p.probs = p.lse;
    if (p.dropout > 0) p.seeds = stand_in;
    size_t bytes = 0;
    raise_unless_ok(tfan_attn_fwd_workspace(&p, &staging.call.device, &bytes));
}

void forward(const Problem &problem) {
    Staging staging(problem);
    Call &call = staging.call;
    tfan_attn_params p = staging.inputs();
    p.out = staging.result(problem.out);
    p.probs = static_cast<float *>(data_of(problem.probs));
    size_t bytes = 0;
    raise_unless_ok(tfan_attn_fwd_workspace(&p, &call.device, &bytes));
    raise_unless_ok(tfan_attn_fwd(&p, &call.device, call.workspace(bytes)));
    staging.deliver_results();
}

void backward(const Problem &problem, const Gradients &g) {
    Staging staging(problem);
    Call &call = staging.call;
    tfan_attn_bwd_params p{staging.inputs(),
                           staging.input(g.dout),
                           static_cast<float *>(data_of(g.dlse)),
                           staging.result(g.dq),
                           staging.result(g.dk),
                           staging.result(g.dv),
                           matrix_of(g.dbias),
                           static_cast<float *>(data_of(g.dsink))};
    p.fwd.out = staging.input(problem.out);
    p.fwd.deterministic |= at::globalContext().deterministicAlgorithms();

    size_t bytes = 0;
    tfan_status status = tfan_attn_bwd_workspace(&p, &call.device, &bytes);
    if (status.code == TFAN_UNSUPPORTED && p.fwd.deterministic) {
        p.fwd.deterministic = false;
        raise_unless_ok(tfan_attn_bwd_workspace(&p, &call.device, &bytes));
        report_nondeterminism(problem.settings, status.why);
    } else {
        raise_unless_ok(status);
    }
    raise_unless_ok(tfan_attn_bwd(&p, &call.device, call.workspace(bytes)));
    staging.deliver_results();
}

} // namespace

const Backend native_backend{"native", check, forward, backward};

Tensor kept_pairs(const Problem &problem, double dropout) {
    Staging staging(problem);
    const tfan_attn_params p = staging.sizes_and_dropout(dropout);
    Tensor keep = at::empty({problem.q.size(0), p.heads, p.seq_q, p.seq_k},
                            problem.q.options().dtype(at::kBool));
    raise_unless_ok(
        tfan_attn_dropout_mask(&p, static_cast<uint8_t *>(data_of(keep)), &staging.call.device));
    return keep;
}

} // namespace turbofan
