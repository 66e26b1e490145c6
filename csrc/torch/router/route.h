// What moe_route and Megatron's router share: the arguments of a choice, and both passes.
#pragma once

#include "common/registration.h"

namespace turbofan::router {

struct Rule {
    tfan_route_options options{};
    tfan_expert_groups groups{};
};

// Without `group_top_k`, a group is ranked by as many scores as it would give, were it kept.
Rule make_rule(int64_t top_k, std::string_view score, bool normalize, int64_t groups,
               int64_t top_groups, std::optional<int64_t> group_top_k, double scale);

// With a map, the weights have a column for every expert.
struct Routes {
    Tensor weights{}, experts{}, map{};
};

// Checks the arguments, and allocates. The results are matrices if `flat`, and else have logits'
// leading dimensions.
Routes empty_routes(const Tensor &logits, const OptionalTensor &bias, const Rule &rule, bool dense,
                    bool flat);

void check_padding(const OptionalTensor &padding, const Tensor &logits);

// `sums` has a row for each sequence, or is undefined.
void fill_routes(const Routes &routes, const Tensor &sums, Tensor logits,
                 const OptionalTensor &bias, const OptionalTensor &padding, const Rule &rule);

// For an autograd function whose first input is logits. `slopes` are undefined without a loss.
void save_routes(AutogradContext *ctx, const Tensor &logits, const Routes &routes,
                 const tfan_route_options &options, const OptionalTensor &padding = {},
                 const Tensor &slopes = {});
// Either gradient may be undefined.
Tensor logits_gradient(AutogradContext *ctx, const Tensor &dweights, const Tensor &dloss = {});

inline c10::SymDimVector with_columns(const Tensor &t, c10::SymInt columns) {
    c10::SymDimVector shape(t.sym_sizes());
    shape.back() = std::move(columns);
    return shape;
}

template <typename T> T *array_of(const Tensor &t) { return static_cast<T *>(data_of(t)); }

inline Tensor dense_or_absent(const OptionalTensor &t) { return t ? t->contiguous() : Tensor(); }

} // namespace turbofan::router
