// RoPE's operators. The public ones, and Megatron's, are all made of _rope_fwd and _rope_bwd.
#include "common/registration.h"
#include "common/rows.h"
#include "common/vector_totals.h"
#include "rope.h"

namespace turbofan::rope {
namespace {

using Three = std::tuple<Tensor, Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Tensor given(const OptionalTensor &t) { return t.value_or(Tensor()); }

// Like `t` but for its last two sizes.
Tensor empty_heads(const Tensor &t, c10::SymInt heads, c10::SymInt dim) {
    c10::SymDimVector shape(t.sym_sizes().begin(), t.sym_sizes().end() - 2);
    shape.append({std::move(heads), std::move(dim)});
    return at::empty_symint(shape, t.options());
}

// ---- Forward

Parts parts_of(const Tensor &q, const Tensor &k) {
    Parts parts;
    parts[0].x = q, parts[0].y = empty_like_shape(q);
    if (k.defined()) parts[1].x = k, parts[1].y = empty_like_shape(k);
    return parts;
}

Parts parts_of_fused(const Tensor &qkv, const Rotation &rotation) {
    const int64_t queries = rotation.options.group_queries;
    TORCH_CHECK_VALUE(qkv.dim() >= 3 && holds((qkv.sym_size(-1) % (queries + 2)).sym_eq(0)),
                      "qkv has shape ", qkv.sym_sizes(), "; it must end in groups of ", queries + 2,
                      " heads");
    const c10::SymInt groups = qkv.sym_size(-2), dim = qkv.sym_size(-1) / (queries + 2);
    Parts parts;
    for (Part &part : parts) part.x = qkv;
    parts[0].y = empty_heads(qkv, groups * queries, dim);
    parts[1].y = empty_heads(qkv, groups, dim);
    if (!rotation.eps) parts[2].y = empty_heads(qkv, groups, dim);
    return parts;
}

// There is a v only for a fused projection without norms: see values_in().
template <bool IsMeta>
Three rope_fwd(const Tensor &q, const OptionalTensor &k, const OptionalTensor &q_weight,
               const OptionalTensor &k_weight, const OptionalTensor &cos, const OptionalTensor &sin,
               const OptionalTensor &positions, const OptionalTensor &offsets, double scale,
               std::optional<double> eps, at::IntArrayRef options) {
    const Rotation rotation{given(cos), given(sin), given(positions),        given(offsets),
                            scale,      eps,        Options::unpack(options)};
    const bool fused = rotation.options.group_queries > 0;
    const char *name = fused ? "qkv" : k ? "q" : "x";
    check_floating(name, q, name, q);
    Parts parts = fused ? parts_of_fused(q, rotation) : parts_of(q, given(k));
    parts[0].weight = given(q_weight), parts[1].weight = given(k_weight);
    check_heads(name, parts[0].y, "q_weight", parts[0].weight, rotation);
    if (parts[1].y.defined()) {
        check_like_heads("k", parts[1].y, name, parts[0].y);
        check_heads("k", parts[1].y, "k_weight", parts[1].weight, rotation);
    }
    if (!IsMeta) run(parts, rotation, false);
    return {parts[0].y, parts[1].y, parts[2].y};
}

// ---- Backward. `wanted` is for the results: the gradients of q, k, q_weight and k_weight.

// Gives all three parts the projection, and the one tensor for its gradient.
void join_parts(Parts &parts, int64_t queries, bool wanted) {
    const Tensor &dq = parts[0].dy, &dk = parts[1].dy, qkv = parts[0].x;
    check_like_heads("dk", dk, "dq", dq);
    check_like("dv", parts[2].dy, "dk", dk);
    TORCH_CHECK_VALUE(holds(dq.sym_size(-2).sym_eq(dk.sym_size(-2) * queries)), "dq has shape ",
                      dq.sym_sizes(), "; it must have ", queries, " heads for each of dk's");
    const c10::SymInt groups = dk.sym_size(-2), width = dk.sym_size(-1) * (queries + 2);
    if (qkv.defined()) {
        check_same_dtype("qkv", qkv, "dk", dk);
        c10::SymDimVector shape(dk.sym_sizes().begin(), dk.sym_sizes().end());
        shape.back() = width;
        check_shape("qkv", qkv, shape, "which gives dq, dk and dv");
    }
    const Tensor dqkv = wanted ? empty_heads(dk, groups, width) : Tensor();
    for (Part &part : parts) part.x = qkv, part.dx = dqkv;
}

// Checks the arguments, and allocates the results.
Parts backward_parts(const OptionalTensor &dq, const OptionalTensor &dk, const OptionalTensor &dv,
                     const OptionalTensor &q, const OptionalTensor &k,
                     const OptionalTensor &q_weight, const OptionalTensor &k_weight,
                     const Rotation &rotation, std::array<bool, 4> wanted) {
    const int64_t queries = rotation.options.group_queries;
    Parts parts;
    parts[0].x = given(q), parts[0].dy = given(dq), parts[0].weight = given(q_weight);
    parts[1].x = given(k), parts[1].dy = given(dk), parts[1].weight = given(k_weight);
    if (queries > 0) parts[2].dy = given(dv);
    for (size_t i = 0; i < 2; i++) {
        Part &part = parts[i];
        if (!part.dy.defined() && queries == 0) continue;
        check_heads("dy", part.dy, "weight", part.weight, rotation);
        if (wanted[2 + i] && part.weight.defined()) part.dweight = empty_like_shape(part.weight);
        if (queries > 0) continue;
        if (i == 1 && dq) check_like_heads("dk", part.dy, "dq", *dq);
        if (part.x.defined()) check_like("x", part.x, "dy", part.dy);
        if (wanted[i]) part.dx = empty_like_shape(part.dy);
    }
    if (queries > 0) join_parts(parts, queries, wanted[0]);
    return parts;
}

template <bool IsMeta>
Four rope_bwd(const OptionalTensor &dq, const OptionalTensor &dk, const OptionalTensor &dv,
              const OptionalTensor &q, const OptionalTensor &k, const OptionalTensor &q_weight,
              const OptionalTensor &k_weight, const OptionalTensor &cos, const OptionalTensor &sin,
              const OptionalTensor &positions, const OptionalTensor &offsets, double scale,
              std::optional<double> eps, at::IntArrayRef options, std::array<bool, 4> wanted) {
    const Rotation rotation{given(cos), given(sin), given(positions),        given(offsets),
                            scale,      eps,        Options::unpack(options)};
    Parts parts = backward_parts(dq, dk, dv, q, k, q_weight, k_weight, rotation, wanted);
    if (!IsMeta) run(parts, rotation, true);
    return {parts[0].dx, rotation.options.group_queries > 0 ? Tensor() : parts[1].dx,
            parts[0].dweight, parts[1].dweight};
}

constexpr Adapted<rope_fwd<false>> rope_fwd_op{"turbofan::_rope_fwd"};
constexpr Adapted<rope_bwd<false>> rope_bwd_op{"turbofan::_rope_bwd"};

// ---- Autograd

// The norms' backward keeps a fused projection, so a view of it is the cheapest v. Without norms v
// is a copy, which lets the projection go.
Tensor values_in(const Tensor &qkv, const Tensor &k) {
    return qkv.narrow_symint(-1, qkv.sym_size(-1) - k.sym_size(-1), k.sym_size(-1));
}

// Models cache their tables, and may do so first in inference mode.
Tensor saveable(const OptionalTensor &t) { return t && t->is_inference() ? t->clone() : given(t); }

struct Rope : torch::autograd::Function<Rope> {
    enum { ARGUMENTS = 11 };

