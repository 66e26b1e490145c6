// moe_route, and the two passes that Megatron's router shares with it.
#include "route.h"

#include "common/quantized.h"
#include "common/rows.h"

namespace turbofan::router {
namespace {

constexpr Choice<tfan_score> SCORES[] = {{"softmax", TFAN_SCORE_SOFTMAX},
                                         {"sigmoid", TFAN_SCORE_SIGMOID},
                                         {"sqrtsoftplus", TFAN_SCORE_SQRT_SOFTPLUS}};

void check_logits(const Tensor &logits, const tfan_route_options &options,
                  const tfan_expert_groups *groups) {
    check_floating("logits", logits, "logits", logits);
    check_has_rows("logits", logits);
    raise_unless_ok(
        tfan_check_route(logits.sym_size(-1).guard_int(__FILE__, __LINE__), &options, groups));
}

tfan_route_batch batch_of(const Tensor &by_sequence, const Tensor &padding) {
    return {by_sequence.defined() ? by_sequence.size(0) : 0, array_of<uint8_t>(padding)};
}

// ---- Backward

tfan_route_options options_of(const Tensor &experts, int64_t score, bool normalize, double scale) {
    check_has_rows("experts", experts);
    return {experts.sym_size(-1).guard_int(__FILE__, __LINE__), static_cast<tfan_score>(score),
            normalize, static_cast<float>(scale)};
}

Tensor route_bwd_meta(const Tensor &logits, const Tensor &experts, const OptionalTensor &dweights,
                      const OptionalTensor &padding, const OptionalTensor &slopes,
                      const OptionalTensor &dloss, int64_t score, bool normalize, double scale,
                      bool dense) {
    const tfan_route_options options = options_of(experts, score, normalize, scale);
    check_logits(logits, options, nullptr);
    check_dtype("experts", experts, at::kInt, "logits", logits);
    TORCH_CHECK_VALUE(holds(row_count(experts).sym_eq(row_count(logits))), "experts has shape ",
                      experts.sym_sizes(), "; it must have a row for each token in logits");
    if (dweights) {
        check_dtype("dweights", *dweights, dense ? logits.scalar_type() : at::kFloat, "logits",
                    logits);
        check_shape("dweights", *dweights,
                    with_columns(experts, (dense ? logits : experts).sym_size(-1)), "like weights");
    }
    check_padding(padding, logits);
    if (slopes) {
        check_dtype("slopes", *slopes, at::kFloat, "logits", logits);
        check_shape("slopes", *slopes,
                    {slopes->sym_size(0), TFAN_SLOPES_WIDTH(logits.sym_size(-1))},
                    "like the forward's");
        check_dtype("dloss", dloss.value_or(Tensor()), at::kFloat, "logits", logits);
        check_shape("dloss", dloss.value_or(Tensor()), {1}, "like the loss");
    }
    return empty_like_shape(logits);
}

Tensor route_bwd(const Tensor &given_logits, const Tensor &experts, const OptionalTensor &dweights,
                 const OptionalTensor &padding, const OptionalTensor &slopes,
                 const OptionalTensor &dloss, int64_t score, bool normalize, double scale,
                 bool dense) {
    Tensor logits = given_logits;
    Tensor dlogits = route_bwd_meta(logits, experts, dweights, padding, slopes, dloss, score,
                                    normalize, scale, dense);
    const RowLayout layout{&logits};
    const Tensor chosen = experts.contiguous(), incoming = dense_or_absent(dweights),
                 left_out = dense_or_absent(padding), by_sequence = dense_or_absent(slopes);
    const tfan_route_bwd_params p{.shape = layout.shape,
                                  .logits = layout.rows(logits),
                                  .options = options_of(experts, score, normalize, scale),
                                  .batch = batch_of(by_sequence, left_out),
                                  .experts = array_of<int32_t>(chosen),
                                  .dweights = dense ? nullptr : array_of<float>(incoming),
                                  .dprobs = dense ? data_of(incoming) : nullptr,
                                  .slopes = array_of<float>(by_sequence),
                                  .dloss = array_of<float>(dloss.value_or(Tensor())),
                                  .dlogits = data_of(dlogits)};
    const Call call(logits);
    raise_unless_ok(tfan_route_bwd(&p, &call.device));
    return dlogits;
}

// ---- moe_route

template <bool IsMeta>
std::tuple<Tensor, Tensor> moe_route(const Tensor &logits, int64_t top_k, std::string_view score,
                                     bool normalize, const OptionalTensor &bias, int64_t groups,
                                     int64_t top_groups, std::optional<int64_t> group_top_k,
                                     double scale) {
    const Rule rule = make_rule(top_k, score, normalize, groups, top_groups, group_top_k, scale);
    const Routes routes = empty_routes(logits, bias, rule, /*dense=*/false, /*flat=*/false);
    if (!IsMeta) fill_routes(routes, {}, logits, bias, {}, rule);
    return {routes.weights, routes.experts};
}

struct Route : torch::autograd::Function<Route> {
    static variable_list forward(AutogradContext *ctx, const Tensor &logits,
                                 const tfan_route_options &options,
                                 c10::function_ref<std::tuple<Tensor, Tensor>()> run) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const auto [weights, experts] = run();
        save_routes(ctx, logits, {weights, experts}, options);
        return {weights, experts};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        return {logits_gradient(ctx, grads[0]), {}, {}};
    }
};

// The bias is no input of the function, since it has no gradient.
std::tuple<Tensor, Tensor> record_route(const Tensor &logits, int64_t top_k, std::string_view score,
                                        bool normalize, const OptionalTensor &bias, int64_t groups,
                                        int64_t top_groups, std::optional<int64_t> group_top_k,
                                        double scale) {
    const Rule rule = make_rule(top_k, score, normalize, groups, top_groups, group_top_k, scale);
    const auto run = [&] {
        return dispatched<moe_route<false>>("turbofan::moe_route")
            .call(logits, top_k, score, normalize, bias, groups, top_groups, group_top_k, scale);
    };
    const variable_list results = Route::apply(logits, rule.options, run);
    return {results[0], results[1]};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "moe_route(Tensor logits, int top_k, *, str score='softmax', "
                    "bool normalize=True, Tensor? bias=None, int groups=1, int top_groups=1, "
                    "int? group_top_k=None, float scale=1.0) -> (Tensor, Tensor)");
    implement<moe_route<false>, moe_route<true>>(library, "moe_route");
    implement_autograd<record_route>(library, "moe_route");

