// scaled_dot_product_attention: torch's shapes and masks, as views for _attn_fwd.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "attention.h"

namespace turbofan::attention {
namespace {

bool is_one(const c10::SymInt &size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }
bool are_equal(const c10::SymInt &a, const c10::SymInt &b) {
    return TORCH_GUARD_OR_FALSE(a.sym_eq(b));
}

// ---- Shapes

// The dimensions before the last two, broadcast. The last of them, if there is any, is the heads.
c10::SymDimVector leading_shape(const std::array<Tensor, 3> &inputs, bool groups_heads) {
    const auto &[query, key, value] = inputs;
    c10::SymDimVector shape(std::max({query.dim(), key.dim(), value.dim()}) - 2, 1);
    for (const auto &[name, t] : {std::pair{"query", &query}, {"key", &key}, {"value", &value}})
        for (int64_t back = 1; back <= t->dim() - 2; back++) {
            const c10::SymInt own = t->sym_size(-2 - back);
            c10::SymInt &size = shape.end()[-back];
            if (is_one(own) || are_equal(own, size)) continue;
            if (groups_heads && back == 1 && t != &query) {
                TORCH_CHECK_VALUE(holds(own.sym_gt(0)) && holds((size % own).sym_eq(0)), name,
                                  " has ", own, " heads; they must divide query's ", size);
            } else if (is_one(size)) {
                size = own;
            } else {
                TORCH_CHECK_VALUE(holds(own.sym_eq(size)), "query, key and value have shapes ",
                                  query.sym_sizes(), ", ", key.sym_sizes(), " and ",
                                  value.sym_sizes(),
                                  "; all but their last two dimensions must broadcast",
                                  back == 1 ? ". For grouped heads, pass enable_gqa=True" : "");
            }
        }
    return shape;
}

// As [batch, heads, rows, columns]. A batch of 1 is expanded unless `may_broadcast`.
Tensor with_one_batch(Tensor t, c10::SymIntArrayRef batch, bool may_broadcast = false) {
    while (t.dim() < 4) t = t.unsqueeze(0);
    const c10::SymIntArrayRef own = t.sym_sizes().slice(0, t.dim() - 3);
    if (may_broadcast && std::ranges::all_of(own, is_one)) return t.flatten(0, -4);
    if (batch.empty() || (t.dim() == 4 && batch.size() == 1 && are_equal(own[0], batch[0])))
        return t;
    c10::SymDimVector shape(batch.begin(), batch.end());
    shape.append(t.sym_sizes().end() - 3, t.sym_sizes().end());
    return t.expand_symint(shape).flatten(0, -4);
}

// Each head repeated for its group. A single one is not copied.
Tensor with_heads(const Tensor &t, const c10::SymInt &heads) {
    if (are_equal(t.sym_size(1), heads)) return t;
    return t.unsqueeze(2).expand_symint({-1, -1, heads / t.sym_size(1), -1, -1}).flatten(1, 2);
}

// ---- Masks

// The kernels take a very negative bias to hide its key, and so would give 0 for a row that has
// only such. torch does that for -inf alone. So such a row is raised until its largest is 0, which
// leaves its softmax as it is. Past 2^29 torch's fp32 sums lose the scores, as a query of 0 does.
void add_to_scores(Arguments &x, const Tensor &bias) {
    x.bias = bias;
    if (TORCH_GUARD_OR_FALSE(bias.sym_numel().sym_eq(0))) return;
    const Tensor top = bias.detach().amax(-1, /*keepdim=*/true);
    const Tensor shift = at::where(top.lt(-0x1p15).logical_and(top.isfinite()), top, 0);
    x.bias = bias.sub(shift);
    x.q = at::where(shift.to(at::kFloat).gt(-0x1p29).transpose(1, 2), x.q, 0);
}

// Of `count` queries from `first` on, over the first `keys` keys.
Tensor attend_to_part(Request x, const c10::SymInt &first, const c10::SymInt &count,
                      const c10::SymInt &keys) {
    const auto part = [](const Tensor &t, int64_t dim, const c10::SymInt &start,
                         const c10::SymInt &size) {
        return are_equal(t.sym_size(dim), size) ? t : t.narrow_symint(dim, start, size);
    };
    x.q = part(x.q, 1, first, count);
    x.k = part(x.keys(), 1, 0, keys);
    x.v = part(x.values(), 1, 0, keys);
    for (OptionalTensor *matrix : {&x.mask, &x.bias}) {
        if (*matrix && !is_one((*matrix)->sym_size(2))) *matrix = part(**matrix, 2, first, count);
        if (*matrix && !is_one((*matrix)->sym_size(3))) *matrix = part(**matrix, 3, 0, keys);
    }
    return attend(x, dispatch_forward)[0];
}

// Query i sees the keys up to i: a square, and below it any queries that see every key. Sizes that
// depend on data take both parts.
Tensor attend_top_left(Request x) {
    const c10::SymInt queries = x.q.sym_size(1), keys = x.keys().sym_size(1);
    if (TORCH_GUARD_OR_FALSE(queries.sym_le(keys))) return attend_to_part(x, 0, queries, queries);
    const c10::SymInt side = queries.min(keys);
    const Tensor square = attend_to_part(x, 0, side, side);
    x.causal = false;
    return at::cat({square, attend_to_part(x, side, queries - side, side)}, 1);
}

void check_mask(const Tensor &mask, const Tensor &query, c10::SymDimVector shape,
                const c10::SymInt &keys) {
    if (mask.scalar_type() == at::kBool)
        check_on_device("attn_mask", mask, "query", query);
    else
        check_floating("attn_mask", mask, "query", query);
    shape.append({query.sym_size(-2), keys});
    TORCH_CHECK_VALUE(at::is_expandable_to(mask.sym_sizes(), shape), "attn_mask has shape ",
                      mask.sym_sizes(), "; it must broadcast to ", c10::SymIntArrayRef(shape));
}

// ---- The operator

void check_inputs(const Tensor &query, const Tensor &key, const Tensor &value) {
    for (const auto &[name, t] : {std::pair{"query", &query}, {"key", &key}, {"value", &value}}) {
        check_floating(name, *t, "query", query);
        if (dtype_under_autocast(*t) != dtype_under_autocast(query))
            check_same_dtype(name, *t, "query", query);
        TORCH_CHECK_VALUE(t->dim() >= 2, name, " has shape ", t->sym_sizes(),
                          "; it must end in a sequence and a head dim");
    }
    TORCH_CHECK_VALUE(holds(key.sym_size(-1).sym_eq(query.sym_size(-1))), "key has shape ",
                      key.sym_sizes(), "; it must have query's head dim, ", query.sym_size(-1));
    TORCH_CHECK_VALUE(holds(value.sym_size(-2).sym_eq(key.sym_size(-2))), "value has shape ",
                      value.sym_sizes(), "; it must have key's length, ", key.sym_size(-2));
}

template <bool IsTopLeft>
Tensor sdpa(const Tensor &query, const Tensor &key, const Tensor &value, const OptionalTensor &mask,
            double dropout, bool is_causal, std::optional<double> scale, bool enable_gqa) {
    check_inputs(query, key, value);
    TORCH_CHECK_VALUE(std::isfinite(scale.value_or(1)), "scale is ", scale.value_or(1),
                      "; it must be finite");
    c10::SymDimVector shape = leading_shape({query, key, value}, enable_gqa);
    const auto batch = c10::SymIntArrayRef(shape).slice(0, std::max<size_t>(shape.size(), 1) - 1);
    const c10::SymInt heads = shape.empty() ? c10::SymInt(1) : shape.back();

    Tensor k = with_one_batch(key, batch), v = with_one_batch(value, batch);
    if (!are_equal(k.sym_size(1), v.sym_size(1))) {
        k = with_heads(k, heads);
        v = with_heads(v, heads);
    }
    Request x;
    x.q = with_heads(with_one_batch(query, batch), heads).transpose(1, 2);
    x.k = k.transpose(1, 2);
    x.v = v.transpose(1, 2);
    x.dropout = dropout;
    x.causal = is_causal;
    x.backend = automatic_backend();
    if (scale) x.scale = std::abs(*scale);
    if (scale && *scale < 0) x.q = x.q.neg();

    if (mask && mask->defined()) {
        check_mask(*mask, query, shape, key.sym_size(-2));
        Tensor matrix = with_one_batch(*mask, batch, /*may_broadcast=*/true);
        if (matrix.scalar_type() == at::kBool) {
            x.mask = matrix;
        } else {
            if (is_causal) { // a row's largest must be one that it sees
                const Tensor all = at::ones_symint({x.q.sym_size(1), k.sym_size(2)},
                                                   matrix.options().dtype(at::kBool));
                matrix = at::where(all.tril(), matrix, -INFINITY);
            }
            add_to_scores(x, matrix);
        }
    }

    Tensor out = (IsTopLeft && is_causal ? attend_top_left(x) : attend(x, dispatch_forward)[0])
                     .transpose(1, 2);
    if (shape.size() == 2) return out;
    shape.append({out.sym_size(2), out.sym_size(3)});
    return out.reshape_symint(shape);
}

template <bool IsTopLeft> void define_sdpa(torch::Library &library, const char *name) {
    define(library, c10::str(name, "(Tensor query, Tensor key, Tensor value, "
                                   "Tensor? attn_mask=None, float dropout_p=0.0, "
                                   "bool is_causal=False, *, float? scale=None, "
                                   "bool enable_gqa=False) -> Tensor")
                        .c_str());
    library.impl(name, TORCH_FN(sdpa<IsTopLeft>));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define_sdpa<true>(library, "scaled_dot_product_attention");
    define_sdpa<false>(library, "_lower_right_attention");
}

} // namespace
} // namespace turbofan::attention
