// grouped_linear and moe_experts, each as one autograd function. With s for a route's weight:
//
//   h = x[tokens] gate_up^T,  a = glu(h),  y = the sum over a token's routes of s * (a down^T)
//
// The backward multiplies dy[tokens] by down, and that product's epilogue computes a again. It
// gives dh, ds as the product's dot with a, and s * a for down's gradient. So it needs only x, h
// and the routing.
#include <ATen/ops/stack.h>

#include "experts.h"
#include "permute/permute.h"

namespace turbofan::experts {
namespace {

using linear::take_first;

// One stack's part in a function, whose inputs for it are its bias and then its weights.
class StackPass {
  public:
    Pass pass;
    bool wants_dbias = false;

    // Outside the function, where autograd still records.
    StackPass(Stack stack, const Precision &precision, bool wants_dx)
        : pass{precision,
               {},
               {},
               stack.main_grad,
               precision.recipe.quantizes ? stack.keeper : std::nullopt,
               wants_dx,
               std::ranges::any_of(stack.weights,
                                   [](const Tensor &t) { return needs_gradient(t); })},
          wants_dbias(needs_gradient(stack.bias)), stack_(std::move(stack)),
          count_(static_cast<int64_t>(stack_.weights.size())), has_bias_(stack_.bias) {}

    // Takes its tensors off the front of `saved`, and moves `edge` past its inputs.
    StackPass(AutogradContext *ctx, const std::string &name, variable_list &saved, size_t &edge) {
        int64_t saved_weights = 0;
        std::tie(count_, saved_weights, has_bias_, stack_.is_list, saved_.is_transposed) =
            ctx->saved_data[name].to<SavedOptions>();
        pass.precision = Precision::unpack(ctx->saved_data["precision"].toIntVector());
        saved_.in_features = ctx->saved_data[name + " features"].toSymInt();
        for (Tensor *t : {&saved_.copy.data, &saved_.copy.scales}) *t = take_first(saved);
        for (OptionalTensor *t : {&pass.main_grad, &pass.keeper})
            *t = if_defined(take_first(saved));
        stack_.weights.assign(saved.begin(), saved.begin() + saved_weights);
        saved.erase(saved.begin(), saved.begin() + saved_weights);
        wants_dbias = has_bias_ && ctx->needs_input_grad(edge++);
        for (int64_t i = 0; i < count_; i++) pass.wants_dweight |= ctx->needs_input_grad(edge++);
    }

    [[nodiscard]] bool wants_any() const {
        return pass.wants_dx || pass.wants_dweight || wants_dbias;
    }

    Forward run_forward(const Rows &x, const Epilogue &epilogue) {
        const Tensor weight = stacked();
        Forward result = forward(pass, x, weight, stack_.bias, epilogue);
        saved_ = {result.weight_t, weight.sym_size(2), is_transposed(weight)};
        return result;
    }

    void save(AutogradContext *ctx, const std::string &name, variable_list &saved) const {
        const int64_t saved_weights = pass.wants_dx && !saved_.copy.data.defined() ? count_ : 0;
        ctx->saved_data[name] =
            SavedOptions(count_, saved_weights, has_bias_, stack_.is_list, saved_.is_transposed);
        ctx->saved_data["precision"] = pass.precision.packed();
        ctx->saved_data[name + " features"] = saved_.in_features;
        saved.insert(saved.end(),
                     {saved_.copy.data, saved_.copy.scales, pass.main_grad.value_or(Tensor()),
                      pass.keeper.value_or(Tensor())});
        saved.insert(saved.end(), stack_.weights.begin(), stack_.weights.begin() + saved_weights);
    }

    // Returns dx and drow_weights, and keeps dweight for append_gradients().
    std::pair<Rows, Tensor> run_backward(AutogradContext *ctx, const Rows &dy, const Rows &x,
                                         at::ScalarType dtype, const GatedInput *gated = nullptr) {
        if (!pass.wants_dx && !pass.wants_dweight) return {};
        SavedWeight weight = std::exchange(saved_, {});
        if (pass.wants_dx && !stack_.weights.empty()) weight.copy.data = stacked();
        Backward result = backward(pass, dy, x, weight, dtype, gated);
        if (weight.copy.scales.defined()) linear::discard(ctx, weight.copy.data);
        dweight_ = std::move(result.dweight);
        return {std::move(result.dx), std::move(result.drow_weights)};
    }

