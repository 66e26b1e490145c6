// Megatron's routing with its losses, as one operator. tfan_balance_params has the formulas.
#include <ATen/ops/sum.h>

#include "common/group.h"
#include "route.h"

namespace turbofan::router {
namespace {

// As the schema names them. There is a loss if any of the `coefficients`, one for each
// tfan_router_loss, is set. The global balance gives `picks` to add to `earlier_picks`.
using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// In place. Without a name, this rank is alone.
Tensor sum_over_ranks(std::string_view group_name, const Tensor &t) {
    std::vector<Tensor> tensors{t};
    if (!group_name.empty())
        c10d::resolve_process_group(std::string(group_name))->allreduce(tensors)->wait();
    return t;
}

Rule megatrons_rule(int64_t top_k, std::string_view score, bool pre_softmax, int64_t groups,
                    int64_t top_groups, double scale) {
    const bool is_softmax = score == "softmax";
    Rule rule = make_rule(top_k, score, is_softmax ? !pre_softmax : top_k > 1, groups, top_groups,
                          std::nullopt, scale);
    rule.groups.by_logits = is_softmax && !pre_softmax;
    return rule;
}

void check_history(const char *name, const OptionalTensor &t, c10::SymIntArrayRef shape,
                   const Tensor &logits) {
    check_floating(name, t.value_or(Tensor()), "logits", logits);
    check_shape(name, t.value_or(Tensor()), shape, "for the global balance");
}

// A 16-bit model has such buffers too.
Tensor in_fp32(const OptionalTensor &t) { return t ? t->to(at::kFloat).contiguous() : Tensor(); }

template <bool IsMeta>
Results balanced_route(const Tensor &logits, int64_t top_k, std::string_view score,
                       bool pre_softmax, const OptionalTensor &bias, int64_t groups,
                       int64_t top_groups, double scale, bool dense, const OptionalTensor &padding,
                       bool counts_loads, at::ArrayRef<double> coefficients, bool per_token,
                       int64_t repeats, std::string_view group_name, int64_t ranks,
                       std::string_view global_group_name, const OptionalTensor &earlier_picks,
                       const OptionalTensor &earlier_calls) {
    const Rule rule = megatrons_rule(top_k, score, pre_softmax, groups, top_groups, scale);
    const Routes routes = empty_routes(logits, bias, rule, dense, /*flat=*/true);
    check_padding(padding, logits);
    TORCH_CHECK_VALUE(coefficients.size() == TFAN_ROUTER_LOSSES, "there are ", coefficients.size(),
                      " coefficients; there must be ", TFAN_ROUTER_LOSSES);
    const auto has = [&](tfan_router_loss kind) { return coefficients[kind] != 0; };
    const bool shares_picks = has(TFAN_BATCH_BALANCE) || has(TFAN_SEQUENCE_BALANCE) ||
                              (has(TFAN_GLOBAL_BALANCE) && per_token);
    const bool has_loss = shares_picks || has(TFAN_GLOBAL_BALANCE) || has(TFAN_Z_LOSS);
    const int64_t experts = logits.sym_size(-1).guard_int(__FILE__, __LINE__);
    c10::SymInt sequences = 1;
    if (has(TFAN_SEQUENCE_BALANCE)) {
        check_dimensions("logits", logits, 3, "sequence, batch and experts");
        sequences = logits.sym_size(1).max(1);
    }
    if (has(TFAN_GLOBAL_BALANCE)) {
        check_history("earlier_picks", earlier_picks, {experts}, logits);
        check_history("earlier_calls", earlier_calls, {}, logits);
    }

    const auto floats = [&](bool is_wanted, c10::SymIntArrayRef shape) {
        return is_wanted ? at::empty_symint(shape, logits.options().dtype(at::kFloat)) : Tensor();
    };
    Tensor loss = floats(has_loss, {1}), metrics = floats(has_loss, {TFAN_ROUTER_LOSSES}),
           slopes = floats(has_loss, {sequences, TFAN_SLOPES_WIDTH(experts)}),
           picks = floats(has(TFAN_GLOBAL_BALANCE), {experts}), loads;
    if (counts_loads) loads = at::empty({experts}, logits.options().dtype(at::kLong));
    Results results{routes.weights, routes.experts, routes.map, loss,
                    metrics,        picks,          loads,      slopes};
    if (IsMeta) return results;

    const Tensor sums = floats(has_loss || counts_loads, {sequences, TFAN_SUMS_WIDTH(experts)});
    fill_routes(routes, sums, logits, bias, padding, rule);
    if (counts_loads)
        at::sum_out(loads, sums.narrow(1, TFAN_LOADS_AT(experts), experts), 0, false, at::kLong);
    if (!has_loss) return results;

    const Tensor shared_sums =
        shares_picks && ranks > 1 ? sum_over_ranks(group_name, sums.clone()) : sums;
    if (picks.defined())
        sum_over_ranks(global_group_name,
                       at::sum_out(picks, sums.narrow(1, TFAN_PICKS_AT(experts), experts), 0));
    const Tensor history = in_fp32(earlier_picks), calls = in_fp32(earlier_calls);
    tfan_balance_params p{.sequences = sums.size(0),
                          .experts = experts,
                          .top_k = top_k,
                          .sums = array_of<float>(sums),
                          .shared_sums = array_of<float>(shared_sums),
                          .ranks = ranks,
                          .global_picks = array_of<float>(picks),
                          .earlier_picks = array_of<float>(history),
                          .earlier_calls = array_of<float>(calls),
                          .coefficients = {},
                          .per_token = per_token,
                          .repeats = repeats,
                          .loss = array_of<float>(loss),
                          .metrics = array_of<float>(metrics),
                          .slopes = array_of<float>(slopes)};
    std::ranges::transform(coefficients, p.coefficients,
                           [](double value) { return static_cast<float>(value); });
    const Call call(logits);
    raise_unless_ok(tfan_balance_loss(&p, &call.device));
    return results;
}

// Only the weights and the loss pass through autograd.
struct BalancedRoute : torch::autograd::Function<BalancedRoute> {
    static variable_list forward(AutogradContext *ctx, const Tensor &,
                                 c10::function_ref<variable_list(AutogradContext *)> run) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        return run(ctx);
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        return {logits_gradient(ctx, grads[0], grads.size() > 1 ? grads[1] : Tensor()), {}};
    }
};

Results record_balanced_route(const Tensor &logits, int64_t top_k, std::string_view score,
                              bool pre_softmax, const OptionalTensor &bias, int64_t groups,
                              int64_t top_groups, double scale, bool dense,
                              const OptionalTensor &padding, bool counts_loads,
                              at::ArrayRef<double> coefficients, bool per_token, int64_t repeats,
                              std::string_view group_name, int64_t ranks,
                              std::string_view global_group_name,
                              const OptionalTensor &earlier_picks,
                              const OptionalTensor &earlier_calls) {
    Results results;
    auto &[weights, experts, map, loss, metrics, picks, loads, slopes] = results;
    const auto run = [&](AutogradContext *ctx) {
        results = Adapted<balanced_route<false>>{"turbofan::_balanced_route"}.call(
            logits, top_k, score, pre_softmax, bias, groups, top_groups, scale, dense, padding,
            counts_loads, coefficients, per_token, repeats, group_name, ranks, global_group_name,
            earlier_picks, earlier_calls);
        save_routes(ctx, logits, {weights, experts, map},
                    megatrons_rule(top_k, score, pre_softmax, groups, top_groups, scale).options,
                    padding, slopes);
        return loss.defined() ? variable_list{weights, loss} : variable_list{weights};
    };
    const variable_list recorded = BalancedRoute::apply(logits, run);
    weights = recorded[0];
    if (loss.defined()) loss = recorded[1];
    return results;
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library,
           "_balanced_route(Tensor logits, int top_k, str score, bool pre_softmax, Tensor? bias, "
           "int groups, int top_groups, float scale, bool dense, Tensor? padding, "
           "bool counts_loads, float[] coefficients, bool per_token, int repeats, str group_name, "
           "int ranks, str global_group_name, Tensor? earlier_picks, Tensor? earlier_calls) -> "
           "(Tensor? weights, Tensor? experts, Tensor? map, Tensor? loss, Tensor? metrics, "
           "Tensor? picks, Tensor? loads, Tensor? slopes)");
    implement_adapted<balanced_route<false>, balanced_route<true>>(library, "_balanced_route");
    implement_autograd<adapted<record_balanced_route>>(library, "_balanced_route");
}

} // namespace
} // namespace turbofan::router
