// _attn_fwd and _attn_bwd, which every public attention operator is made of, under autograd and
// autocast.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros_like.h>

#include "common/registration.h"
#include "run.h"

namespace turbofan {

// A schema has no structs. This spells Operands and Settings out for one, and the next two convert.
constexpr const char *FLAT_ARGUMENTS =
    "Tensor q, Tensor? k, Tensor? v, Tensor? bias, Tensor? sink, Tensor? mask, Tensor? slopes, "
    "Tensor? seed, Tensor? offsets_q, Tensor? offsets_k, Tensor? lengths_q, Tensor? lengths_k, "
    "float dropout, float? scale, bool causal, int window_left, int window_right, float softcap, "
    "bool bias_before_scale, bool deterministic, str backend, bool fp8";

template <auto Kernel> struct Flat;

template <typename Result, typename... Rest,
          Result (*Kernel)(const Operands &, const Settings &, Rest...)>
struct Flat<Kernel> {
    using Optional = const OptionalTensor &;

    static Declared<Result> kernel(const Tensor &q, Optional k, Optional v, Optional bias,
                                   Optional sink, Optional mask, Optional slopes, Optional seed,
                                   Optional offsets_q, Optional offsets_k, Optional lengths_q,
                                   Optional lengths_k, double dropout, std::optional<double> scale,
                                   bool causal, int64_t window_left, int64_t window_right,
                                   double softcap, bool bias_before_scale, bool deterministic,
                                   std::string_view backend, bool fp8, Rest... rest) {
        return converted<Declared<Result>>(Kernel(
            {q, k, v, bias, sink, mask, slopes, seed, offsets_q, offsets_k, lengths_q, lengths_k},
            {dropout, scale, causal, window_left, window_right, softcap, bias_before_scale,
             deterministic, std::string(backend), fp8},
            std::forward<Rest>(rest)...));
    }

    static Result dispatch(const char *name, const Operands &x, const Settings &s, Rest... rest) {
        return converted<Result>(dispatched<kernel>(name).call(
            x.q, x.k, x.v, x.bias, x.sink, x.mask, x.slopes, x.seed, x.offsets_q, x.offsets_k,
            x.lengths_q, x.lengths_k, s.dropout, s.scale, s.causal, s.window_left, s.window_right,
            s.softcap, s.bias_before_scale, s.deterministic, s.backend, s.fp8,
            std::forward<Rest>(rest)...));
    }
};

inline Results dispatch_attn_fwd(const Operands &x, const Settings &s, bool wants_probs) {
    return Flat<attn_fwd>::dispatch("turbofan::_attn_fwd", x, s, wants_probs);
}

// What a backward needs of its call.
struct SavedCall {
    static constexpr std::array OPTIONAL_OPERANDS{
        &Operands::k,         &Operands::v,         &Operands::bias,     &Operands::sink,
        &Operands::mask,      &Operands::slopes,    &Operands::seed,     &Operands::offsets_q,
        &Operands::offsets_k, &Operands::lengths_q, &Operands::lengths_k};
    using SavedSettings = std::tuple<double, std::optional<double>, bool, int64_t, int64_t, double,
                                     bool, bool, std::string, bool>;

    Operands x;
    Settings s;
    Tensor out, lse;
    Wanted wanted{};

    static void save(AutogradContext *ctx, const Operands &x, const Settings &s, const Tensor &out,
                     const Tensor &lse) {
        variable_list saved{out, lse, x.q};
        for (const auto member : OPTIONAL_OPERANDS) saved.push_back((x.*member).value_or(Tensor()));
        ctx->save_for_backward(std::move(saved));
        ctx->saved_data["settings"] =
            SavedSettings(s.dropout, s.scale, s.causal, s.window_left, s.window_right, s.softcap,
                          s.bias_before_scale, s.deterministic, s.backend, s.fp8);
    }

