// Attention's Meta kernels: the results' shapes and strides.
#pragma once

#include <ATen/ops/empty_permuted.h>

#include "arguments.h"

namespace turbofan {

// Some of a tensor's dimensions before the last.
using Dimensions = c10::SmallVector<int64_t, 4>;

// The places of `dims`, and then of the head dim, from outermost to innermost in `like`'s memory.
// Expanded dimensions go outermost.
inline c10::DimVector memory_order(const Tensor &like, const Dimensions &dims) {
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
inline Tensor empty_in_order_of(const Tensor &like, const Dimensions &dims,
                                const c10::SymInt &head_dim) {
    c10::SymDimVector shape;
    for (const int64_t dim : dims) shape.push_back(like.sym_size(dim));
    shape.push_back(head_dim);
    return at::empty_permuted_symint(shape, memory_order(like, dims), like.options());
}

inline Dimensions leading_dimensions(const Tensor &t) {
    Dimensions dims(t.dim() - 1);
    std::iota(dims.begin(), dims.end(), 0);
    return dims;
}

inline Tensor empty_in_order_of(const Tensor &like) {
    return empty_in_order_of(like, leading_dimensions(like), like.sym_size(-1));
}

// Those of q that the output has too.
inline Dimensions query_dimensions(const Operands &x) {
    return x.is_varlen() ? Dimensions{0, 1} : Dimensions{0, 1, x.q.dim() - 2};
}

inline c10::SymDimVector lse_shape(const Operands &x) {
    if (x.is_varlen()) return {x.q.sym_size(1), x.q.sym_size(0)};
    return {x.q.sym_size(0), x.q.sym_size(-2), x.q.sym_size(1)};
}

using Results = std::tuple<Tensor, Tensor, Tensor>; // out, lse, probs

inline Results attn_fwd_meta(const Operands &x, const Settings &s, bool wants_probs) {
    check_attention(x, s, wants_probs);
    const at::TensorOptions fp32 = x.q.options().dtype(at::kFloat);
    return {empty_in_order_of(x.q, query_dimensions(x), x.values().sym_size(-1)),
            at::empty_symint(lse_shape(x), fp32),
            wants_probs ? at::empty_symint(scores_shape(x), fp32) : Tensor()};
}

// Both for q, k, v, bias and sink.
using Wanted = std::array<bool, 5>;
using InputGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// The gradients of bias and sink are fp32, and autograd casts them.
inline InputGradients attn_bwd_meta(const Operands &x, const Settings &s, const Tensor &out,
                                    const Tensor &lse, const Tensor &dout,
                                    const OptionalTensor &dlse, Wanted wanted) {
    check_attention(x, s, false);
    c10::SymDimVector out_shape;
    for (const int64_t dim : query_dimensions(x)) out_shape.push_back(x.q.sym_size(dim));
    out_shape.push_back(x.values().sym_size(-1));
    for (const auto &[name, t] : {std::pair{"out", &out}, {"dout", &dout}}) {
        check_same_dtype(name, *t, "q", x.q);
        check_shape(name, *t, out_shape, "as in the forward");
    }
    for (const auto &[name, t] : {std::pair{"lse", &lse}, {"dlse", dlse ? &*dlse : &lse}}) {
        check_dtype(name, *t, at::kFloat, "q", x.q);
        check_shape(name, *t, lse_shape(x), "as in the forward");
    }
    return {wanted[0] ? empty_in_order_of(x.q) : Tensor(),
            wanted[1] && x.k ? empty_in_order_of(*x.k) : Tensor(),
            wanted[2] && x.v ? empty_in_order_of(*x.v) : Tensor(),
            wanted[3] && x.bias ? empty_like_shape(*x.bias, at::kFloat) : Tensor(),
            wanted[4] && x.sink ? empty_like_shape(*x.sink, at::kFloat) : Tensor()};
}

} // namespace turbofan
