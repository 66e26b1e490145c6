// Differentiable permutations, for sending tokens to other ranks' experts. Each is a composite of
// the operators in ops.cpp or of ATen's.
//
// The dispatcher takes no SymInt reference. NOLINTBEGIN(performance-unnecessary-value-param)
#include <ATen/ops/arange.h>
#include <ATen/ops/repeat_interleave.h>

#include "common/registration.h"
#include "permute.h"

namespace turbofan::permute {
namespace {

// Its results are the permuted rows and their weights, which the sort has already put in order.
struct Permute : torch::autograd::Function<Permute> {
    static variable_list forward(AutogradContext *ctx, const Tensor &x,
                                 const OptionalTensor &weights, const Routes &routes) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        ctx->set_materialize_grads(false);
        ctx->save_for_backward({routes.places});
        variable_list results{gather(x, routes.tokens)};
        if (weights) results.push_back(routes.weights);
        return results;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const auto [wants_dx, wants_dweights] = needs_input_grads(ctx, {true, grads.size() > 1});
        const auto [dx, dweights] =
            unsort(wants_dx ? grads[0] : Tensor(), wants_dweights ? grads[1] : Tensor(),
                   ctx->get_saved_variables()[0]);
        return {dx, dweights, {}};
    }
};

// Gives the counts, places, tokens and permuted rows, and then any weights.
variable_list permute_tokens(const Tensor &x, const Tensor &experts, const OptionalTensor &weights,
                             c10::SymInt expert_count, std::optional<c10::SymInt> rows) {
    check_dimensions("x", x, 2, "tokens and features");
    check_on_device("experts", experts, "x", x);
    Routes routes = sort_routes(experts, weights ? weights->detach() : Tensor(), expert_count);
    check_shape("x", x, {experts.sym_size(0), x.sym_size(1)}, "a row for each row of experts");
    if (rows) {
        TORCH_CHECK_VALUE(holds(rows->sym_ge(0) & rows->sym_le(experts.sym_numel())), "rows is ",
                          *rows, "; it must be from 0 to the number of routes, ",
                          experts.sym_numel());
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        routes.tokens = routes.tokens.narrow_symint(0, 0, *rows);
        if (weights) routes.weights = routes.weights.narrow_symint(0, 0, *rows);
    }
    variable_list results{routes.offsets.diff(), routes.places, routes.tokens};
    for (Tensor &permuted : Permute::apply(x, weights, routes))
        results.push_back(std::move(permuted));
    return results;
}

struct Unpermute : torch::autograd::Function<Unpermute> {
    static Tensor forward(AutogradContext *ctx, const Tensor &rows, const OptionalTensor &weights,
                          const Tensor &places, const Tensor &tokens, bool wants_dweights) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const Tensor row_weights = weights.value_or(Tensor());
        ctx->save_for_backward({tokens, row_weights, wants_dweights ? rows : Tensor()});
        return combine(rows, places, std::get<1>(unsort({}, row_weights, places)));
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        const Tensor &dy = grads[0], &tokens = saved[0], &weights = saved[1], &rows = saved[2];
        const auto [wants_drows, wants_dweights] = needs_input_grads(ctx, {true, rows.defined()});
        return {wants_drows ? gather(dy, tokens, weights) : Tensor(),
                wants_dweights ? row_dots(rows, dy, tokens.unsqueeze(1)).squeeze(1) : Tensor(),
                {},
                {},
                {}};
    }
};

Tensor unpermute_tokens(const Tensor &rows, const Tensor &places, const Tensor &tokens,
                        const OptionalTensor &weights) {
    check_dimensions("permuted", rows, 2, "rows and features");
    check_shape("tokens", tokens, {rows.sym_size(0)}, "one for each permuted row");
    if (weights) check_shape("weights", *weights, tokens.sym_sizes(), "one for each permuted row");
    return Unpermute::apply(rows, weights, places, tokens, needs_gradient(weights));
}

std::tuple<Tensor, Tensor> routes_of_map(const Tensor &map, const Tensor &probs,
                                         c10::SymInt top_k) {
    check_dtype("routing_map", map, at::kBool, "probs", probs);
    check_dimensions("routing_map", map, 2, "tokens and experts");
    check_shape("probs", probs, map.sym_sizes(), "like routing_map");
    const int64_t count = map.sym_size(1).guard_int(__FILE__, __LINE__);
    const Tensor marked = at::arange(count, map.options().dtype(at::kInt)).where(map, count);
    const Tensor experts = std::get<0>(marked.topk_symint(std::move(top_k), 1, false));
    const Tensor chosen = probs.gather(1, experts.clamp_max(count - 1).to(at::kLong));
    return {chosen.where(experts.lt(count), 0), experts};
}

Tensor experts_of_rows(const Tensor &counts, c10::SymInt rows) {
    check_dimensions("counts", counts, 2, "ranks and experts");
    const Tensor chunks =
        at::repeat_interleave_symint(counts.flatten(), std::optional(std::move(rows)));
    const int64_t expert_count = counts.sym_size(1).guard_int(__FILE__, __LINE__);
    return chunks.remainder(expert_count).to(at::kInt).unsqueeze(1);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_permute(Tensor x, Tensor experts, Tensor? weights, SymInt expert_count, "
                    "SymInt? rows) -> Tensor[]");
    library.impl("_permute", TORCH_FN(permute_tokens));
    define(library,
           "_unpermute(Tensor permuted, Tensor places, Tensor tokens, Tensor? weights) -> Tensor");
    library.impl("_unpermute", TORCH_FN(unpermute_tokens));
    define(library, "_routes_of_map(Tensor routing_map, Tensor probs, SymInt top_k) -> "
                    "(Tensor weights, Tensor experts)");
    library.impl("_routes_of_map", TORCH_FN(routes_of_map));
    define(library, "_experts_of_rows(Tensor counts, SymInt rows) -> Tensor");
    library.impl("_experts_of_rows", TORCH_FN(experts_of_rows));
}

} // namespace
} // namespace turbofan::permute
// NOLINTEND(performance-unnecessary-value-param)
