// Attention's Meta kernels: every check that needs no device, and the results' shapes and strides.
#include <numeric>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_permuted.h>

#include "backend.h"

namespace turbofan::attention {
namespace {

// ---- Checks

// The first `count` sizes of `t`, and then `rest`.
c10::SymDimVector sizes_then(const Tensor &t, int64_t count, c10::SymIntArrayRef rest) {
    c10::SymDimVector shape(t.sym_sizes().begin(), t.sym_sizes().begin() + count);
    shape.append(rest.begin(), rest.end());
    return shape;
}

void check_qkv_shapes(const Arguments &x) {
    const Tensor &q = x.q, &k = x.keys(), &v = x.values();
    // Before the heads come the tokens, or the batch and the sequence.
    const bool is_dense = !x.is_varlen();
    const int64_t rows = is_dense ? 2 : 1;
    const char *plain =
        is_dense ? "batch, sequence, heads and head dim" : "tokens, heads and head dim";
    if (!x.k) {
        check_dimensions("qkv", q, rows + 3,
                         is_dense ? "batch, sequence, 3, heads and head dim"
                                  : "tokens, 3, heads and head dim");
        check_shape("qkv", q, sizes_then(q, rows, {3, q.sym_size(-2), q.sym_size(-1)}),
                    "with q, k and v along the dimension before the heads");
        return;
    }
    check_dimensions("q", q, rows + 2, plain);
    const auto key_shape = [&](c10::SymIntArrayRef rest) {
        c10::SymDimVector shape = sizes_then(k, rows, rest);
        if (is_dense) shape[0] = q.sym_size(0);
        return shape;
    };
    if (!x.v) {
        check_dimensions("kv", k, rows + 3,
                         is_dense ? "batch, sequence, 2, heads and head dim"
                                  : "tokens, 2, heads and head dim");
        check_shape("kv", k, key_shape({2, k.sym_size(-2), q.sym_size(-1)}),
                    is_dense ? "with q's batch size and head dim, and k and v before the heads"
                             : "with q's head dim, and k and v before the heads");
        return;
    }
    check_dimensions("k", k, rows + 2, plain);
    check_dimensions("v", v, rows + 2, plain);
    check_shape("k", k, key_shape({k.sym_size(-2), q.sym_size(-1)}),
                is_dense ? "with q's batch size and head dim" : "with q's head dim");
    check_shape("v", v, sizes_then(k, rows + 1, v.sym_size(-1)),
                is_dense ? "with k's batch size, length and heads" : "with k's length and heads");
}

void check_qkv(const Arguments &x) {
    const Tensor &q = x.q;
    TORCH_CHECK_VALUE(x.offsets_q.has_value() == x.offsets_k.has_value(), "only ",
                      x.offsets_q ? "cu_seqlens_q" : "cu_seqlens_k",
                      " is given; a packed batch needs both cu_seqlens_q and cu_seqlens_k");
    TORCH_CHECK_VALUE(x.k || !x.v, "v needs k");
    check_floating(x.k ? "q" : "qkv", q, "q", q);
    if (x.k) check_same_dtype(x.v ? "k" : "kv", *x.k, "q", q);
    if (x.v) check_same_dtype("v", *x.v, "q", q);
    check_qkv_shapes(x);
}

// A symbolic size stays so if it is valid: that becomes a guard, and C sees a 1 in its place. Only
// a call that is about to raise is specialised.
int64_t head_dim_for_check(const Tensor &t) {
    const c10::SymInt dim = t.sym_size(-1);
    const bool stays_symbolic =
        dim.is_symbolic() && holds(dim.sym_ge(1)) && holds(dim.sym_le(int64_t{TFAN_ATTN_MAX_DIM}));
    return stays_symbolic ? 1 : dim.guard_int(__FILE__, __LINE__);
}

// The same for the heads of q and of k.
std::pair<int64_t, int64_t> heads_for_check(const Arguments &x) {
    const c10::SymInt heads = x.q.sym_size(-2), kv_heads = x.keys().sym_size(-2);
    if (heads.is_symbolic() || kv_heads.is_symbolic()) {
        const c10::SymInt left_over =
            TORCH_GUARD_OR_FALSE(kv_heads.sym_eq(0)) ? heads : heads % kv_heads;
        if (holds(left_over.sym_eq(0))) return {1, 1};
    }
    return {heads.guard_int(__FILE__, __LINE__), kv_heads.guard_int(__FILE__, __LINE__)};
}

void check_scalars(const Arguments &x) {
    const auto [heads, kv_heads] = heads_for_check(x);
    const tfan_attn_scalars scalars{.heads = heads,
                                    .kv_heads = kv_heads,
                                    .dim = head_dim_for_check(x.q),
                                    .dim_v = head_dim_for_check(x.values()),
                                    .scale = x.scale.value_or(1),
                                    .softcap = x.softcap,
                                    .dropout = x.dropout,
                                    .reach_left = reach_of(x.window_left),
                                    .reach_right = reach_of(x.window_right)};
    raise_unless_ok(tfan_attn_check_scalars(&scalars));
}

void check_sequences(const Arguments &x) {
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

c10::SymDimVector scores_shape(const Arguments &x) {
    return {x.q.sym_size(0), x.q.sym_size(-2), x.q.sym_size(1), x.keys().sym_size(1)};
}

void check_score_matrix(const char *name, const Tensor &t, const Arguments &x) {
    TORCH_CHECK_VALUE(!x.is_varlen(), name, " is given; with cu_seqlens it must be None");
    const c10::SymDimVector shape = scores_shape(x);
    TORCH_CHECK_VALUE(
        at::is_expandable_to(t.sym_sizes(), shape), name, " has shape ", t.sym_sizes(),
        "; it must broadcast to [batch, heads, sq, sk] = ", c10::SymIntArrayRef(shape));
}

void check_optional_tensors(const Arguments &x) {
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

// ---- Results

// Some of a tensor's dimensions before the last.
using Dimensions = c10::SmallVector<int64_t, 4>;

// The places of `dims`, and then of the head dim, from outermost to innermost in `like`'s memory.
// Expanded dimensions go outermost.
c10::DimVector order_in_memory(const Tensor &like, const Dimensions &dims) {
    const auto is_outside = [&](int64_t a, int64_t b) {
        const c10::SymInt first = like.sym_stride(dims[a]), second = like.sym_stride(dims[b]);
        if (TORCH_GUARD_OR_FALSE(second.sym_eq(0))) return false;
        return TORCH_GUARD_OR_FALSE(first.sym_eq(0)) || TORCH_GUARD_OR_FALSE(first.sym_gt(second));
    };
    const auto count = static_cast<int64_t>(dims.size());
    c10::DimVector order;
    for (int64_t i = 0; i < count; i++) {
        order.push_back(i);
        for (int64_t j = i; j > 0 && is_outside(order[j], order[j - 1]); j--)
            std::swap(order[j], order[j - 1]);
    }
    order.push_back(count);
    return order;
}

// Dense, with the sizes that `dims` have in `like` and then `head_dim`, in their memory order.
Tensor empty_in_order_of(const Tensor &like, const Dimensions &dims, const c10::SymInt &head_dim) {
    c10::SymDimVector shape;
    for (const int64_t dim : dims) shape.push_back(like.sym_size(dim));
    shape.push_back(head_dim);
    return at::empty_permuted_symint(shape, order_in_memory(like, dims), like.options());
}

Dimensions leading_dimensions(const Tensor &t) {
    Dimensions dims(t.dim() - 1);
    std::iota(dims.begin(), dims.end(), 0);
    return dims;
}

Tensor empty_in_order_of(const Tensor &like) {
    return empty_in_order_of(like, leading_dimensions(like), like.sym_size(-1));
}

// Those of q that the output has too.
Dimensions query_dimensions(const Arguments &x) {
    return x.is_varlen() ? Dimensions{0, x.q.dim() - 2} : Dimensions{0, 1, x.q.dim() - 2};
}

// Its rows are tfan_attn_remainder_bytes long, with a head dim that may be symbolic. In this form a
// compiler sees that they are not empty, and can trace the strides.
c10::SymDimVector remainder_shape(const Arguments &x) {
    const int64_t group = tfan_attn_remainder_bytes(1);
    c10::SymDimVector shape = lse_shape(x);
    shape.push_back(((x.values().sym_size(-1) - 1) / group + 1) * group);
    return shape;
}

} // namespace

void check_backend_name(const char *source, std::string_view name) {
    for (const char *known : {"auto", "native", "portable", "cudnn", "unfused"})
        if (name == known) return;
    TORCH_CHECK_VALUE(false, source, " is '", name,
                      "'; it must be 'auto', 'native', 'portable', 'cudnn' or 'unfused'");
}

void check_options(const Arguments &x) {
    check_scalars(x);
    check_sequences(x);
    check_optional_tensors(x);
}

void check_arguments(const Arguments &x) {
    check_qkv(x);
    check_options(x);
    if (x.backend != AUTO_WITHOUT_CUDNN) check_backend_name("backend", x.backend);
    TORCH_CHECK_VALUE(!x.wants_probs || !x.is_varlen(),
                      "return_attn_probs is True; with cu_seqlens it must be False");
}

c10::DimVector memory_order(const Tensor &t) { return order_in_memory(t, leading_dimensions(t)); }

c10::SymDimVector lse_shape(const Arguments &x) {
    if (x.is_varlen()) return {x.q.sym_size(-2), x.q.sym_size(0)};
    return {x.q.sym_size(0), x.q.sym_size(-2), x.q.sym_size(1)};
}

Tensor empty_remainder(const Arguments &x) {
    if (!x.wants_remainder || x.q.scalar_type() == at::kFloat) return {};
    return at::empty_symint(remainder_shape(x), x.q.options().dtype(at::kChar));
}

Results empty_results(const Arguments &x) {
    const at::TensorOptions fp32 = x.q.options().dtype(at::kFloat);
    return {empty_in_order_of(x.q, query_dimensions(x), x.values().sym_size(-1)),
            at::empty_symint(lse_shape(x), fp32),
            x.wants_probs ? at::empty_symint(scores_shape(x), fp32) : Tensor(), empty_remainder(x)};
}

Results forward_meta(const Arguments &x) {
    check_arguments(x);
    return empty_results(x);
}

// The gradients of bias and sink are fp32, and autograd casts them.
InputGradients backward_meta(const Arguments &x, const BackwardArguments &b) {
    check_arguments(x);
    c10::SymDimVector out_shape;
    for (const int64_t dim : query_dimensions(x)) out_shape.push_back(x.q.sym_size(dim));
    out_shape.push_back(x.values().sym_size(-1));
    for (const auto &[name, t] : {std::pair{"out", &b.out}, {"dout", &b.dout}}) {
        check_same_dtype(name, *t, "q", x.q);
        check_shape(name, *t, out_shape, "as in the forward");
    }
    for (const auto &[name, t] : {std::pair{"lse", &b.lse}, {"dlse", b.dlse ? &*b.dlse : &b.lse}}) {
        check_dtype(name, *t, at::kFloat, "q", x.q);
        check_shape(name, *t, lse_shape(x), "as in the forward");
    }
    if (b.remainder) {
        check_dtype("remainder", *b.remainder, at::kChar, "q", x.q);
        check_shape("remainder", *b.remainder, remainder_shape(x), "as in the forward");
    }
    return {b.wanted[0] ? empty_in_order_of(x.q) : Tensor(),
            b.wanted[1] && x.k ? empty_in_order_of(*x.k) : Tensor(),
            b.wanted[2] && x.v ? empty_in_order_of(*x.v) : Tensor(),
            b.wanted[3] && x.bias ? empty_like_shape(*x.bias, at::kFloat) : Tensor(),
            b.wanted[4] && x.sink ? empty_like_shape(*x.sink, at::kFloat) : Tensor()};
}

} // namespace turbofan::attention
