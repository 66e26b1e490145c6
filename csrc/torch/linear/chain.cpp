#include "chain.h"

#include <bitset>

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>

#include "common/vector_totals.h"

namespace turbofan::linear {
namespace {

// The function's inputs: these, and then each stage's weight and bias.
enum Input : uint8_t { X, RESIDUAL, GAIN, SHIFT, OF_LAYERS, INPUTS = OF_LAYERS + 2 * STAGES };
using Inputs = std::bitset<INPUTS>;

constexpr size_t weight_of(Stage stage) { return OF_LAYERS + 2 * stage; }
constexpr size_t bias_of(Stage stage) { return weight_of(stage) + 1; }
constexpr const char *STAGE_NAMES[STAGES] = {"projection", "first", "second"};

// `needed` is the inputs that need a gradient. All but a projection follow each one before theirs.
void set_wants(Pass &pass, Stage stage, Inputs needed) {
    pass.wants_dx = stage == PROJECTION ? needed[X] : (needed << (INPUTS - weight_of(stage))).any();
    pass.wants_dweight = needed[weight_of(stage)];
}

// With the leading sizes of `shape`.
Tensor unflattened(const Tensor &matrix, c10::SymDimVector shape) {
    shape.back() = matrix.sym_size(1);
    return at::_unsafe_view_symint(matrix, shape);
}

Tensor sum_of_rows(const Tensor &t) { return as_matrix(t).sum(0, false, t.scalar_type()); }

// What the forward leaves for the backward.
struct Trail {
    std::array<Pass, STAGES> passes{};
    Tensor stream{}, gain{};         // the norm's
    Tensor pre_activation{}, bias{}; // GLU's
};

// ---- Forward

// `source` is a tensor that the layer's input is made from.
Pass start_pass(const Chain &chain, Stage stage, Inputs needed, const Tensor &source) {
    const Layer &layer = chain.layers[stage];
    Pass pass{layer.settings};
    set_wants(pass, stage, needed);
    pass.in_force =
        amaxes_for_forward(source, layer.weight, layer.settings.history, pass.wants_dweight);
    return pass;
}

// The last layer's product, and the stream.
std::pair<Tensor, Tensor> run_forward(const Chain &chain, Inputs needed, Trail &trail) {
    auto &[projection, first, second] = trail.passes;
    Tensor stream = chain.x;
    if (chain.has(PROJECTION)) {
        const Layer &layer = chain.layers[PROJECTION];
        projection = start_pass(chain, PROJECTION, needed, chain.x);
        stream = unflattened(forward(projection, produce(chain.x, request_input(projection)),
                                     layer.weight, layer.bias),
                             c10::SymDimVector(chain.x.sym_sizes()));
    }

    first = start_pass(chain, FIRST, needed, chain.gain ? chain.residual.value_or(stream) : stream);
    if (!chain.gain) stream = chain.residual.value_or(stream);
    const auto input_of_first = [&] {
        if (!chain.gain) return produce(chain.x, request_input(first));
        auto [y, sum] = norm::produce(stream, chain.residual, chain.gain, chain.shift, chain.norm,
                                      request_input(first));
        if (chain.residual) stream = sum;
        if (first.wants_dx) std::tie(trail.stream, trail.gain) = std::tie(stream, *chain.gain);
        return y;
    };
    const auto last_product = [&](Stage stage, const Operand &x) {
        const Layer &layer = chain.layers[stage];
        return forward(trail.passes[stage], x, layer.weight, layer.bias,
                       chain.adds_stream ? OptionalTensor(as_matrix(stream)) : std::nullopt);
    };
    if (!chain.has(SECOND)) {
        const Tensor y = last_product(FIRST, input_of_first());
        return {y, stream};
    }

    const OptionalTensor &bias = chain.layers[FIRST].bias;
    const Tensor h = forward(first, input_of_first(), chain.layers[FIRST].weight, {});
    second = start_pass(chain, SECOND, needed, h);
    if (second.wants_dx)
        std::tie(trail.pre_activation, trail.bias) = std::pair(h, bias.value_or(Tensor()));
    return {last_product(SECOND, glu::produce(h, bias, chain.glu, request_input(second))), stream};
}

// ---- Backward. Each part returns the gradient of its input, or nothing if that is not needed.

struct LinearChain;

struct Backward {
    AutogradContext *ctx;
    Inputs given, needed;
    Trail trail{};
    variable_list grads = variable_list(INPUTS);
    VectorTotals norm_totals{};