    static variable_list forward(AutogradContext *ctx, const Tensor &q, const OptionalTensor &k,
                                 const OptionalTensor &q_weight, const OptionalTensor &k_weight,
                                 const OptionalTensor &cos, const OptionalTensor &sin,
                                 const OptionalTensor &positions, const OptionalTensor &offsets,
                                 double scale, std::optional<double> eps, const Options &options) {
        const Options::Packed packed = options.pack();
        ctx->save_for_backward({eps ? q : Tensor(), eps ? given(k) : Tensor(), given(q_weight),
                                given(k_weight), saveable(cos), saveable(sin), saveable(positions),
                                saveable(offsets)});
        ctx->saved_data["options"] = std::tuple{scale, eps, at::IntArrayRef(packed).vec()};
        variable_list results(3);
        {
            const at::AutoDispatchBelowADInplaceOrView below_autograd;
            std::tie(results[0], results[1], results[2]) = rope_fwd_op.call(
                q, k, q_weight, k_weight, cos, sin, positions, offsets, scale, eps, packed);
        }
        if (options.group_queries > 0) {
            if (eps) results[2] = values_in(q, results[1]);
            return results;
        }
        ctx->set_materialize_grads(false);
        results.resize(k ? 2 : 1);
        const auto trains = [](const OptionalTensor &t) { return t && t->requires_grad(); };
        if (!trains(q) && !trains(q_weight)) ctx->mark_non_differentiable({results[0]});
        if (k && !trains(k) && !trains(k_weight)) ctx->mark_non_differentiable({results[1]});
        return results;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &incoming) {
        std::array<OptionalTensor, 3> dy;
        std::array<OptionalTensor, 8> saved;
        std::ranges::transform(incoming, dy.begin(), if_defined);
        variable_list operands = ctx->get_saved_variables();
        std::ranges::transform(operands, saved.begin(), if_defined);
        const auto &[q, k, q_weight, k_weight, cos, sin, positions, offsets] = saved;
        const auto [scale, eps, options] =
            ctx->saved_data["options"]
                .to<std::tuple<double, std::optional<double>, std::vector<int64_t>>>();
        const auto wanted = needs_input_grads(
            ctx, {true, incoming.size() == 2, q_weight.has_value(), k_weight.has_value()});
        variable_list grads(ARGUMENTS);
        if (!dy[0] && !dy[1]) return grads;
        const bool is_projection = incoming.size() == 3 && !k; // as Megatron's are
        VectorTotals::Edges edges;
        if (is_projection && wanted[2]) edges[0] = 1;
        if (is_projection && wanted[3]) edges[1] = 1 + q_weight.has_value();
        operands.insert(operands.end(), incoming.begin(), incoming.end());
        if (const auto found = VectorTotals::find<Rope>(ctx, edges, operands)) {
            const Rotation rotation{given(cos), given(sin), given(positions),        given(offsets),
                                    scale,      eps,        Options::unpack(options)};
            Parts parts = backward_parts(dy[0], dy[1], dy[2], q, k, q_weight, k_weight, rotation,
                                         {wanted[0], false, false, false});
            grads[0] = parts[0].dx;
            for (size_t i = 0; i < 2; i++) {
                parts[i].dweight = found.totals[i];
                grads[2 + i] = found.zero(i);
            }
            run(parts, rotation, true, found.accumulation);
            return grads;
        }
        std::tie(grads[0], grads[1], grads[2], grads[3]) =
            rope_bwd_op.call(dy[0], dy[1], dy[2], q, k, q_weight, k_weight, cos, sin, positions,
                             offsets, scale, eps, options, wanted);
        if (!eps) refuse_second_order("turbofan::_rope_bwd", grads, incoming);
        return grads;
    }
};

Three record_rope(const Tensor &q, const OptionalTensor &k, const OptionalTensor &q_weight,
                  const OptionalTensor &k_weight, const OptionalTensor &cos,
                  const OptionalTensor &sin, const OptionalTensor &positions,
                  const OptionalTensor &offsets, double scale, std::optional<double> eps,
                  at::IntArrayRef options) {
    TORCH_CHECK(!any_needs_gradient(cos, sin),
                "cos or sin needs a gradient, which RoPE does not give; detach them");
    variable_list results = Rope::apply(q, k, q_weight, k_weight, cos, sin, positions, offsets,
                                        scale, eps, Options::unpack(options));
    results.resize(3);
    return {results[0], results[1], results[2]};
}

// ---- The operators that Python calls

// Leaves a row for each position, so that a DTensor's table can be cut where its tokens are.
Tensor first_rows(const Tensor &table, const c10::SymInt &length) {
    if (TORCH_GUARD_OR_FALSE(table.sym_size(-2).sym_eq(length))) return table;
    return holds(table.sym_size(-2).sym_ge(length)) ? table.narrow_symint(-2, 0, length) : table;
}

Three rotate(const Tensor &q, const OptionalTensor &k, const OptionalTensor &q_weight,
             const OptionalTensor &k_weight, Tensor cos, Tensor sin,
             const OptionalTensor &positions, std::optional<double> eps, bool interleaved,
             bool zero_centered) {
    const char *name = k ? "q" : "x";
    check_on_device(name, q, name, q);
    if (k) check_on_device("k", *k, name, q);
    check_floating("cos", cos, name, q);
    check_same_dtype("sin", sin, "cos", cos);
    check_shape("sin", sin, cos.sym_sizes(), "like cos");
    if (!positions && q.dim() >= 3 && cos.dim() == 2)
        cos = first_rows(cos, q.sym_size(-3)), sin = first_rows(sin, q.sym_size(-3));
    const Options options{.pairs = interleaved ? TFAN_ROPE_ADJACENT : TFAN_ROPE_HALVES,
                          .zero_centered = zero_centered ? 1 : 0};
    return rope_fwd_op.call(q, k, q_weight, k_weight, cos, sin, positions, {}, 1, eps,
                            options.pack());
}

Tensor rope(const Tensor &x, const Tensor &cos, const Tensor &sin, const OptionalTensor &positions,
            bool interleaved) {
    return std::get<0>(rotate(x, {}, {}, {}, cos, sin, positions, {}, interleaved, false));
}

std::tuple<Tensor, Tensor>
qk_norm_rope(const Tensor &q, const Tensor &k, const OptionalTensor &q_weight,
             const OptionalTensor &k_weight, const Tensor &cos, const Tensor &sin, double eps,
             const OptionalTensor &positions, bool interleaved, bool zero_centered) {
    const auto [new_q, new_k, no_v] =
        rotate(q, k, q_weight, k_weight, cos, sin, positions, eps, interleaved, zero_centered);
    return {new_q, new_k};
}

// Megatron's heads are [s, b, h, d] or [total, h, d], and its tables [rows, b or 1, 1, columns].
// Returns y or, with `group_queries`, q, k and v. Whether each packed sequence `continues` in the
// table where the last one ended is, by default, seen from the table's length.
std::vector<Tensor>
megatron_rope(const Tensor &x, const OptionalTensor &table, const OptionalTensor &sin, double scale,
              bool reads_adjacent, bool writes_adjacent, int64_t first,
              const OptionalTensor &cu_seqlens, int64_t cp_rank, int64_t cp_size,
              std::optional<bool> continues, int64_t group_queries, const OptionalTensor &q_weight,
              const OptionalTensor &k_weight, std::optional<double> eps, bool zero_centered) {
    check_floating("x", x, "x", x);
    check_has_rows("x", x);
    TORCH_CHECK_VALUE(reads_adjacent || !writes_adjacent, "halves cannot become adjacent pairs");
    const auto by_batch = [&](const OptionalTensor &t) -> OptionalTensor {
        if (!t) return {};
        TORCH_CHECK_VALUE(t->dim() == 4 && holds(t->sym_size(2).sym_eq(1)), "the table has shape ",
                          t->sym_sizes(), "; it must be [rows, b or 1, 1, columns]");
        const Tensor rows = t->select(2, 0).transpose(0, 1);
        return cu_seqlens ? rows : first_rows(rows, x.sym_size(0));
    };
    const tfan_rope_pairs from_adjacent =
        writes_adjacent ? TFAN_ROPE_ADJACENT : TFAN_ROPE_ADJACENT_TO_HALVES;
    const tfan_rope_start told = continues.value_or(false) ? TFAN_ROPE_CONTINUE : TFAN_ROPE_RESTART;
    const Options options{.pairs = reads_adjacent ? from_adjacent : TFAN_ROPE_HALVES,
                          .first = first,
                          .zero_centered = zero_centered ? 1 : 0,
                          .sequence_first = 1,
                          .group_queries = group_queries,
                          .cp_rank = cp_rank,
                          .cp_size = cp_size,
                          .start = continues ? told : TFAN_ROPE_CONTINUE_IF_WHOLE};
    const auto [q, k, v] =
        rope_fwd_op.call(x, {}, q_weight, k_weight, by_batch(table), by_batch(sin), {}, cu_seqlens,
                         scale, eps, options.pack());
    if (group_queries == 0) return {q};
    return {q, k, v.defined() ? v : values_in(x, k)};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "rope(Tensor x, Tensor cos, Tensor sin, *, Tensor? positions=None, "
                    "bool interleaved=False) -> Tensor");
    library.impl("rope", TORCH_FN(rope));
    define(library,
           "qk_norm_rope(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, "
           "Tensor sin, float eps=1e-6, *, Tensor? positions=None, bool interleaved=False, "
           "bool zero_centered=False) -> (Tensor, Tensor)");
    library.impl("qk_norm_rope", TORCH_FN(qk_norm_rope));
    define(library, "_megatron_rope(Tensor x, Tensor? table, Tensor? sin=None, *, float scale=1.0, "
                    "bool reads_adjacent=False, bool writes_adjacent=False, int first=0, "
                    "Tensor? cu_seqlens=None, int cp_rank=0, int cp_size=1, bool? continues=None, "
                    "int group_queries=0, Tensor? q_weight=None, Tensor? k_weight=None, "
                    "float? eps=None, bool zero_centered=False) -> Tensor[]");
    library.impl("_megatron_rope", TORCH_FN(megatron_rope));

    const std::string shared = "Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, "
                               "Tensor? sin, Tensor? positions, Tensor? offsets, float scale, "
                               "float? eps, int[] options";
    define(
        library,
        c10::str("_rope_fwd(Tensor q, ", shared, ") -> (Tensor? q, Tensor? k, Tensor? v)").c_str());
    implement_adapted<rope_fwd<false>, rope_fwd<true>>(library, "_rope_fwd");
    implement_autograd<adapted<record_rope>>(library, "_rope_fwd");
    define(library, c10::str("_rope_bwd(Tensor? dq, Tensor? dk, Tensor? dv, Tensor? q, ", shared,
                             ", bool[4] wanted) -> (Tensor? dq, Tensor? dk, Tensor? dq_weight, "
                             "Tensor? dk_weight)")
                        .c_str());
    implement_adapted<rope_bwd<false>, rope_bwd<true>>(library, "_rope_bwd");
    refuse_double_backward(library, "_rope_bwd");
}

} // namespace
} // namespace turbofan::rope
