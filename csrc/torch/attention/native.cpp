// The native and portable back ends: an attention call as the C library's params.
#include "backend.h"

namespace turbofan::attention {
namespace {

// Aligned to the right of [batch, heads, seq_q, seq_k].
tfan_attn_matrix matrix_of(const Tensor &t) {
    if (!t.defined()) return {};
    const auto stride = [&](int dim) {
        return t.dim() >= -dim && t.size(dim) > 1 ? t.stride(dim) : 0;
    };
    return {data_of(t), dtype_of(t), stride(-4), stride(-3), stride(-2), stride(-1)};
}

// Makes params, and keeps alive the copies that they point to.
class Params {
  public:
    Call call;
    Staging staging{call.device};

    explicit Params(const Problem &problem) : call(problem.q), problem_(problem) {}

    // All but q, k, v and the results.
    tfan_attn_params options() {
        const Arguments &x = problem_.given;
        tfan_attn_params p = sizes_and_dropout(x.dropout);
        p.kv_heads = problem_.k.size(2);
        p.dim = staging.padded_dim(problem_.q);
        p.dim_v = staging.padded_dim(problem_.v);
        p.dtype = dtype_of(problem_.q);
        p.scale = problem_.scale();
        p.causal = x.causal;
        p.deterministic = x.deterministic;
        p.fp8 = x.fp8;
        p.reach_left = reach_of(x.window_left);
        p.reach_right = reach_of(x.window_right);
        p.softcap = static_cast<float>(x.softcap);
        p.bias_before_scale = x.bias_before_scale;
        if (x.mask) p.mask = matrix_of(*x.mask);
        if (x.bias) p.bias = matrix_of(*x.bias);
        p.sink = dense<float>(x.sink);
        p.slopes = dense<float>(x.slopes);
        p.slopes_batch_stride = x.slopes && x.slopes->dim() == 2 ? p.heads : 0;
        p.shifts = dense<int32_t>(problem_.shifts);
        p.overlapped = problem_.is_block;
        return p;
    }

    tfan_attn_params sizes_and_dropout(double dropout) {
        const Arguments &x = problem_.given;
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
        p.q = view_of(staging.input(problem_.q));
        p.k = view_of(staging.input(problem_.k));
        p.v = view_of(staging.input(problem_.v));
        p.lse = static_cast<float *>(data_of(problem_.lse));
        p.remainder = static_cast<int8_t *>(data_of(problem_.remainder));
        return p;
    }