    explicit SavedCall(AutogradContext *ctx)
        : s(std::apply([](const auto &...fields) { return Settings{fields...}; },
                       ctx->saved_data["settings"].to<SavedSettings>())) {
        const variable_list saved = ctx->get_saved_variables();
        out = saved[0];
        lse = saved[1];
        x.q = saved[2];
        for (size_t i = 0; i < OPTIONAL_OPERANDS.size(); i++)
            x.*OPTIONAL_OPERANDS[i] = if_defined(saved[3 + i]);
        // Autograd numbers only the inputs that were given.
        for (size_t i = 0, edge = 0; i < wanted.size(); i++)
            wanted[i] = saved[2 + i].defined() && ctx->needs_input_grad(edge++);
    }
};

struct Attention : torch::autograd::Function<Attention> {
    // The first five are x's differentiable tensors again, where autograd can see them.
    static variable_list forward(AutogradContext *ctx, const Tensor &, const OptionalTensor &,
                                 const OptionalTensor &, const OptionalTensor &,
                                 const OptionalTensor &, const Operands &x, const Settings &s,
                                 bool wants_probs) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        auto [out, lse, probs] = dispatch_attn_fwd(x, s, wants_probs);
        SavedCall::save(ctx, x, s, out, lse);
        ctx->set_materialize_grads(false);
        if (!wants_probs) return {out, lse};
        ctx->mark_non_differentiable({probs});
        return {out, lse, probs};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const auto [x, s, out, lse, wanted] = SavedCall(ctx);
        auto [dq, dk, dv, dbias, dsink] = Flat<attn_bwd>::dispatch(
            "turbofan::_attn_bwd", x, s, out, lse,
            grads[0].defined() ? grads[0] : at::zeros_like(out), if_defined(grads[1]), wanted);
        return {dq, dk, dv, dbias, dsink, {}, {}, {}};
    }
};

inline Results attn_fwd_autograd(const Operands &x, const Settings &s, bool wants_probs) {
    if (any_needs_gradient(x.q, x.k, x.v, x.bias, x.sink)) {
        const variable_list results =
            Attention::apply(x.q, x.k, x.v, x.bias, x.sink, x, s, wants_probs);
        return {results[0], results[1], wants_probs ? results[2] : Tensor()};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return dispatch_attn_fwd(x, s, wants_probs);
}

template <typename Cast> Operands with_qkv_cast(Operands x, const Cast &cast) {
    x.q = cast(x.q);
    if (x.k) x.k = cast(*x.k);
    if (x.v) x.v = cast(*x.v);
    return x;
}

// Calls `Dispatch` on q, k and v in autocast's dtype.
template <auto Dispatch> struct Autocast;

template <typename Result, typename... Rest,
          Result (*Dispatch)(const Operands &, const Settings &, Rest...)>
struct Autocast<Dispatch> {
    template <c10::DeviceType Device>
    static Result kernel(const Operands &x, const Settings &s, Rest... rest) {
        const c10::impl::ExcludeDispatchKeyGuard below_autocast(
            at::autocast::get_autocast_dispatch_key_from_device_type(Device));
        const auto cast = [](const Tensor &t) {
            return at::autocast::cached_cast(at::autocast::get_autocast_dtype(Device), t, Device);
        };
        return Dispatch(with_qkv_cast(x, cast), s, rest...);
    }

    static void implement(torch::Library &library, const char *name) {
        library.impl(name, c10::DispatchKey::AutocastCPU, TORCH_FN(Flat<kernel<at::kCPU>>::kernel));
        library.impl(name, c10::DispatchKey::AutocastCUDA,
                     TORCH_FN(Flat<kernel<at::kCUDA>>::kernel));
    }
};

inline void define_attention_helpers(torch::Library &library) {
    define(library, c10::str("_attn_fwd(", FLAT_ARGUMENTS,
                             ", bool wants_probs) -> (Tensor? out, Tensor? lse, Tensor? probs)")
                        .c_str());
    implement<Flat<attn_fwd>::kernel, Flat<attn_fwd_meta>::kernel>(library, "_attn_fwd");
    implement_autograd<Flat<attn_fwd_autograd>::kernel>(library, "_attn_fwd");
    Autocast<dispatch_attn_fwd>::implement(library, "_attn_fwd");

    define(library,
           c10::str("_attn_bwd(", FLAT_ARGUMENTS,
                    ", Tensor out, Tensor lse, Tensor dout, Tensor? dlse, bool[5] wanted) "
                    "-> (Tensor? dq, Tensor? dk, Tensor? dv, Tensor? dbias, Tensor? dsink)")
               .c_str());
    implement<Flat<attn_bwd>::kernel, Flat<attn_bwd_meta>::kernel>(library, "_attn_bwd");
    refuse_double_backward(library, "_attn_bwd");
}

} // namespace turbofan
