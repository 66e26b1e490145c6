// flash_attn_func, and the forward and backward operators that it is made of.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/zeros_like.h>

#include "glue.h"

namespace turbofan {
namespace {

using Scale = std::optional<double>;

void check_inputs(const Tensor &q, const Tensor &k, const Tensor &v) {
    check_floating("q", q, "q", q);
    check_same_dtype("k", k, "q", q);
    check_same_dtype("v", v, "q", q);
    for (const auto &[name, t] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}})
        TORCH_CHECK_VALUE(t->dim() == 4, name, " has shape ", t->sym_sizes(),
                          "; it must have 4 dimensions: batch, sequence, heads and head dim");
    check_shape("k", k, {q.sym_size(0), k.sym_size(1), k.sym_size(2), q.sym_size(3)},
                "with q's batch size and head dim");
    check_shape("v", v, {k.sym_size(0), k.sym_size(1), k.sym_size(2), v.sym_size(3)},
                "with k's batch size, length and heads");
}

// Dense, with batch, sequence and heads in the memory order that they have in `like`. Expanded
// dimensions go outermost.
Tensor empty_in_order_of(const Tensor &like, const c10::SymInt &head_dim) {
    const auto is_outside = [&](int64_t a, int64_t b) {
        const c10::SymInt first = like.sym_stride(a), second = like.sym_stride(b);
        if (TORCH_GUARD_OR_FALSE(second.sym_eq(0))) return false;
        return TORCH_GUARD_OR_FALSE(first.sym_eq(0)) || TORCH_GUARD_OR_FALSE(first.sym_gt(second));
    };
    std::array<int64_t, 4> order{0, 1, 2, 3};
    for (int i = 1; i < 3; i++)
        for (int j = i; j > 0 && is_outside(order[j], order[j - 1]); j--)
            std::swap(order[j], order[j - 1]);
    return at::empty_permuted_symint(
        {like.sym_size(0), like.sym_size(1), like.sym_size(2), head_dim}, order, like.options());
}

tfan_attn_tensor view_of(const Tensor &t) {
    if (!t.defined()) return {};
    const auto stride = [&](int dim) { return t.size(dim) > 1 ? t.stride(dim) : 8; };
    return {data_of(t), stride(0), stride(1), stride(2)};
}

// The tensor itself if the kernels can address it, else a dense copy.
Tensor addressable(const Tensor &t, const Call &call) {
    const tfan_attn_tensor view = view_of(t);
    const bool usable =
        (t.stride(3) == 1 || t.size(3) == 1) && tfan_attn_layout_ok(&view, &call.device);
    return usable ? t : t.clone(at::MemoryFormat::Contiguous);
}

// The forward's params, and any copies that they point to.
struct Problem {
    Tensor q, k, v, out, lse;
    tfan_attn_params params{};

    Problem(const Call &call, const std::array<Tensor, 5> &tensors, Scale scale, bool causal,
            bool deterministic)
        : q(addressable(tensors[0], call)), k(addressable(tensors[1], call)),
          v(addressable(tensors[2], call)), out(addressable(tensors[3], call)),
          lse(tensors[4].contiguous()) {
        params.q = view_of(q);
        params.k = view_of(k);
        params.v = view_of(v);
        params.out = view_of(out);
        params.lse = static_cast<float *>(data_of(lse));
        params.batch = q.size(0);
        params.seq_q = q.size(1);
        params.seq_k = k.size(1);
        params.heads = q.size(2);
        params.kv_heads = k.size(2);
        params.dim = q.size(3);
        params.dim_v = v.size(3);
        params.dtype = dtype_of(q);
        params.scale =
            static_cast<float>(scale.value_or(1 / std::sqrt(static_cast<double>(params.dim))));
        params.causal = causal;
        params.deterministic = deterministic;
    }
};

std::tuple<Tensor, Tensor> attn_fwd_meta(const Tensor &q, const Tensor &k, const Tensor &v, Scale,
                                         bool, bool) {
    check_inputs(q, k, v);
    return {empty_in_order_of(q, v.sym_size(3)),
            at::empty_symint({q.sym_size(0), q.sym_size(2), q.sym_size(1)},
                             q.options().dtype(at::kFloat))};
}

std::tuple<Tensor, Tensor> attn_fwd(const Tensor &q, const Tensor &k, const Tensor &v, Scale scale,
                                    bool causal, bool deterministic) {
    auto [out, lse] = attn_fwd_meta(q, k, v, scale, causal, deterministic);
    Call call(q);
    const Problem problem(call, {q, k, v, out, lse}, scale, causal, deterministic);
    size_t bytes = 0;
    raise_unless_ok(tfan_attn_fwd_workspace(&problem.params, &call.device, &bytes));
    raise_unless_ok(tfan_attn_fwd(&problem.params, &call.device, call.workspace(bytes)));
    return {problem.out, problem.lse};
}

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