    Tensor through_layer(Stage stage, const Operand &dy) {
        auto [dx, dweight] = backward(trail.passes[stage], dy);
        grads[weight_of(stage)] = std::move(dweight);
        return dx;
    }

    Tensor from_last_layer(Stage stage, const Tensor &dy) {
        const Tensor rows = as_matrix(dy);
        return through_layer(stage, produce(rows, request_gradient(trail.passes[stage], rows)));
    }

    // The operand for the first layer, whose making is the backward's peak of memory.
    Operand through_glu(Tensor dy) {
        discard(ctx, trail.passes[SECOND].x_t.data);
        auto [dh, dbias] = glu::produce_backward(
            dy, trail.pre_activation, if_defined(trail.bias), glu::Options::restore(ctx),
            request_gradient(trail.passes[FIRST], dy), needed[bias_of(FIRST)],
            may_discard(ctx, trail.pre_activation));
        grads[bias_of(FIRST)] = std::move(dbias);
        dy.reset();
        discard(ctx, trail.pre_activation);
        return dh;
    }

    Tensor through_norm(const Tensor &dy, const Tensor &dstream) {
        const bool has_projection = given[weight_of(PROJECTION)],
                   widens = trail.stream.scalar_type() != dy.scalar_type();
        Request request = has_projection ? request_gradient(trail.passes[PROJECTION], dy)
                                         : Request{.needs_original = needed[X]};
        request.needs_original |= (needed[RESIDUAL] && !widens) || needed[bias_of(PROJECTION)];
        const auto [eps, zero_centered] = ctx->saved_data["norm"].to<std::tuple<double, bool>>();
        norm::Wanted wanted{needed[GAIN], needed[RESIDUAL] && widens};
        if (needed[SHIFT]) wanted.bias_dtype = ctx->saved_data["shift_dtype"].toScalarType();
        wanted.accumulation = norm_totals.accumulation;
        wanted.totals = norm_totals.totals;
        const auto [dx, dgain, dresidual, dshift] =
            norm::produce_backward(dy, trail.stream, if_defined(dstream), trail.gain,
                                   {eps, zero_centered, given[SHIFT]}, wanted, request);
        grads[GAIN] = norm_totals ? norm_totals.zero(0) : dgain;
        grads[SHIFT] = norm_totals ? norm_totals.zero(1) : dshift;
        if (needed[RESIDUAL]) grads[RESIDUAL] = widens ? dresidual : dx.original;
        if (!has_projection) return dx.original;
        if (needed[bias_of(PROJECTION)]) grads[bias_of(PROJECTION)] = sum_of_rows(dx.original);
        const Tensor projected = through_layer(PROJECTION, dx);
        return needed[X] ? unflattened(projected, c10::SymDimVector(dy.sym_sizes())) : Tensor();
    }

    Tensor through_chain(Stage last, const Tensor &dy, const Tensor &dstream) {
        Tensor dx = from_last_layer(last, dy);
        if (last == SECOND && dx.defined()) dx = through_layer(FIRST, through_glu(std::move(dx)));
        if (!dx.defined()) return dx;
        c10::SymDimVector shape(dy.sym_sizes());
        const Ranks &ranks = trail.passes[FIRST].settings.ranks;
        if (ranks.split_tokens) shape[0] /= ranks.count;
        dx = unflattened(dx, shape);
        if (given[GAIN]) return through_norm(dx, dstream);
        return dstream.defined() && !given[RESIDUAL] ? dx.add(dstream) : dx;
    }

