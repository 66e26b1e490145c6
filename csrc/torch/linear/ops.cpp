// fp8_linear and mxfp4_linear: quantisers and _quantized_mm, under autograd and autocast.
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>

#include "common/second_order.h"
#include "history.h"
#include "recipes.h"

namespace turbofan {
namespace {

struct Settings {
    const Recipe *forward, *backward;
    bool e5m2_gradients = false;
    bool quantized_wgrad = true;
    OptionalTensor seed;      // rounds dy stochastically
    OptionalTensor main_grad; // takes the weight's gradient, by addition
    History history{};
};

using SavedOptions = std::tuple<std::string, bool, bool, bool, int64_t>;

// main_grad and the history are not saved tensors: other passes write to them in the meantime, and
// hooks must not swap them for copies. Compiled autograd takes no tensor inside a tuple.
void save_settings(AutogradContext *ctx, const Settings &s) {
    ctx->saved_data["options"] = SavedOptions(s.backward->name, s.e5m2_gradients, s.quantized_wgrad,
                                              s.history.most_recent, s.history.margin);
    if (s.main_grad) ctx->saved_data["main_grad"] = *s.main_grad;
    if (s.history.state.defined()) ctx->saved_data["history"] = s.history.state;
    if (s.history.log) ctx->saved_data["log"] = *s.history.log;
}

Settings saved_settings(AutogradContext *ctx, const Tensor &seed) {
    const auto tensor = [&](const char *name) {
        const auto found = ctx->saved_data.find(name);
        return found == ctx->saved_data.end() ? Tensor() : found->second.toTensor();
    };
    const auto [recipe, e5m2, quantized_wgrad, most_recent, margin] =
        ctx->saved_data["options"].to<SavedOptions>();
    return {nullptr,
            find_recipe(recipe),
            e5m2,
            quantized_wgrad,
            if_defined(seed),
            if_defined(tensor("main_grad")),
            {tensor("history"), if_defined(tensor("log")), most_recent, margin}};
}

Tensor with_leading_sizes_of(const Tensor &like, const Tensor &matrix) {
    c10::SymDimVector shape(like.sym_sizes());
    shape.back() = matrix.sym_size(1);
    return at::_unsafe_view_symint(matrix, shape);
}

// The plain copy for the forward, and the transposed one if the backward will want it.
Factors quantize_for_both(const Tensor &t, const Settings &s, Role role, bool for_backward,
                          const Tensor &in_force) {
    Rounding rounding;
    if (in_force.defined()) rounding.amax = in_force[role == Role::WEIGHT ? 1 : 0];
    const bool one_pass = s.forward == s.backward;
    Factors q = quantize(t, *s.forward, role, {true, for_backward && one_pass}, rounding);
    if (!one_pass) q.transposed = quantize(t, *s.backward, role, {false, for_backward}).transposed;
    return q;
}

struct Linear : torch::autograd::Function<Linear> {
    static Tensor forward(AutogradContext *ctx, const Tensor &x, const Tensor &weight,
                          const OptionalTensor &bias, const Settings &s, bool wants_dx,
                          bool wants_dweight) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const Tensor rows = as_matrix(x);
        const Tensor in_force = amaxes_for_forward(rows, weight, s.history);
        const Factors qx =
            quantize_for_both(rows, s, Role::INPUT, wants_dweight && s.quantized_wgrad, in_force);
        const Factors qw = quantize_for_both(weight, s, Role::WEIGHT, wants_dx, in_force);
        const Tensor y = multiply(qx.plain, qw.plain, bias, rows.sym_size(0), weight.sym_size(0),
                                  weight.sym_size(1), x.scalar_type());

        const auto if_delayed = [&](const Tensor &t) { return in_force.defined() ? t : Tensor(); };
        ctx->save_for_backward({wants_dweight && !s.quantized_wgrad ? x : qx.transposed.data,
                                qx.transposed.scale, qw.transposed.data, qw.transposed.scale,
                                s.seed.value_or(Tensor()), in_force, if_delayed(qx.amax),
                                if_delayed(qw.amax)});
        save_settings(ctx, s);
        ctx->saved_data["features"] = x.sym_size(-1);
        ctx->saved_data["has_bias"] = bias.has_value();
        return with_leading_sizes_of(x, y);
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        variable_list results = products(ctx, grads[0]);
        refuse_second_order("turbofan::_quantized_mm", results, grads);
        results.resize(6);
        if (ctx->saved_data["has_bias"].toBool() && ctx->needs_input_grad(2))
            results[2] = as_matrix(grads[0]).sum(0, false, grads[0].scalar_type());
        return results;
    }