Gradients attn_bwd_meta(const Tensor &dout, const OptionalTensor &dlse, const Tensor &q,
                        const Tensor &k, const Tensor &v, const Tensor &out, const Tensor &lse,
                        Scale, bool, bool, std::array<bool, 3> wanted) {
    check_inputs(q, k, v);
    for (const auto &[name, t] : {std::pair{"out", &out}, {"dout", &dout}}) {
        check_same_dtype(name, *t, "q", q);
        check_shape(name, *t, {q.sym_size(0), q.sym_size(1), q.sym_size(2), v.sym_size(3)},
                    "as in the forward");
    }
    for (const auto &[name, t] : {std::pair{"lse", &lse}, {"dlse", dlse ? &*dlse : &lse}}) {
        check_on_device(name, *t, "q", q);
        TORCH_CHECK_TYPE(t->scalar_type() == at::kFloat, name, " must be float32");
        check_shape(name, *t, {q.sym_size(0), q.sym_size(2), q.sym_size(1)}, "as in the forward");
    }
    const auto gradient = [](const Tensor &t, bool is_wanted) {
        return is_wanted ? empty_in_order_of(t, t.sym_size(3)) : Tensor();
    };
    return {gradient(q, wanted[0]), gradient(k, wanted[1]), gradient(v, wanted[2])};
}

Gradients attn_bwd(const Tensor &dout, const OptionalTensor &dlse, const Tensor &q, const Tensor &k,
                   const Tensor &v, const Tensor &out, const Tensor &lse, Scale scale, bool causal,
                   bool deterministic, std::array<bool, 3> wanted) {
    auto [dq, dk, dv] =
        attn_bwd_meta(dout, dlse, q, k, v, out, lse, scale, causal, deterministic, wanted);
    Call call(q);
    const bool torch_asks = wanted[0] && at::globalContext().deterministicAlgorithms();
    const Problem problem(call, {q, k, v, out, lse}, scale, causal, deterministic || torch_asks);
    const Tensor usable_dout = addressable(dout, call);
    const Tensor dense_dlse = dlse ? dlse->contiguous() : Tensor();
    tfan_attn_bwd_params p{
        problem.params, view_of(usable_dout), static_cast<float *>(data_of(dense_dlse)),
        view_of(dq),    view_of(dk),          view_of(dv)};

    size_t bytes = 0;
    tfan_status status = tfan_attn_bwd_workspace(&p, &call.device, &bytes);
    if (status.code == TFAN_UNSUPPORTED && torch_asks && !deterministic) {
        // Raises, or only warns, as torch.use_deterministic_algorithms was told to.
        at::Context::alertNotDeterministic("the backward of turbofan.flash_attn_func");
        p.fwd.deterministic = false;
        status = tfan_attn_bwd_workspace(&p, &call.device, &bytes);
    }
    raise_unless_ok(status);
    raise_unless_ok(tfan_attn_bwd(&p, &call.device, call.workspace(bytes)));
    return {dq, dk, dv};
}

const auto &attn_fwd_op() { return dispatched<attn_fwd>("turbofan::_attn_fwd"); }

struct Attention : torch::autograd::Function<Attention> {
    static variable_list forward(AutogradContext *ctx, const Tensor &q, const Tensor &k,
                                 const Tensor &v, Scale scale, bool causal, bool deterministic) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        auto [out, lse] = attn_fwd_op().call(q, k, v, scale, causal, deterministic);
        ctx->save_for_backward({q, k, v, out, lse});
        ctx->saved_data["scale"] = scale;
        ctx->saved_data["causal"] = causal;
        ctx->saved_data["deterministic"] = deterministic;
        ctx->set_materialize_grads(false);
        return {out, lse};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        const Tensor &out = saved[3];
        auto [dq, dk, dv] =
            dispatched<attn_bwd>("turbofan::_attn_bwd")
                .call(
                    grads[0].defined() ? grads[0] : at::zeros_like(out), if_defined(grads[1]),
                    saved[0], saved[1], saved[2], out, saved[4],
                    ctx->saved_data["scale"].toOptional<double>(),
                    ctx->saved_data["causal"].toBool(), ctx->saved_data["deterministic"].toBool(),
                    {ctx->needs_input_grad(0), ctx->needs_input_grad(1), ctx->needs_input_grad(2)});
        return {dq, dk, dv, {}, {}, {}};
    }
};

