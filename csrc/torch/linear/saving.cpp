// What a pass leaves with autograd between its forward and its backward.
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/graph_task.h>

#include "common/registration.h"
#include "linear.h"

namespace turbofan::linear {
namespace {

// In the order in which save() and restore() name them. Compiled autograd takes no tensor here.
using SavedOptions = std::tuple<int64_t, int64_t, int64_t, int64_t, bool, bool, bool, bool, int64_t,
                                std::string, int64_t, bool>;

Recipe recipe_of(int64_t format, int64_t scaling, bool quantizes) {
    return {static_cast<tfan_format>(format), static_cast<tfan_scaling>(scaling), quantizes};
}

std::array<Tensor *, 7> tensors_of(Pass &pass) {
    return {&pass.in_force,        &pass.x_t.data, &pass.x_t.scales, &pass.weight_t.data,
            &pass.weight_t.scales, &pass.x_amax,   &pass.weight_amax};
}

std::array<OptionalTensor *, 3> tensors_of(Settings &s) {
    return {&s.seed, &s.main_grad, &s.keeper};
}

} // namespace

// The history is no saved tensor: other passes write to it in the meantime, and hooks must not swap
// it for a copy.
void save(AutogradContext *ctx, const std::string &name, Pass pass, variable_list &saved) {
    const Settings &s = pass.settings;
    ctx->saved_data[name] = SavedOptions(s.forward.format, s.forward.scaling, s.backward.format,
                                         s.backward.scaling, s.backward.quantizes, s.e5m2_gradients,
                                         s.quantized_wgrad, s.history.most_recent, s.history.margin,
                                         s.ranks.group_name, s.ranks.count, s.ranks.split_tokens);
    ctx->saved_data[name + " features"] = pass.in_features;
    if (s.history.state.defined()) ctx->saved_data[name + " history"] = s.history.state;
    if (s.history.log) ctx->saved_data[name + " log"] = *s.history.log;
    for (const Tensor *t : tensors_of(pass)) saved.push_back(*t);
    for (const OptionalTensor *t : tensors_of(pass.settings))
        saved.push_back(t->value_or(Tensor()));
}

Pass restore(AutogradContext *ctx, const std::string &name, variable_list &saved) {
    const auto tensor = [&](const char *part) {
        const auto found = ctx->saved_data.find(name + part);
        return found == ctx->saved_data.end() ? Tensor() : found->second.toTensor();
    };
    const auto [format, scaling, backward_format, backward_scaling, quantizes, e5m2,
                quantized_wgrad, most_recent, margin, group_name, ranks, split_tokens] =
        ctx->saved_data[name].to<SavedOptions>();
    Pass pass{.settings = {.forward = recipe_of(format, scaling, quantizes),
                           .backward = recipe_of(backward_format, backward_scaling, quantizes),
                           .e5m2_gradients = e5m2,
                           .quantized_wgrad = quantized_wgrad,
                           .history = {tensor(" history"), if_defined(tensor(" log")), most_recent,
                                       margin},
                           .ranks = {group_name, ranks, split_tokens}},
              .in_features = ctx->saved_data[name + " features"].toSymInt()};
    for (Tensor *t : tensors_of(pass)) *t = take_first(saved);
    for (OptionalTensor *t : tensors_of(pass.settings)) *t = if_defined(take_first(saved));
    return pass;
}

Tensor take_first(variable_list &saved) {
    Tensor first = std::move(saved.front());
    saved.erase(saved.begin());
    return first;
}

void allow_discarding(AutogradContext *ctx) {
    ctx->saved_data["is_unhooked"] = !at::SavedTensorDefaultHooks::get_hooks().has_value();
}

// With no hook, a tensor that has one other owner is autograd's alone.
bool may_discard(AutogradContext *ctx, const Tensor &saved) {
    return saved.defined() && saved.use_count() == 2 && ctx->saved_data["is_unhooked"].toBool() &&
           !torch::autograd::get_current_graph_task_keep_graph();
}

// What is left of it fits no product, so a backward that is tried again after an error raises.
void discard(AutogradContext *ctx, Tensor &saved) {
    if (may_discard(ctx, saved)) saved.set_data(at::empty({}, saved.options()));
    saved.reset();
}

} // namespace turbofan::linear
