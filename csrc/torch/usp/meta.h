// The Meta kernels of attention over many ranks. A rank's *shard* has its own tokens and all heads.
// After the Ulysses exchange it *holds* its Ulysses group's tokens, and its share of the heads.
#pragma once

#include <numeric>

#include "attention/meta.h"
#include "common/group.h"

namespace turbofan {

struct Axis {
    std::string_view group;
    int64_t rank, size;
};

struct Grid {
    Axis ulysses, ring;
    bool zigzag;
    bool same_sequences = false; // as in tfan_usp_params

    // Whether held rows come in another order than the group's shards, laid end to end.
    [[nodiscard]] bool reorders(const Operands &x) const {
        return zigzag && (ulysses.size > 1 || x.is_varlen());
    }

    // If not, a rank holds its shards themselves.
    [[nodiscard]] bool moves_rows(const Operands &x) const {
        return ulysses.size > 1 || reorders(x);
    }

    // How often each key head is repeated so that the Ulysses ranks can share them out.
    [[nodiscard]] int64_t head_copies(const c10::SymInt &kv_heads) const {
        const int64_t left_over = (kv_heads % ulysses.size).guard_int(__FILE__, __LINE__);
        return ulysses.size / std::gcd(left_over, ulysses.size);
    }
};

inline void check_grid(const Operands &x, const Grid &g) {
    check_rank(g.ulysses.rank, g.ulysses.size);
    check_rank(g.ring.rank, g.ring.size);
    TORCH_CHECK_VALUE(g.ulysses.size == 1 || g.ring.size == 1 || g.ulysses.group != g.ring.group,
                      "ulysses_group and ring_group are the same group of ", g.ring.size,
                      " ranks; they must have only this rank in common. Leave one None");
    TORCH_CHECK_VALUE(!x.bias && !x.mask, x.bias ? "bias" : "mask",
                      " is given; under USP it must be None");
}

// The operands of a rank's held heads, given its held q, k and v.
inline Operands held_operands(Operands x, const Grid &g, const Tensor &q, const Tensor &k,
                              const Tensor &v) {
    x.q = q;
    x.k = k;
    x.v = v;
    const c10::SymInt heads = q.sym_size(-2);
    for (OptionalTensor *t : {&x.sink, &x.slopes, &x.seed})
        if (t->has_value() && g.ulysses.size > 1)
            *t = (*t)->narrow_symint(-1, heads * g.ulysses.rank, heads);
    return x;
}

// [batch, rows, heads, dim] or [rows, heads, dim], with rows outermost, as they travel.
inline Tensor empty_rows_first(c10::SymIntArrayRef shape, const at::TensorOptions &options) {
    return shape.size() == 4 ? at::empty_permuted_symint(shape, {1, 0, 2, 3}, options)
                             : at::empty_symint(shape, options);
}

inline Tensor empty_held(const Tensor &shard, const Grid &g) {
    c10::SymDimVector shape(shard.sym_sizes());
    shape.end()[-3] *= g.ulysses.size;
    shape.end()[-2] = shape.end()[-2] * g.head_copies(shape.end()[-2]) / g.ulysses.size;
    return empty_rows_first(shape, shard.options());
}

inline c10::SymDimVector shard_shape(const Tensor &held, const Grid &g, const c10::SymInt &heads) {
    c10::SymDimVector shape(held.sym_sizes());
    shape.end()[-3] = shape.end()[-3] / g.ulysses.size;
    shape.end()[-2] = heads;
    return shape;
}

// out and lse, and then the held q, k, v, out and lse if rows move. In that case the shard's lse
// costs an exchange, and is there only if it is wanted.
using UspResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

inline UspResults usp_fwd_meta(const Operands &x, const Settings &s, const Grid &g,
                               bool wants_lse) {
    TORCH_CHECK_VALUE(x.k && x.v, "under USP, k and v must be given");
    check_grid(x, g);
    const auto [out, lse, no_probs] = attn_fwd_meta(x, s, false);
    const c10::SymInt heads = x.q.sym_size(-2);
    TORCH_CHECK_VALUE(holds((heads % g.ulysses.size).sym_eq(0)), "q has ", heads,
                      " heads; that must be a multiple of the ", g.ulysses.size,
                      " ranks in ulysses_group");
    if (!g.moves_rows(x)) return {out, lse, {}, {}, {}, {}, {}};
    Operands held = x;
    held.q = empty_held(x.q, g);
    return {out,
            wants_lse ? lse : Tensor(),
            held.q,
            empty_held(*x.k, g),
            empty_held(*x.v, g),
            empty_held(out, g),
            at::empty_symint(lse_shape(held), lse.options())};
}

// x has the held q, k and v, and out and lse are held too; dout and dlse are the shard's. So that
// the shards need not be kept, `kv_heads` is theirs, and `orders` their three memory orders.
inline InputGradients
usp_bwd_meta(const Operands &x, const Settings &s, const Grid &g, const Tensor &out,
             const Tensor &lse, const Tensor &dout, const OptionalTensor &dlse, Wanted wanted,
             c10::SymInt kv_heads, // NOLINT(performance-unnecessary-value-param)
             at::IntArrayRef orders) {
    const int64_t rank = x.q.dim();
    TORCH_CHECK_VALUE(x.k && x.v && static_cast<int64_t>(orders.size()) == 3 * rank,
                      "under USP, k, v and the memory orders of q, k and v must be given");
    check_grid(x, g);
    attn_bwd_meta(held_operands(x, g, x.q, *x.k, *x.v), s, out, lse, out, {}, {});
    const c10::SymInt heads = x.q.sym_size(-2) * g.ulysses.size;
    const c10::SymDimVector out_shape = shard_shape(out, g, heads);
    check_same_dtype("dout", dout, "q", x.q);
    check_shape("dout", dout, out_shape, "as in the forward");
    if (dlse) {
        c10::SymDimVector shape(out_shape.begin(), out_shape.end() - 1);
        std::swap(shape.end()[-1], shape.end()[-2]);
        check_dtype("dlse", *dlse, at::kFloat, "q", x.q);
        check_shape("dlse", *dlse, shape, "as in the forward");
    }
    const auto gradient = [&](int index, const Tensor &held, const c10::SymInt &shard_heads) {
        if (!wanted[index]) return Tensor();
        return at::empty_permuted_symint(shard_shape(held, g, shard_heads),
                                         orders.slice(index * rank, rank), held.options());
    };
    return {gradient(0, x.q, heads), gradient(1, *x.k, kv_heads), gradient(2, *x.v, kv_heads),
            Tensor(), wanted[4] && x.sink ? empty_like_shape(*x.sink, at::kFloat) : Tensor()};
}

} // namespace turbofan