    void append_gradients(variable_list &grads, const Tensor &dbias) const {
        grads.push_back(dbias);
        variable_list own(count_);
        if (pass.wants_dweight && stack_.is_list)
            own = dweight_.unbind();
        else if (pass.wants_dweight)
            own[0] =
                pass.main_grad ? linear::placeholder(*pass.main_grad, dweight_, true) : dweight_;
        grads.insert(grads.end(), own.begin(), own.end());
    }

  private:
    using SavedOptions = std::tuple<int64_t, int64_t, bool, bool, bool>;

    Stack stack_;
    int64_t count_ = 0;
    bool has_bias_ = false;
    SavedWeight saved_;
    Tensor dweight_;

    // A list is stacked in each pass, so that no copy of it is saved.
    [[nodiscard]] Tensor stacked() const {
        return stack_.is_list ? at::stack(stack_.weights) : stack_.weights[0];
    }
};

Tensor only_if(bool is_needed, const Tensor &t) { return is_needed ? t : Tensor(); }

// ---- grouped_linear

struct GroupedLinear : torch::autograd::Function<GroupedLinear> {
    static Tensor forward(AutogradContext *ctx, StackPass *layer, const Tensor &group_sizes,
                          const Tensor &x, const OptionalTensor &, at::TensorList) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        Pass &pass = layer->pass;
        pass.offsets = permute::group_offsets(group_sizes, x.sym_size(0));
        Tensor y = layer->run_forward({x.sym_size(1), x}, {.zeros_rest = true}).y.values;
        variable_list saved{only_if(pass.wants_dweight, x), pass.offsets};
        layer->save(ctx, "layer", saved);
        ctx->save_for_backward(std::move(saved));
        linear::allow_discarding(ctx);
        return y;
    }

    static variable_list gradients(AutogradContext *ctx, const Tensor &dy) {
        const at::NoGradGuard no_grad;
        variable_list saved = ctx->get_saved_variables();
        const Tensor x = take_first(saved), offsets = take_first(saved);
        size_t edge = 2;
        StackPass layer(ctx, "layer", saved, edge);
        layer.pass.offsets = offsets;
        layer.pass.rows = dy.sym_size(0);
        layer.pass.wants_dx = ctx->needs_input_grad(1);
        const at::ScalarType dtype = dy.scalar_type();
        const Rows dx = layer.run_backward(ctx, {dy.sym_size(1), dy}, {.values = x}, dtype).first;
        variable_list grads{{}, {}, dx.values};
        layer.append_gradients(
            grads, layer.wants_dbias ? permute::group_sums(dy, offsets, {}, {}, dtype) : Tensor());
        return grads;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &incoming) {
        variable_list grads = gradients(ctx, incoming[0]);
        refuse_second_order("turbofan::grouped_linear", grads, incoming);
        return grads;
    }
};

// ---- moe_experts

struct Mlp {
    StackPass gate_up, down;
    glu::Options glu;
    bool wants_dweights;
};

// The forms of dh that gate_up's backward reads.
GatedInput request_dh(const StackPass &gate_up) {
    const Pass &pass = gate_up.pass;
    const bool plain = pass.wants_dx && pass.precision.recipe.quantizes,
               transposed = pass.wants_dweight && pass.precision.quantized_wgrad;
    return {.wants_dh =
                gate_up.wants_dbias || pass.wants_dx != plain || pass.wants_dweight != transposed,
            .wants_plain_dh = plain,
            .wants_transposed_dh = transposed};
}

struct MoeExperts : torch::autograd::Function<MoeExperts> {
    static Tensor forward(AutogradContext *ctx, Mlp *mlp, const Tensor &x, const Tensor &experts,
                          const Tensor &weights, const OptionalTensor &, at::TensorList gate_ups,
                          const OptionalTensor &down_bias, at::TensorList) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        auto &[gate_up, down, glu, wants_dweights] = *mlp;
        const c10::SymInt count =
            gate_ups[0].dim() == 3 ? gate_ups[0].sym_size(0) : c10::SymInt(std::ssize(gate_ups));
        const permute::Routes routes =
            permute::sort_routes(experts, only_if(down.wants_any(), weights), count);
        gate_up.pass.offsets = down.pass.offsets = routes.offsets;
        Forward gated = gate_up.run_forward(
            {x.sym_size(1), x, {}, routes.tokens},
            {&glu, /*returns_h=*/down.pass.wants_dx || down.pass.wants_dweight});
        const Tensor rows = down.run_forward(std::exchange(gated.y, {}), {}).y.values;