    // All the gradients but that of the last layer's bias.
    void run(Stage last, const Tensor &dy, const Tensor &dstream) {
        variable_list saved = ctx->get_saved_variables();
        for (Tensor *t : {&trail.stream, &trail.gain, &trail.pre_activation, &trail.bias})
            *t = take_first(saved);
        VectorTotals::Edges edges;
        if (needed[GAIN]) edges[0] = 1 + given[RESIDUAL];
        if (needed[SHIFT]) edges[1] = 2 + given[RESIDUAL];
        norm_totals = VectorTotals::find<LinearChain>(ctx, edges, {dy, dstream, trail.stream});
        const at::NoGradGuard no_grad;
        for (const Stage stage : {PROJECTION, FIRST, SECOND}) {
            if (!given[weight_of(stage)]) continue;
            trail.passes[stage] = restore(ctx, STAGE_NAMES[stage], saved);
            set_wants(trail.passes[stage], stage, needed);
        }
        if (!saved.empty())
            trail.passes[FIRST].weight_t.data =
                Stack{std::move(saved), ctx->saved_data["groups"].toInt()}.joined(dy.scalar_type());
        const Tensor dx = through_chain(last, dy, dstream);
        if (needed[X]) grads[X] = dx;
        for (const Stage stage : {PROJECTION, FIRST, SECOND}) {
            const OptionalTensor &handle = trail.passes[stage].settings.main_grad;
            Tensor &dweight = grads[weight_of(stage)];
            if (handle && dweight.defined()) dweight = placeholder(*handle, dweight);
        }
    }
};

struct LinearChain : torch::autograd::Function<LinearChain> {
    static variable_list forward(AutogradContext *ctx, const Chain &chain, Inputs given,
                                 Inputs needed, const auto &.../*inputs*/) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        Trail trail;
        const auto [product, stream] = run_forward(chain, needed, trail);
        c10::SymDimVector shape(chain.x.sym_sizes());
        const Ranks &ranks = chain.layers[FIRST].settings.ranks;
        if (ranks.split_tokens) shape[0] *= ranks.count;
        const Tensor y = unflattened(product, shape);

