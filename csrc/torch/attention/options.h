// The arguments of an attention call. The private operators' schemas, the passing of a call to
// them, what autograd saves and the set of options in use all follow from FIELDS.
#pragma once

#include "fields.h"

namespace turbofan::attention {

// An option is in use unless it has the default that it has here.
struct Arguments {
    // Without k, q is [b, s, 3, h, d] and holds all three. Without v, k is [b, sk, 2, hk, d] and
    // holds both. With offsets, [tokens] stands in place of [b, s].
    Tensor q;
    OptionalTensor k, v, bias, sink;
    OptionalTensor mask, slopes, seed, offsets_q, offsets_k, lengths_q, lengths_k;
    double dropout = 0;
    std::optional<double> scale;
    bool causal = false;
    int64_t window_left = -1, window_right = -1;
    double softcap = 0;
    bool bias_before_scale = false, deterministic = false;
    std::string backend = "auto";
    bool fp8 = false, wants_probs = false;
    bool wants_remainder = false; // as in tfan_attn_params; an fp32 call has none

    [[nodiscard]] bool is_varlen() const { return offsets_q.has_value(); }
    [[nodiscard]] bool has_lengths() const { return is_varlen() || lengths_q || lengths_k; }
    [[nodiscard]] const Tensor &keys() const { return k ? *k : q; }
    [[nodiscard]] const Tensor &values() const { return v ? *v : keys(); }
    [[nodiscard]] c10::SymInt sequences() const {
        return offsets_q ? offsets_q->sym_size(0) - 1 : q.sym_size(0);
    }
};

// The name in the private schemas, the member, and the public name if that is another.
inline constexpr Field<Arguments> FIELDS[] = {
    // The differentiable ones come first.
    {"q", &Arguments::q},
    {"k", &Arguments::k},
    {"v", &Arguments::v},
    {"bias", &Arguments::bias},
    {"sink", &Arguments::sink},

    {"mask", &Arguments::mask},
    {"slopes", &Arguments::slopes, "alibi_slopes"},
    {"seed", &Arguments::seed, "dropout_seed"},
    {"offsets_q", &Arguments::offsets_q, "cu_seqlens_q"},
    {"offsets_k", &Arguments::offsets_k, "cu_seqlens_k"},
    {"lengths_q", &Arguments::lengths_q, "seqlens_q"},
    {"lengths_k", &Arguments::lengths_k, "seqlens_k"},
    {"dropout", &Arguments::dropout, "dropout_p"},
    {"scale", &Arguments::scale, "softmax_scale"},
    {"causal", &Arguments::causal},
    {"window_left", &Arguments::window_left, "window_size"},
    {"window_right", &Arguments::window_right, "window_size"},
    {"softcap", &Arguments::softcap},
    {"bias_before_scale", &Arguments::bias_before_scale},
    {"deterministic", &Arguments::deterministic},
    {"backend", &Arguments::backend},
    {"fp8", &Arguments::fp8},

    // Only _attn_fwd takes the last two.
    {"wants_probs", &Arguments::wants_probs, "return_attn_probs"},
    {"wants_remainder", &Arguments::wants_remainder},
};

// What every private operator takes first, also USP's.
inline constexpr std::span SHARED_FIELDS = std::span(FIELDS).first<std::size(FIELDS) - 2>();

// What follows the inputs in every public schema. Each finds its field by name.
inline constexpr const char *PUBLIC_OPTIONS =
    "float dropout_p=0.0, float? softmax_scale=None, bool causal=False, "
    "int[] window_size=[-1, -1], Tensor? bias=None, Tensor? alibi_slopes=None, "
    "bool deterministic=False, bool return_lse=False, bool return_attn_probs=False, "
    "Tensor? sink=None, *, float softcap=0.0, Tensor? mask=None, bool bias_before_scale=False, "
    "Tensor? seqlens_q=None, Tensor? seqlens_k=None, str backend='auto', Tensor? dropout_seed=None";

// What a backward operator takes besides.
struct BackwardArguments {
    Tensor out, lse, dout;
    OptionalTensor dlse, remainder;
    std::array<bool, 5> wanted{}; // the gradients of q, k, v, bias and sink
};

inline constexpr Field<BackwardArguments> BACKWARD_FIELDS[] = {
    {"out", &BackwardArguments::out},
    {"lse", &BackwardArguments::lse},
    {"dout", &BackwardArguments::dout},
    {"dlse", &BackwardArguments::dlse},
    {"remainder", &BackwardArguments::remainder},
    {"wanted", &BackwardArguments::wanted},
};

// A window of INT64_MAX is as unbounded as one of -1.
inline int64_t reach_of(int64_t window) { return window < INT64_MAX ? window + 1 : 0; }

} // namespace turbofan::attention
