// An attention call as the helper operators take it, and as the back ends do.
#pragma once

#include <ATen/Context.h>

#include "common/glue.h"

namespace turbofan {

// Without k, q is [b, s, 3, h, d] and holds all three. Without v, k is [b, sk, 2, hk, d] and holds
// both. With offsets, they are [tokens, heads, d].
struct Operands {
    Tensor q;
    OptionalTensor k, v, bias, sink; // with q, the differentiable ones
    OptionalTensor mask, slopes, seed, offsets_q, offsets_k, lengths_q, lengths_k;

    [[nodiscard]] bool is_varlen() const { return offsets_q.has_value(); }
    [[nodiscard]] const Tensor &keys() const { return k ? *k : q; }
    [[nodiscard]] const Tensor &values() const { return v ? *v : keys(); }
    [[nodiscard]] c10::SymInt sequences() const {
        return offsets_q ? offsets_q->sym_size(0) - 1 : q.sym_size(0);
    }
};

struct Settings {
    double dropout;
    std::optional<double> scale;
    bool causal;
    int64_t window_left, window_right;
    double softcap;
    bool bias_before_scale, deterministic;
    std::string backend;
    bool fp8;
};

// A checked call on real tensors. q, k, v and out are [batch, seq, heads, dim] views, and lse is
// [batch, heads, seq], with a batch of 1 in a varlen call.
struct Problem {
    const Operands &given;
    const Settings &settings;
    Tensor q, k, v, out, lse;
    Tensor probs; // optional
    // A block of a ring runs beside an exchange, and its backward has the whole ring's out and lse.
    bool is_block = false;
    OptionalTensor shifts; // as in tfan_attn_params

    [[nodiscard]] float scale() const {
        return static_cast<float>(
            settings.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3)))));
    }
};

// Shaped as in Problem. All but dout are optional; dbias and dsink are contiguous and fp32.
struct Gradients {
    Tensor dout, dlse, dq, dk, dv, dbias, dsink;
};

struct Backend {
    const char *name;
    void (*check)(const Problem &); // raises what `forward` would, with no results and no launch
    void (*forward)(const Problem &);
    void (*backward)(const Problem &, const Gradients &);
};

extern const Backend native_backend, portable_backend, unfused_backend, cudnn_backend;

// cuDNN as "auto" uses it: a pass for which it has no plan runs natively. Both keep the same out
// and lse, so either's backward can follow either's forward.
extern const Backend cudnn_or_native_backend;

// A window of INT64_MAX is as unbounded as one of -1.
inline int64_t reach_of(int64_t window) { return window < INT64_MAX ? window + 1 : 0; }

// Whether "auto" picks cuDNN, if torch's switches allow it.
bool cudnn_is_preferred(const Problem &problem);

// torch.backends.cuda.enable_cudnn_sdp, which sdpa_kernel sets, and torch.backends.cudnn.enabled.
inline bool cudnn_is_switched_on() {
    return at::globalContext().userEnabledCuDNNSDP() && at::globalContext().userEnabledCuDNN();
}

// "auto" for a call that was made with cuDNN switched off. Its backward, and a compiled graph, run
// when the switch may be on again.
constexpr std::string_view AUTO_WITHOUT_CUDNN = "auto-no-cudnn";

// Bool [batch, heads, seq_q, seq_k], true where a real query meets a real key of its own sequence,
// and dropout with this chance keeps their weight.
Tensor kept_pairs(const Problem &problem, double dropout);

// Replaces q, k and v with copies that are rounded as an FP8 call asks.
void round_to_fp8(Problem &problem);

// For a backward that cannot give the same bits on every run: raises if the caller asked for that,
// and raises or warns as torch.use_deterministic_algorithms was told to.
inline void report_nondeterminism(const Settings &settings, const char *reason) {
    TORCH_CHECK_NOT_IMPLEMENTED(!settings.deterministic, reason);
    at::Context::alertNotDeterministic(
        c10::str("The backward of turbofan's attention (", reason, ")"));
}

} // namespace turbofan