        QuantizedCopy &weight = trail.passes[FIRST].weight_t;
        const auto &[parts, groups] = chain.first_stack;
        const bool joins_again =
            !parts.empty() && weight.data.defined() && !weight.scales.defined();
        if (joins_again) weight.data.reset();
        variable_list saved{trail.stream, trail.gain, trail.pre_activation, trail.bias};
        for (const Stage stage : {PROJECTION, FIRST, SECOND})
            if (chain.has(stage))
                save(ctx, STAGE_NAMES[stage], std::move(trail.passes[stage]), saved);
        if (joins_again) {
            saved.insert(saved.end(), parts.begin(), parts.end());
            ctx->saved_data["groups"] = groups;
        }
        ctx->save_for_backward(std::move(saved));
        ctx->saved_data["chain"] =
            std::tuple{static_cast<int64_t>(given.to_ulong()), chain.adds_stream};
        if (chain.gain)
            ctx->saved_data["norm"] = std::tuple{chain.norm.eps, chain.norm.zero_centered};
        if (chain.shift) ctx->saved_data["shift_dtype"] = chain.shift->scalar_type();
        if (chain.has(SECOND)) {
            chain.glu.save(ctx);
            allow_discarding(ctx);
        }
        ctx->set_materialize_grads(!chain.returns_stream);
        return chain.returns_stream ? variable_list{y, stream} : variable_list{y};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &incoming) {
        const auto [bits, adds_stream] = ctx->saved_data["chain"].to<std::tuple<int64_t, bool>>();
        Backward pass{ctx, Inputs(bits), {}};
        for (size_t i = 0, edge = 0; i < INPUTS; i++)
            pass.needed[i] = pass.given[i] && ctx->needs_input_grad(edge++);
        variable_list &grads = pass.grads;
        const Tensor &dy = incoming[0];
        const Tensor dstream = adds_stream ? dy : incoming.size() > 1 ? incoming[1] : Tensor();
        if (dy.defined()) {
            const Stage last = pass.given[weight_of(SECOND)] ? SECOND : FIRST;
            pass.run(last, dy, dstream);
            refuse_second_order("turbofan::_quantized_mm", grads,
                                {dy, dstream.defined() ? dstream : dy});
            if (pass.needed[bias_of(last)]) grads[bias_of(last)] = sum_of_rows(dy);
            if (pass.needed[RESIDUAL] && !pass.given[GAIN]) grads[RESIDUAL] = dy;
        } else {
            for (const Input input : {X, RESIDUAL})
                if (pass.needed[input]) grads[input] = dstream;
        }
        grads.insert(grads.begin(), 3, Tensor()); // for the arguments that are no tensors
        return std::move(grads);
    }
};

// ---- Checks

// Returns its out_features.
c10::SymInt check_layer(const Layer &layer, const Tensor &x, const c10::SymInt &in_features) {
    const Tensor &weight = layer.weight;
    check_same_dtype("weight", weight, "x", x);
    TORCH_CHECK_VALUE(weight.dim() == 2, "weight has shape ", weight.sym_sizes(),
                      "; it must be [out_features, in_features]");
    check_shape("weight", weight, {weight.sym_size(0), in_features}, "to match x's last size");
    if (layer.bias) {
        check_same_dtype("bias", *layer.bias, "x", x);
        check_shape("bias", *layer.bias, {weight.sym_size(0)}, "one for each row of weight");
    }
    return weight.sym_size(0);
}

void check_chain(const Chain &chain) {
    const Tensor &x = chain.x;
    check_floating("x", x, "x", x);
    TORCH_CHECK_VALUE(x.dim() >= 1, "x is a scalar; it must be [..., in_features]");
    const bool splits_tokens = chain.layers[FIRST].settings.ranks.split_tokens;
    TORCH_CHECK_VALUE(
        x.dim() > 1 || !splits_tokens,
        "x is one token; under sequence parallelism it must be [tokens, ..., in_features]");
    const c10::SymInt width = chain.has(PROJECTION)
                                  ? check_layer(chain.layers[PROJECTION], x, x.sym_size(-1))
                                  : x.sym_size(-1);
    c10::SymInt features = check_layer(chain.layers[FIRST], x, width);
    if (chain.has(SECOND)) features = check_layer(chain.layers[SECOND], x, features / 2);

    const bool fits =
        (chain.gain || (!chain.shift && (!chain.residual || chain.adds_stream))) &&
        (!chain.has(PROJECTION) || (chain.gain && chain.residual && !chain.returns_stream));
    TORCH_CHECK_VALUE(fits, "a shift needs a gain, a residual needs a gain or adds_stream, and a "
                            "projection needs a residual and a gain and returns no stream");
    if (!chain.adds_stream) return;
    if (chain.residual && !chain.gain) {
        c10::SymDimVector shape(x.sym_sizes());
        shape.back() = features;
        check_shape("residual", *chain.residual, shape, "like the result that it is added to");
    } else {
        TORCH_CHECK_VALUE(holds(features.sym_eq(width)), "the result has ", features,
                          " features; it must have ", width,
                          ", like the residual that is added to it");
    }
    TORCH_CHECK_VALUE(!splits_tokens && !chain.returns_stream,
                      "a stream that is added can be neither split over ranks nor returned");
    if (chain.residual) check_same_dtype("residual", *chain.residual, "x", x);
}

} // namespace

Tensor Stack::joined(at::ScalarType dtype) const {
    std::vector<Tensor> shares;
    shares.reserve(parts.size());
    for (const Tensor &part : parts)
        shares.push_back(part.to(dtype).unflatten_symint(0, {groups, -1}));
    return at::cat(shares, 1).flatten(0, 1);
}

variable_list apply_chain(const Chain &chain) {
    check_chain(chain);
    std::array<OptionalTensor, INPUTS> inputs{chain.x, chain.residual, chain.gain, chain.shift};
    for (const Stage stage : {PROJECTION, FIRST, SECOND}) {
        inputs[weight_of(stage)] = if_defined(chain.layers[stage].weight);
        inputs[bias_of(stage)] = chain.layers[stage].bias;
    }
    Inputs given, needed;
    for (size_t i = 0; i < INPUTS; i++) {
        given[i] = inputs[i].has_value();
        needed[i] = needs_gradient(inputs[i]);
    }
    return std::apply(
        [&](const auto &...t) { return LinearChain::apply(chain, given, needed, t...); }, inputs);
}

} // namespace turbofan::linear
