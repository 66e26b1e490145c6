// Every check of an attention call that needs no device. Sizes may be symbolic.
#pragma once

#include <ATen/ExpandUtils.h>

#include "call.h"

namespace turbofan {

constexpr int64_t MAX_HEAD_DIM = 256;

inline void check_qkv_shapes(const Operands &x) {
    const Tensor &q = x.q, &k = x.keys(), &v = x.values();
    if (!x.k) {
        check_dimensions("qkv", q, 5, "batch, sequence, 3, heads and head dim");
        check_shape("qkv", q, {q.sym_size(0), q.sym_size(1), 3, q.sym_size(3), q.sym_size(4)},
                    "with q, k and v along dimension 2");
    } else if (x.is_varlen()) {
        for (const auto &[name, t] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}})
            check_dimensions(name, *t, 3, "tokens, heads and head dim");
        check_shape("k", k, {k.sym_size(0), k.sym_size(1), q.sym_size(2)}, "with q's head dim");
        check_shape("v", v, {k.sym_size(0), k.sym_size(1), v.sym_size(2)},
                    "with k's length and heads");
    } else if (!x.v) {
        check_dimensions("q", q, 4, "batch, sequence, heads and head dim");
        check_dimensions("kv", k, 5, "batch, sequence, 2, heads and head dim");
        check_shape("kv", k, {q.sym_size(0), k.sym_size(1), 2, k.sym_size(3), q.sym_size(3)},
                    "with q's batch size and head dim, and k and v along dimension 2");
    } else {
        for (const auto &[name, t] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}})
            check_dimensions(name, *t, 4, "batch, sequence, heads and head dim");
        check_shape("k", k, {q.sym_size(0), k.sym_size(1), k.sym_size(2), q.sym_size(3)},
                    "with q's batch size and head dim");
        check_shape("v", v, {k.sym_size(0), k.sym_size(1), k.sym_size(2), v.sym_size(3)},
                    "with k's batch size, length and heads");
    }
}

inline void check_qkv(const Operands &x) {
    const Tensor &q = x.q;
    TORCH_CHECK_VALUE(x.offsets_q.has_value() == x.offsets_k.has_value(), "only ",
                      x.offsets_q ? "cu_seqlens_q" : "cu_seqlens_k",
                      " is given; a packed batch needs both cu_seqlens_q and cu_seqlens_k");
    TORCH_CHECK_VALUE((x.k || !x.v) && (x.v || !x.is_varlen()),
                      "v needs k, and a packed batch needs both");
    check_floating(x.k ? "q" : "qkv", q, "q", q);
    if (x.k) check_same_dtype(x.v ? "k" : "kv", *x.k, "q", q);
    if (x.v) check_same_dtype("v", *x.v, "q", q);
    check_qkv_shapes(x);

    for (const auto &[name, t] : {std::pair{x.k ? "q" : "qkv", &q}, {"v", &x.values()}}) {
        const c10::SymInt dim = t->sym_size(-1);
        TORCH_CHECK_VALUE(holds(dim.sym_ge(1)) && holds(dim.sym_le(MAX_HEAD_DIM)), name,
                          "'s head dim is ", dim, "; it must be from 1 to ", MAX_HEAD_DIM);
    }
    const c10::SymInt heads = q.sym_size(-2), kv_heads = x.keys().sym_size(-2);
    const c10::SymInt left_over =
        TORCH_GUARD_OR_FALSE(kv_heads.sym_eq(0)) ? heads : heads % kv_heads;
    TORCH_CHECK_VALUE(holds(left_over.sym_eq(0)), x.v ? "k and v have " : "kv has ", kv_heads,
                      " heads, which must divide q's ", heads);
}

inline void check_sequences(const Operands &x) {
    if (x.offsets_q && x.offsets_k) {
        const Tensor &offsets = *x.offsets_q;
        check_dtype("cu_seqlens_q", offsets, at::kInt, "q", x.q);
        check_dtype("cu_seqlens_k", *x.offsets_k, at::kInt, "q", x.q);
        TORCH_CHECK_VALUE(offsets.dim() == 1 && holds(offsets.sym_size(0).sym_ge(1)),
                          "cu_seqlens_q has shape ", offsets.sym_sizes(),
                          "; it must be [sequences + 1]");
        check_shape("cu_seqlens_k", *x.offsets_k, offsets.sym_sizes(), "like cu_seqlens_q");
    }
    for (const auto &[name, t] :
         {std::pair{"seqlens_q", &x.lengths_q}, {"seqlens_k", &x.lengths_k}})
        if (t->has_value()) {
            check_dtype(name, **t, at::kInt, "q", x.q);
            check_shape(name, **t, {x.sequences()}, "one length for each sequence");
        }
}