  private:
    const Problem &problem_;
    std::vector<Tensor> copies_;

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

template <bool PORTABLE> void native_check(const Problem &problem) {
    alignas(16) static int64_t stand_in[2];
    Params params(problem);
    tfan_attn_params p = params.options();
    p.portable = PORTABLE;
    p.q = p.k = p.v = p.out = {stand_in, 8, 8, 8};
    p.lse = reinterpret_cast<float *>(stand_in);
    if (problem.given.wants_probs) p.probs = p.lse;
    if (p.dropout > 0) p.seeds = stand_in;
    size_t bytes = 0;
    raise_unless_ok(tfan_attn_fwd_workspace(&p, &params.call.device, &bytes));
}

template <bool PORTABLE> void native_forward(const Problem &problem) {
    Params params(problem);
    Call &call = params.call;
    tfan_attn_params p = params.inputs();
    p.portable = PORTABLE;
    p.out = view_of(params.staging.result(problem.out));
    p.probs = static_cast<float *>(data_of(problem.probs));
    size_t bytes = 0;
    raise_unless_ok(tfan_attn_fwd_workspace(&p, &call.device, &bytes));
    raise_unless_ok(tfan_attn_fwd(&p, &call.device, call.workspace(bytes)));
    params.staging.deliver_results();
}

template <bool PORTABLE> void native_backward(const Problem &problem, const Gradients &g) {
    Params params(problem);
    Call &call = params.call;
    tfan_attn_bwd_params p{params.inputs(),
                           view_of(params.staging.input(g.dout)),
                           static_cast<float *>(data_of(g.dlse)),
                           view_of(params.staging.result(g.dq)),
                           view_of(params.staging.result(g.dk)),
                           view_of(params.staging.result(g.dv)),
                           matrix_of(g.dbias),
                           static_cast<float *>(data_of(g.dsink))};
    p.fwd.portable = PORTABLE;
    p.fwd.out = view_of(params.staging.input(problem.out));
    p.fwd.deterministic |= at::globalContext().deterministicAlgorithms();

    size_t bytes = 0;
    tfan_status status = tfan_attn_bwd_workspace(&p, &call.device, &bytes);
    if (status.code == TFAN_UNSUPPORTED && p.fwd.deterministic) {
        p.fwd.deterministic = false;
        raise_unless_ok(tfan_attn_bwd_workspace(&p, &call.device, &bytes));
        report_nondeterminism(problem, status.why);
    } else {
        raise_unless_ok(status);
    }
    raise_unless_ok(tfan_attn_bwd(&p, &call.device, call.workspace(bytes)));
    params.staging.deliver_results();
}

template <bool PORTABLE> constexpr Backend library_backend(const char *name) {
    return {.name = name,
            .options =
                options_named({"bias", "sink", "mask", "alibi_slopes", "dropout_seed",
                               "cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k",
                               "dropout_p", "softmax_scale", "causal", "window_size", "softcap",
                               "bias_before_scale", "deterministic", "fp8", "return_attn_probs"}),
            .runs_blocks = true,
            .rounds_to_fp8 = true,
            .check = native_check<PORTABLE>,
            .forward = native_forward<PORTABLE>,
            .backward = native_backward<PORTABLE>};
}

} // namespace

constexpr Backend native_backend = library_backend<false>("native");
constexpr Backend portable_backend = library_backend<true>("portable");

int64_t Staging::padded_dim(const Tensor &t) const {
    return tfan_attn_padded_dim(t.size(3), &device_);
}

Tensor Staging::input(const Tensor &t) {
    if (is_addressable(t)) return t;
    const Tensor &copy = inputs_.emplace_back(padded_like(t));
    copy.narrow(3, 0, t.size(3)).copy_(t);
    copy.slice(3, t.size(3)).zero_();
    return copy;
}

Tensor Staging::result(const Tensor &t) {
    if (!t.defined() || is_addressable(t)) return t;
    return results_.emplace_back(t, padded_like(t)).second;
}

void Staging::deliver_results() const {
    for (const auto &[target, stand_in] : results_)
        target.copy_(stand_in.narrow(3, 0, target.size(3)));
}

Tensor Staging::padded_like(const Tensor &t) const {
    return at::empty({t.size(0), t.size(1), t.size(2), padded_dim(t)}, t.options());
}

bool Staging::is_addressable(const Tensor &t) const {
    const tfan_attn_tensor view = view_of(t);
    return padded_dim(t) == t.size(3) && (t.stride(3) == 1 || t.size(3) == 1) &&
           tfan_attn_layout_ok(&view, &device_);
}

void merge(c10::ArrayRef<Part> parts, const Part &earlier, const Part &result) {
    const auto params_of = [](const Part &part) {
        return tfan_attn_part{view_of(part.values), static_cast<float *>(data_of(part.lse)),
                              part.rows, static_cast<int8_t *>(data_of(part.remainder))};
    };
    const Tensor &out = result.values;
    tfan_attn_merge_params p{.earlier = params_of(earlier),
                             .out = view_of(out),
                             .lse = static_cast<float *>(data_of(result.lse)),
                             .batch = out.size(0),
                             .seq = out.size(1),
                             .heads = out.size(2),
                             .dim = out.size(3),
                             .dtype = dtype_of(parts.empty() ? out : parts[0].values),
                             .out_dtype = dtype_of(out),
                             .remainder = static_cast<int8_t *>(data_of(result.remainder))};
    std::ranges::transform(parts, p.parts, params_of);
    const Call call(out);
    raise_unless_ok(tfan_attn_merge(&p, &call.device));
}

void round_to_fp8(Problem &problem) {
    Params params(problem);
    const tfan_attn_params p = params.inputs();
    const std::array copies{empty_like_shape(problem.q), empty_like_shape(problem.k),
                            empty_like_shape(problem.v)};
    std::array<tfan_attn_tensor, 3> rounded{};
    for (size_t i = 0; i < copies.size(); i++)
        rounded[i] = view_of(params.staging.result(copies[i]));
    raise_unless_ok(tfan_attn_round_fp8(&p, rounded.data(), &params.call.device));
    params.staging.deliver_results();
    std::tie(problem.q, problem.k, problem.v) = std::tuple_cat(copies);
}

Tensor kept_pairs(const Problem &problem, double dropout) {
    Params params(problem);
    const tfan_attn_params p = params.sizes_and_dropout(dropout);
    Tensor keep = at::empty({problem.q.size(0), p.heads, p.seq_q, p.seq_k},
                            problem.q.options().dtype(at::kBool));
    raise_unless_ok(
        tfan_attn_dropout_mask(&p, static_cast<uint8_t *>(data_of(keep)), &params.call.device));
    return keep;
}

} // namespace turbofan::attention