        const bool bias_counts = wants_dweights && down_bias;
        variable_list saved{only_if(gate_up.pass.wants_dweight, x),
                            gated.h,
                            routes.offsets,
                            routes.tokens,
                            routes.places,
                            routes.weights,
                            only_if(bias_counts, experts),
                            bias_counts ? *down_bias : Tensor()};
        gate_up.save(ctx, "gate_up", saved);
        down.save(ctx, "down", saved);
        ctx->save_for_backward(std::move(saved));
        glu.save(ctx);
        linear::allow_discarding(ctx);
        return permute::combine(rows, routes.places, weights);
    }

    static variable_list gradients(AutogradContext *ctx, const Tensor &dy) {
        const at::NoGradGuard no_grad;
        variable_list saved = ctx->get_saved_variables();
        Tensor x, h, offsets, tokens, places, row_weights, experts, down_bias;
        for (Tensor *t : {&x, &h, &offsets, &tokens, &places, &row_weights, &experts, &down_bias})
            *t = take_first(saved);
        size_t edge = 3;
        StackPass gate_up(ctx, "gate_up", saved, edge), down(ctx, "down", saved, edge);
        const bool wants_dweights = ctx->needs_input_grad(2);
        gate_up.pass.wants_dx = ctx->needs_input_grad(0);
        down.pass.wants_dx = gate_up.wants_any() || wants_dweights;
        gate_up.pass.offsets = down.pass.offsets = offsets;
        gate_up.pass.rows = down.pass.rows = tokens.sym_size(0);
        const at::ScalarType dtype = dy.scalar_type();

        GatedInput gated = request_dh(gate_up);
        gated.glu = glu::Options::restore(ctx);
        gated.row_weights = row_weights;
        gated.wants_drow_weights = wants_dweights;
        auto [dh, drow_weights] =
            down.run_backward(ctx, {dy.sym_size(1), dy, {}, tokens}, {.values = h}, dtype, &gated);
        linear::discard(ctx, h);
        const Tensor dgate_up_bias =
            gate_up.wants_dbias ? permute::group_sums(dh.values, offsets, {}, {}, dtype) : Tensor();
        Tensor rows =
            gate_up.run_backward(ctx, std::exchange(dh, {}), {.values = x, .tokens = tokens}, dtype)
                .first.values;

        Tensor dx, dweights;
        if (rows.defined() || wants_dweights)
            std::tie(dx, dweights) = permute::unsort(rows, drow_weights, places);
        rows.reset();
        if (wants_dweights && down_bias.defined())
            dweights = dweights.add(permute::row_dots(dy, down_bias, experts));
        variable_list grads{{}, dx, {}, dweights};
        gate_up.append_gradients(grads, dgate_up_bias);
        down.append_gradients(
            grads, down.wants_dbias ? permute::group_sums(dy, offsets, tokens, row_weights, dtype)
                                    : Tensor());
        return grads;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &incoming) {
        variable_list grads = gradients(ctx, incoming[0]);
        refuse_second_order("turbofan::moe_experts", grads, incoming);
        return grads;
    }
};

} // namespace

Tensor apply_grouped_linear(const Tensor &x, const Tensor &group_sizes, const Stack &stack,
                            const Precision &precision) {
    StackPass layer(stack, precision, needs_gradient(x));
    return GroupedLinear::apply(&layer, group_sizes, x, stack.bias, at::TensorList(stack.weights));
}

Tensor apply_experts(const Tensor &x, const Tensor &experts, const Tensor &weights,
                     const Stack &gate_up, const Stack &down, const glu::Options &glu,
                     const Precision &precision) {
    const StackPass first(gate_up, precision, needs_gradient(x));
    const bool wants_dweights = needs_gradient(weights);
    Mlp mlp{first, {down, precision, first.wants_any() || wants_dweights}, glu, wants_dweights};
    return MoeExperts::apply(&mlp, x, experts, weights, gate_up.bias,
                             at::TensorList(gate_up.weights), down.bias,
                             at::TensorList(down.weights));
}

} // namespace turbofan::experts