    define(library, "_route_bwd(Tensor logits, Tensor experts, Tensor? dweights, Tensor? padding, "
                    "Tensor? slopes, Tensor? dloss, int score, bool normalize, float scale, "
                    "bool dense) -> Tensor");
    implement<route_bwd, route_bwd_meta>(library, "_route_bwd");
    refuse_double_backward(library, "_route_bwd");
}

} // namespace

Rule make_rule(int64_t top_k, std::string_view score, bool normalize, int64_t groups,
               int64_t top_groups, std::optional<int64_t> group_top_k, double scale) {
    const int64_t even_share = std::max<int64_t>(top_k / std::max<int64_t>(top_groups, 1), 1);
    return {{top_k, parse_choice<tfan_score>("score", score, SCORES), normalize,
             static_cast<float>(scale)},
            {groups, top_groups, group_top_k.value_or(even_share), false}};
}

Routes empty_routes(const Tensor &logits, const OptionalTensor &bias, const Rule &rule, bool dense,
                    bool flat) {
    // C takes all zeros for no groups.
    TORCH_CHECK_VALUE(rule.groups.count != 0, "groups is 0; it must be positive");
    check_logits(logits, rule.options, &rule.groups);
    if (bias) {
        check_floating("bias", *bias, "logits", logits);
        check_shape("bias", *bias, {logits.sym_size(-1)}, "one for each expert in logits");
    }
    const auto empty = [&](const c10::SymInt &columns, at::ScalarType dtype) {
        return at::empty_symint(flat ? c10::SymDimVector{row_count(logits), columns}
                                     : with_columns(logits, columns),
                                logits.options().dtype(dtype));
    };
    const c10::SymInt top_k = rule.options.top_k, all = logits.sym_size(-1);
    if (!dense) return {empty(top_k, at::kFloat), empty(top_k, at::kInt)};
    return {empty(all, logits.scalar_type()), empty(top_k, at::kInt), empty(all, at::kBool)};
}

void check_padding(const OptionalTensor &padding, const Tensor &logits) {
    if (!padding) return;
    check_dtype("padding_mask", *padding, at::kBool, "logits", logits);
    TORCH_CHECK_VALUE(holds(padding->sym_numel().sym_eq(row_count(logits))),
                      "padding_mask has shape ", padding->sym_sizes(),
                      "; it must have an element for each token in logits, ", logits.sym_sizes());
}

void fill_routes(const Routes &routes, const Tensor &sums, Tensor logits,
                 const OptionalTensor &bias, const OptionalTensor &padding, const Rule &rule) {
    const RowLayout layout{&logits};
    const Tensor steering = dense_or_absent(bias), left_out = dense_or_absent(padding);
    const bool dense = routes.map.defined();
    const tfan_route_fwd_params p{.shape = layout.shape,
                                  .logits = layout.rows(logits),
                                  .bias = vector_of(steering),
                                  .options = rule.options,
                                  .groups = rule.groups,
                                  .batch = batch_of(sums, left_out),
                                  .experts = array_of<int32_t>(routes.experts),
                                  .weights = dense ? nullptr : array_of<float>(routes.weights),
                                  .probs = dense ? data_of(routes.weights) : nullptr,
                                  .map = array_of<uint8_t>(routes.map),
                                  .sums = array_of<float>(sums)};
    call_c<tfan_route_fwd_workspace, tfan_route_fwd>(p, logits);
}

void save_routes(AutogradContext *ctx, const Tensor &logits, const Routes &routes,
                 const tfan_route_options &options, const OptionalTensor &padding,
                 const Tensor &slopes) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({logits, routes.experts, padding.value_or(Tensor()), slopes});
    ctx->saved_data["score"] = static_cast<int64_t>(options.score);
    ctx->saved_data["normalize"] = options.normalize;
    ctx->saved_data["scale"] = static_cast<double>(options.scale);
    ctx->saved_data["dense"] = routes.map.defined();
}

Tensor logits_gradient(AutogradContext *ctx, const Tensor &dweights, const Tensor &dloss) {
    const variable_list saved = ctx->get_saved_variables();
    auto &data = ctx->saved_data;
    return dispatched<route_bwd>("turbofan::_route_bwd")
        .call(saved[0], saved[1], if_defined(dweights), if_defined(saved[2]),
              dloss.defined() ? if_defined(saved[3]) : std::nullopt, if_defined(dloss),
              data["score"].toInt(), data["normalize"].toBool(), data["scale"].toDouble(),
              data["dense"].toBool());
}

} // namespace turbofan::router