std::tuple<Tensor, Tensor> attn_fwd_autograd(const Tensor &q, const Tensor &k, const Tensor &v,
                                             Scale scale, bool causal, bool deterministic) {
    // Only dq can differ from run to run.
    deterministic = deterministic && needs_gradient(q);
    if (any_needs_gradient(q, k, v)) {
        const variable_list results = Attention::apply(q, k, v, scale, causal, deterministic);
        return {results[0], results[1]};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return attn_fwd_op().call(q, k, v, scale, causal, deterministic);
}

template <c10::DeviceType Device>
std::tuple<Tensor, Tensor> attn_fwd_autocast(const Tensor &q, const Tensor &k, const Tensor &v,
                                             Scale scale, bool causal, bool deterministic) {
    const c10::impl::ExcludeDispatchKeyGuard below_autocast(
        at::autocast::get_autocast_dispatch_key_from_device_type(Device));
    const auto cast = [](const Tensor &t) {
        return at::autocast::cached_cast(at::autocast::get_autocast_dtype(Device), t, Device);
    };
    return attn_fwd_op().call(cast(q), cast(k), cast(v), scale, causal, deterministic);
}

void check_backend(std::string_view backend) {
    const char *name = "backend",
               *chosen = backend == "auto" ? std::getenv("TURBOFAN_BACKEND") : nullptr;
    if (chosen != nullptr && *chosen != '\0') {
        name = "TURBOFAN_BACKEND";
        backend = chosen;
    }
    if (backend == "auto" || backend == "native") return;
    const std::string why = c10::str(name, " is '", backend, "'; it must be 'auto' or 'native'");
    TORCH_CHECK_NOT_IMPLEMENTED(backend != "portable" && backend != "cudnn" && backend != "unfused",
                                why);
    TORCH_CHECK_VALUE(false, why);
}

void refuse_if(bool given, const char *option, const char *allowed) {
    TORCH_CHECK_NOT_IMPLEMENTED(!given, "flash_attn_func does not support ", option,
                                "; it must be ", allowed);
}

std::vector<Tensor> flash_attn_func(
    const Tensor &q, const Tensor &k, const Tensor &v, double dropout_p, Scale scale, bool causal,
    at::IntArrayRef window, const OptionalTensor &bias, const OptionalTensor &alibi_slopes,
    bool deterministic, bool return_lse, bool return_attn_probs, const OptionalTensor &sink,
    double softcap, const OptionalTensor &mask, bool /* bias_before_scale: there is no bias */,
    const OptionalTensor &seqlens_q, const OptionalTensor &seqlens_k, std::string_view backend) {
    TORCH_CHECK_VALUE(dropout_p >= 0 && dropout_p <= 1, "dropout_p is ", dropout_p,
                      "; it must be from 0 to 1");
    TORCH_CHECK_VALUE(softcap >= 0, "softcap is ", softcap, "; it must not be negative");
    TORCH_CHECK_VALUE(window.size() == 2 && window[0] >= -1 && window[1] >= -1, "window_size is ",
                      window, "; it must be (left, right), each -1 or more");
    refuse_if(dropout_p != 0, "dropout_p", "0");
    refuse_if(softcap != 0, "softcap", "0");
    refuse_if(window[0] != -1 || (window[1] != -1 && !causal), "window_size", "(-1, -1)");
    refuse_if(return_attn_probs, "return_attn_probs", "False");
    for (const auto &[name, t] : {std::pair{"bias", &bias},
                                  {"alibi_slopes", &alibi_slopes},
                                  {"sink", &sink},
                                  {"mask", &mask},
                                  {"seqlens_q", &seqlens_q},
                                  {"seqlens_k", &seqlens_k}})
        refuse_if(t->has_value(), name, "None");
    check_backend(backend);
    for (const auto &[name, t] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}})
        check_on_device(name, *t, "q", q);

    auto [out, lse] =
        attn_fwd_op().call(q, k, v, scale, causal, deterministic && c10::GradMode::is_enabled());
    if (return_lse) return {out, lse};
    return {out};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(
        library,
        "flash_attn_func(Tensor q, Tensor k, Tensor v, float dropout_p=0.0, float? "
        "softmax_scale=None, "
        "bool causal=False, int[] window_size=[-1, -1], Tensor? bias=None, Tensor? "
        "alibi_slopes=None, "
        "bool deterministic=False, bool return_lse=False, bool return_attn_probs=False, "
        "Tensor? sink=None, *, float softcap=0.0, Tensor? mask=None, bool bias_before_scale=False, "
        "Tensor? seqlens_q=None, Tensor? seqlens_k=None, str backend='auto') -> Tensor[]");
    library.impl("flash_attn_func", TORCH_FN(flash_attn_func));

    define(library, "_attn_fwd(Tensor q, Tensor k, Tensor v, float? scale, bool causal, "
                    "bool deterministic) -> (Tensor out, Tensor lse)");
    implement<attn_fwd, attn_fwd_meta>(library, "_attn_fwd");
    implement_autograd<attn_fwd_autograd>(library, "_attn_fwd");
    library.impl("_attn_fwd", c10::DispatchKey::AutocastCPU, TORCH_FN(attn_fwd_autocast<at::kCPU>));
    library.impl("_attn_fwd", c10::DispatchKey::AutocastCUDA,
                 TORCH_FN(attn_fwd_autocast<at::kCUDA>));

    define(library,
           "_attn_bwd(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, "
           "Tensor lse, float? scale, bool causal, bool deterministic, bool[3] wanted) "
           "-> (Tensor dq, Tensor dk, Tensor dv)");
    implement<attn_bwd, attn_bwd_meta>(library, "_attn_bwd");
    refuse_double_backward(library, "_attn_bwd");
}

} // namespace
} // namespace turbofan