    // dx and dweight.
    static variable_list products(AutogradContext *ctx, const Tensor &gradient) {
        const variable_list saved = ctx->get_saved_variables();
        const Settings s = saved_settings(ctx, saved[4]);
        const at::NoGradGuard no_grad;
        const Tensor &in_force = saved[5];
        const bool wants_dx = ctx->needs_input_grad(0), wants_dweight = ctx->needs_input_grad(1);
        const Tensor dy = as_matrix(gradient);
        const c10::SymInt m = dy.sym_size(0), n = dy.sym_size(1),
                          k = ctx->saved_data["features"].toSymInt();

        const Copies copies{wants_dx, wants_dweight && s.quantized_wgrad};
        const bool e5m2 = s.e5m2_gradients;
        Factors qdy;
        if (in_force.defined())
            qdy = quantize_delayed_gradient(dy, copies, e5m2, s.history, in_force, saved[6],
                                            saved[7]);
        else
            qdy = quantize(dy, *s.backward, Role::GRADIENT, copies, {.e5m2 = e5m2, .seed = s.seed});
        Factor x_t{saved[0], saved[1], s.backward->activations};
        const Factor weight_t{saved[2], saved[3], s.backward->weights};
        if (wants_dweight && !s.quantized_wgrad) {
            qdy.transposed = {dy.t(), {}, "none"};
            x_t = {as_matrix(saved[0]).t(), {}, "none"};
        }

        Tensor dx, dweight;
        if (wants_dx)
            dx = with_leading_sizes_of(
                gradient, multiply(qdy.plain, weight_t, {}, m, k, n, dy.scalar_type()));
        if (wants_dweight && s.main_grad) {
            s.main_grad->add_(
                multiply(qdy.transposed, x_t, {}, n, k, m, s.main_grad->scalar_type()));
            // The hooks that start Megatron's gradient reductions insist on a tensor.
            dweight = at::zeros_symint({n, k}, dy.options());
        } else if (wants_dweight) {
            dweight = multiply(qdy.transposed, x_t, {}, n, k, m, dy.scalar_type());
        }
        return {dx, dweight};
    }
};

Tensor linear(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
              const Settings &s) {
    check_floating("x", x, "x", x);
    check_same_dtype("weight", weight, "x", x);
    TORCH_CHECK_VALUE(x.dim() >= 1, "x is a scalar; it must be [..., in_features]");
    TORCH_CHECK_VALUE(weight.dim() == 2, "weight has shape ", weight.sym_sizes(),
                      "; it must be [out_features, in_features]");
    check_shape("weight", weight, {weight.sym_size(0), x.sym_size(-1)}, "to match x's last size");
    if (bias) {
        check_same_dtype("bias", *bias, "x", x);
        check_shape("bias", *bias, {weight.sym_size(0)}, "one for each row of weight");
    }
    if (s.main_grad) {
        check_floating("main_grad", *s.main_grad, "x", x);
        check_shape("main_grad", *s.main_grad, weight.sym_sizes(), "like weight");
    }
    return Linear::apply(x, weight, bias, s, needs_gradient(x), needs_gradient(weight));
}

// ---- Operators. The private ones add what Megatron's layers need.

Tensor fp8_layer(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                 std::string_view recipe_name, std::string_view format, bool quantized_wgrad,
                 const OptionalTensor &main_grad, const OptionalTensor &history,
                 const OptionalTensor &log, bool most_recent, int64_t margin) {
    const Recipe *recipe = find_recipe(recipe_name);
    TORCH_CHECK_VALUE(recipe != nullptr && recipe_name != "mxfp4", "recipe is '", recipe_name,
                      "'; it must be 'tensorwise', 'rowwise' or 'blockwise'");
    TORCH_CHECK_VALUE(format == "e4m3" || format == "hybrid", "format is '", format,
                      "'; it must be 'e4m3' or 'hybrid'");
    TORCH_CHECK_VALUE(!history || recipe_name == "tensorwise",
                      "a history needs recipe='tensorwise'");
    return linear(x, weight, bias,
                  {.forward = recipe,
                   .backward = recipe,
                   .e5m2_gradients = format == "hybrid",
                   .quantized_wgrad = quantized_wgrad,
                   .main_grad = main_grad,
                   .history = {history.value_or(Tensor()), log, most_recent, margin}});
}

Tensor mxfp4_layer(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                   std::string_view backward_precision, bool stochastic_rounding,
                   bool quantized_wgrad, const OptionalTensor &main_grad) {
    const bool fp8_backward = backward_precision == "fp8";
    TORCH_CHECK_VALUE(fp8_backward || backward_precision == "mxfp4", "backward_precision is '",
                      backward_precision, "'; it must be 'mxfp4' or 'fp8'");
    TORCH_CHECK_VALUE(!(fp8_backward && stochastic_rounding),
                      "stochastic_rounding is True; it needs backward_precision='mxfp4'");
    check_floating("x", x, "x", x);
    // Drawn even with no backward to come: reentrant checkpointing runs the forward both ways, and
    // the generator has to move alike.
    OptionalTensor seed;
    if (stochastic_rounding) seed = draw_rounding_seed(x);
    return linear(x, weight, bias,
                  {.forward = find_recipe("mxfp4"),
                   .backward = find_recipe(fp8_backward ? "tensorwise" : "mxfp4"),
                   .e5m2_gradients = fp8_backward,
                   .quantized_wgrad = quantized_wgrad,
                   .seed = seed,
                   .main_grad = main_grad});
}

Tensor fp8_linear(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                  std::string_view recipe, std::string_view format) {
    return fp8_layer(x, weight, bias, recipe, format, true, std::nullopt, std::nullopt,
                     std::nullopt, false, 0);
}

Tensor mxfp4_linear(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                    std::string_view backward_precision, bool stochastic_rounding) {
    return mxfp4_layer(x, weight, bias, backward_precision, stochastic_rounding, true,
                       std::nullopt);
}

template <auto Kernel, c10::DeviceType Device> struct UnderAutocast;

template <typename... Options,
          Tensor (*Kernel)(const Tensor &, const Tensor &, const OptionalTensor &, Options...),
          c10::DeviceType Device>
struct UnderAutocast<Kernel, Device> {
    static Tensor kernel(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                         Options... options) {
        using namespace at::autocast;
        const c10::impl::ExcludeDispatchKeyGuard below_autocast(
            get_autocast_dispatch_key_from_device_type(Device));
        const at::ScalarType dtype = get_autocast_dtype(Device);
        return Kernel(cached_cast(dtype, x, Device), cached_cast(dtype, weight, Device),
                      cached_cast(dtype, bias, Device), options...);
    }
};

template <auto Kernel>
void define_linear(torch::Library &library, const char *name, const char *options) {
    using OnCpu = UnderAutocast<Kernel, at::kCPU>;
    using OnGpu = UnderAutocast<Kernel, at::kCUDA>;
    define(library, c10::str(name, "(Tensor x, Tensor weight, Tensor? bias=None, *, ", options,
                             ") -> Tensor")
                        .c_str());
    library.impl(name, TORCH_FN(Kernel));
    library.impl(name, c10::DispatchKey::AutocastCPU, TORCH_FN(OnCpu::kernel));
    library.impl(name, c10::DispatchKey::AutocastCUDA, TORCH_FN(OnGpu::kernel));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define_quantize_operand(library);
    define_quantized_mm(library);
    define_history_operators(library);
    define_linear<fp8_linear>(library, "fp8_linear", "str recipe='tensorwise', str format='e4m3'");
    define_linear<mxfp4_linear>(library, "mxfp4_linear",
                                "str backward_precision='mxfp4', bool stochastic_rounding=False");
    define_linear<fp8_layer>(library, "_fp8_layer",
                             "str recipe, str format, bool quantized_wgrad, Tensor? main_grad, "
                             "Tensor? history, Tensor? log=None, bool most_recent, int margin");
    define_linear<mxfp4_layer>(library, "_mxfp4_layer",
                               "str backward_precision, bool stochastic_rounding, "
                               "bool quantized_wgrad, Tensor? main_grad");
}

} // namespace
} // namespace turbofan
