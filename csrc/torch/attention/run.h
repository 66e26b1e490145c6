// Attention on real tensors: chooses a back end, and gives it the call in one form.
#pragma once

#include "common/capability.h"
#include "debug.h"
#include "meta.h"

namespace turbofan {

// q, k and v, or their gradients, as [batch, seq, heads, dim] views. Absent ones stay so.
inline std::array<Tensor, 3> separate(const Operands &x, const Tensor &q, const Tensor &k,
                                      const Tensor &v) {
    const auto part = [](const Tensor &t, int index) {
        return t.defined() ? t.select(2, index) : t;
    };
    const auto batch = [](const Tensor &t) { return t.defined() ? t.unsqueeze(0) : t; };
    if (x.is_varlen()) return {batch(q), batch(k), batch(v)};
    if (!x.k) return {part(q, 0), part(q, 1), part(q, 2)};
    if (!x.v) return {q, part(k, 0), part(k, 1)};
    return {q, k, v};
}

inline Tensor with_batch(const Operands &x, const Tensor &t) {
    return x.is_varlen() && t.defined() ? t.unsqueeze(0) : t;
}

inline Problem problem_of(const Operands &x, const Settings &s, const Tensor &out,
                          const Tensor &lse, const Tensor &probs) {
    auto [q, k, v] = separate(x, x.q, x.keys(), x.values());
    return {
        x,    s, std::move(q), std::move(k), std::move(v), with_batch(x, out), with_batch(x, lse),
        probs};
}

// The variable is read here, below compilers, so that no cached graph holds on to its value.
inline std::string_view requested_backend(const Settings &s) {
    if (s.backend != "auto" && s.backend != AUTO_WITHOUT_CUDNN) return s.backend;
    const char *variable = std::getenv("TURBOFAN_BACKEND");
    if (variable == nullptr || *variable == '\0') return "auto";
    check_backend_name("TURBOFAN_BACKEND", variable);
    return variable;
}

inline const Backend &backend_for(const Problem &problem) {
    const std::string_view name = requested_backend(problem.settings);
    for (const Backend *backend :
         {&native_backend, &portable_backend, &unfused_backend, &cudnn_backend})
        if (name == backend->name) return *backend;
    if (vendor_of(problem.q) == Vendor::NONE) return native_backend;
    if (problem.q.scalar_type() == at::kFloat) return unfused_backend;
    const bool may_use_cudnn = problem.settings.backend != AUTO_WITHOUT_CUDNN &&
                               cudnn_is_switched_on() &&
                               !at::globalContext().deterministicAlgorithms();
    return may_use_cudnn && cudnn_is_preferred(problem) ? cudnn_or_native_backend : native_backend;
}

// The C library rounds for itself, and so does a back end that may turn to it.
inline Problem as_backend_takes(const Backend &backend, Problem problem) {
    if (!problem.settings.fp8 || &backend == &native_backend || &backend == &portable_backend ||
        &backend == &cudnn_or_native_backend)
        return problem;
    backend.check(problem);
    round_to_fp8(problem);
    return problem;
}

// A call without queries has nothing to compute, and no limit on its other sizes. So the back end
// checks it with no rows at all.
inline void check_call(const Backend &backend, const Problem &problem) {
    if (problem.q.numel() > 0) return backend.check(problem);
    const auto no_rows = [](const Tensor &t) {
        return at::empty({0, 0, 0, t.size(3)}, t.options());
    };
    Operands x = problem.given;
    x.q = no_rows(problem.q);
    backend.check({x, problem.settings, x.q, x.q, no_rows(problem.v), /*out=*/{}, /*lse=*/{},
                   problem.probs, problem.is_block, problem.shifts});
}

inline bool has_lengths(const Operands &x) { return x.is_varlen() || x.lengths_q || x.lengths_k; }

inline void zero(std::initializer_list<Tensor> gradients) {
    for (const Tensor &gradient : gradients)
        if (gradient.defined()) gradient.zero_();
}

inline void run_forward(const Backend &backend, const Problem &problem) {
    if (problem.q.numel() == 0) return check_call(backend, problem);
    if (&backend == &unfused_backend && requested_backend(problem.settings) == "auto") {
        TORCH_WARN_ONCE(
            "turbofan runs float32 attention on a GPU unfused, in quadratic memory. Cast "
            "q, k and v to bfloat16 or float16, use autocast, or pass backend='unfused'.");
    }
    backend.forward(as_backend_takes(backend, problem));
}

inline void run_backward(const Backend &backend, const Problem &problem, const Gradients &g) {
    if (problem.q.numel() == 0) return zero({g.dk, g.dv, g.dbias, g.dsink});
    backend.backward(as_backend_takes(backend, problem), g);
}

inline Results attn_fwd(const Operands &x, const Settings &s, bool wants_probs) {
    auto [out, lse, probs] = attn_fwd_meta(x, s, wants_probs);
    // The CPU's kernels check lengths themselves, if they run.
    if (has_lengths(x) && (is_debugging() || (x.q.is_cpu() && x.q.numel() == 0)))
        check_sequences_on_host(x);
    const Problem problem = problem_of(x, s, out, lse, probs);
    run_forward(backend_for(problem), problem);
    return {out, lse, probs};
}

inline InputGradients attn_bwd(const Operands &x, const Settings &s, const Tensor &out,
                               const Tensor &lse, const Tensor &dout, const OptionalTensor &dlse,
                               Wanted wanted) {
    InputGradients results = attn_bwd_meta(x, s, out, lse, dout, dlse, wanted);
    const auto &[for_q, for_k, for_v, dbias, dsink] = results;
    const auto [dq, dk, dv] = separate(x, for_q, for_k, for_v);
    const Problem problem = problem_of(x, s, out, lse.contiguous(), {});
    const Tensor dense_dlse = dlse ? with_batch(x, dlse->contiguous()) : Tensor();
    run_backward(backend_for(problem), problem,
                 {with_batch(x, dout), dense_dlse, dq, dk, dv, dbias, dsink});
    return results;
}

inline std::string attn_backend_name(const Operands &x, const Settings &s, bool wants_probs) {
    check_attention(x, s, wants_probs);
    // Only whether it is there matters.
    const Tensor probs = wants_probs ? at::empty({0}, x.q.options()) : Tensor();
    const Problem problem = problem_of(x, s, {}, {}, probs);
    const Backend &backend = backend_for(problem);
    if (!x.q.is_meta()) check_call(backend, problem);
    return backend.name;
}

} // namespace turbofan
