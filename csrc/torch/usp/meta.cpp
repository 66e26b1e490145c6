// The Meta kernels of attention over many ranks.
#include <numeric>

#include <ATen/ops/empty_permuted.h>

#include "usp.h"

namespace turbofan::usp {
namespace {

Tensor empty_held(const Tensor &shard, const Grid &g) {
    c10::SymDimVector shape(shard.sym_sizes());
    shape.end()[-3] *= g.ulysses_size;
    shape.end()[-2] = shape.end()[-2] * g.head_copies(shape.end()[-2]) / g.ulysses_size;
    return empty_rows_first(shape, shard.options());
}

c10::SymDimVector shard_shape(const Tensor &held, const Grid &g, const c10::SymInt &heads) {
    c10::SymDimVector shape(held.sym_sizes());
    shape.end()[-3] = shape.end()[-3] / g.ulysses_size;
    shape.end()[-2] = heads;
    return shape;
}

} // namespace

int64_t Grid::head_copies(const c10::SymInt &kv_heads) const {
    const int64_t left_over = (kv_heads % ulysses_size).guard_int(__FILE__, __LINE__);
    return ulysses_size / std::gcd(left_over, ulysses_size);
}

void check_grid(const Arguments &x, const Grid &g) {
    check_rank(g.ulysses_rank, g.ulysses_size);
    check_rank(g.ring_rank, g.ring_size);
    TORCH_CHECK_VALUE(g.ulysses_size == 1 || g.ring_size == 1 || g.ulysses_group != g.ring_group,
                      "ulysses_group and ring_group are the same group of ", g.ring_size,
                      " ranks; they must have only this rank in common. Leave one None");
    TORCH_CHECK_VALUE(!x.bias && !x.mask, x.bias ? "bias" : "mask",
                      " is given; under USP it must be None");
}

Arguments held_arguments(Arguments x, const Grid &g, const Tensor &q, const Tensor &k,
                         const Tensor &v) {
    x.q = q;
    x.k = k;
    x.v = v;
    const c10::SymInt heads = q.sym_size(-2);
    for (OptionalTensor *t : {&x.sink, &x.slopes, &x.seed})
        if (t->has_value() && g.ulysses_size > 1)
            *t = (*t)->narrow_symint(-1, heads * g.ulysses_rank, heads);
    return x;
}

Tensor empty_rows_first(c10::SymIntArrayRef shape, const at::TensorOptions &options) {
    return shape.size() == 4 ? at::empty_permuted_symint(shape, {1, 0, 2, 3}, options)
                             : at::empty_symint(shape, options);
}

Results forward_meta(const Arguments &x, const Grid &g, bool wants_lse) {
    TORCH_CHECK_VALUE(x.k && x.v, "under USP, k and v must be given");
    check_grid(x, g);
    const auto [out, lse, no_probs, remainder] = attention::forward_meta(x);
    const c10::SymInt heads = x.q.sym_size(-2);
    TORCH_CHECK_VALUE(holds((heads % g.ulysses_size).sym_eq(0)), "q has ", heads,
                      " heads; that must be a multiple of the ", g.ulysses_size,
                      " ranks in ulysses_group");
    if (!g.moves_rows(x)) return {out, lse, {}, {}, {}, {}, {}, remainder};
    Arguments held = x;
    held.q = empty_held(x.q, g);
    return {out,
            wants_lse ? lse : Tensor(),
            held.q,
            empty_held(*x.k, g),
            empty_held(*x.v, g),
            empty_held(out, g),
            at::empty_symint(attention::lse_shape(held), lse.options()),
            attention::empty_remainder(held)};
}

InputGradients backward_meta(const Arguments &x, const Grid &g, const BackwardArguments &b,
                             const Shards &shards) {
    const at::IntArrayRef orders = shards.orders;
    const int64_t rank = x.q.dim();
    TORCH_CHECK_VALUE(x.k && x.v && static_cast<int64_t>(orders.size()) == 3 * rank,
                      "under USP, k, v and the memory orders of q, k and v must be given");
    check_grid(x, g);
    attention::backward_meta(held_arguments(x, g, x.q, *x.k, *x.v),
                             {.out = b.out, .lse = b.lse, .dout = b.out, .remainder = b.remainder});
    const c10::SymInt heads = x.q.sym_size(-2) * g.ulysses_size;
    const c10::SymDimVector out_shape = shard_shape(b.out, g, heads);
    check_same_dtype("dout", b.dout, "q", x.q);
    check_shape("dout", b.dout, out_shape, "as in the forward");
    if (b.dlse) {
        c10::SymDimVector shape(out_shape.begin(), out_shape.end() - 1);
        std::swap(shape.end()[-1], shape.end()[-2]);
        check_dtype("dlse", *b.dlse, at::kFloat, "q", x.q);
        check_shape("dlse", *b.dlse, shape, "as in the forward");
    }
    const auto gradient = [&](int index, const Tensor &held, const c10::SymInt &shard_heads) {
        if (!b.wanted[index]) return Tensor();
        return at::empty_permuted_symint(shard_shape(held, g, shard_heads),
                                         orders.slice(index * rank, rank), held.options());
    };
    return {gradient(0, x.q, heads), gradient(1, *x.k, shards.kv_heads),
            gradient(2, *x.v, shards.kv_heads), Tensor(),
            b.wanted[4] && x.sink ? empty_like_shape(*x.sink, at::kFloat) : Tensor()};
}

} // namespace turbofan::usp