inline c10::SymDimVector scores_shape(const Operands &x) {
    return {x.q.sym_size(0), x.q.sym_size(-2), x.q.sym_size(1), x.keys().sym_size(1)};
}

inline void check_score_matrix(const char *name, const Tensor &t, const Operands &x) {
    TORCH_CHECK_VALUE(!x.is_varlen(), name, " is given; with cu_seqlens it must be None");
    const c10::SymDimVector shape = scores_shape(x);
    TORCH_CHECK_VALUE(
        at::is_expandable_to(t.sym_sizes(), shape), name, " has shape ", t.sym_sizes(),
        "; it must broadcast to [batch, heads, sq, sk] = ", c10::SymIntArrayRef(shape));
}

inline void check_operands(const Operands &x) {
    check_qkv(x);
    check_sequences(x);
    const Tensor &q = x.q;
    const c10::SymInt heads = q.sym_size(-2);
    if (x.bias) {
        check_floating("bias", *x.bias, "q", q);
        check_score_matrix("bias", *x.bias, x);
    }
    if (x.mask) {
        check_dtype("mask", *x.mask, at::kBool, "q", q,
                    ", True where a key is seen. Pass an additive mask as bias");
        check_score_matrix("mask", *x.mask, x);
    }
    if (x.sink) {
        check_on_device("sink", *x.sink, "q", q);
        TORCH_CHECK_TYPE(x.sink->is_floating_point(), "sink is ", dtype_name(x.sink->scalar_type()),
                         "; it must have a floating dtype");
        check_shape("sink", *x.sink, {heads}, "one logit for each head of q");
    }
    if (x.slopes) {
        check_dtype("alibi_slopes", *x.slopes, at::kFloat, "q", q);
        check_shape("alibi_slopes", *x.slopes,
                    x.slopes->dim() < 2 ? c10::SymDimVector{heads}
                                        : c10::SymDimVector{x.sequences(), heads},
                    "as [heads] or [batch, heads]");
    }
    if (x.seed) {
        check_dtype("dropout_seed", *x.seed, at::kLong, "q", q);
        check_shape("dropout_seed", *x.seed, {x.sequences(), heads}, "as [batch, heads]");
    }
}

inline void check_backend_name(const char *source, std::string_view name) {
    for (const char *known : {"auto", "native", "portable", "cudnn", "unfused"})
        if (name == known) return;
    TORCH_CHECK_VALUE(false, source, " is '", name,
                      "'; it must be 'auto', 'native', 'portable', 'cudnn' or 'unfused'");
}

inline void check_settings(const Settings &s) {
    TORCH_CHECK_VALUE(s.dropout >= 0 && s.dropout <= 1, "dropout_p is ", s.dropout,
                      "; it must be from 0 to 1");
    for (const auto &[name, value] :
         {std::pair{"softmax_scale", s.scale.value_or(1)}, {"softcap", s.softcap}})
        TORCH_CHECK_VALUE(value >= 0 && value <= std::numeric_limits<float>::max(), name, " is ",
                          value, "; it must be finite and not negative");
    TORCH_CHECK_VALUE(s.softcap == 0 || static_cast<float>(s.softcap) > 0, "softcap is ", s.softcap,
                      ", which is 0 in float32; it must be larger, or 0 for no cap");
    TORCH_CHECK_VALUE(s.window_left >= -1 && s.window_right >= -1, "window_size is (",
                      s.window_left, ", ", s.window_right, "); each side must be -1 or more");
    if (s.backend != AUTO_WITHOUT_CUDNN) check_backend_name("backend", s.backend);
}

inline void check_attention(const Operands &x, const Settings &s, bool wants_probs) {
    check_operands(x);
    check_settings(s);
    TORCH_CHECK_VALUE(!wants_probs || !x.is_varlen(),
                      "return_attn_probs is True; with cu_seqlens it must be False");
}

} // namespace turbofan
