// fp8_linear and mxfp4_linear: a layer's passes under autograd and autocast.
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>

#include "common/registration.h"
#include "linear.h"
#include "quantize/quantize.h"

namespace turbofan::linear {
namespace {

Tensor with_leading_sizes_of(const Tensor &like, const Tensor &matrix) {
    c10::SymDimVector shape(like.sym_sizes());
    shape.back() = matrix.sym_size(1);
    return at::_unsafe_view_symint(matrix, shape);
}

struct Linear : torch::autograd::Function<Linear> {
    static Tensor forward(AutogradContext *ctx, const Tensor &x, const Tensor &weight,
                          const OptionalTensor &bias, const Settings &s, bool wants_dx,
                          bool wants_dweight) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const Tensor rows = as_matrix(x);
        Pass pass{s, wants_dx, wants_dweight,
                  amaxes_for_forward(rows, weight, s.history, wants_dweight)};
        Operand input = quantize_operand(pass, Role::INPUT, rows);
        // x is saved as it came, so that autograd sees any later edit.
        if (!s.quantized_wgrad) input.original = x;
        const Tensor y = linear::forward(pass, input, weight, bias);
        ctx->save_for_backward(save(ctx, pass));
        ctx->saved_data["has_bias"] = bias.has_value();
        return with_leading_sizes_of(x, y);
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const auto [wants_dx, wants_dweight, wants_dbias] =
            needs_input_grads(ctx, {true, true, ctx->saved_data["has_bias"].toBool()});
        const Pass pass = restore(ctx, ctx->get_saved_variables(), wants_dx, wants_dweight);
        variable_list results = products(pass, grads[0]);
        refuse_second_order("turbofan::_quantized_mm", results, grads);
        results.resize(6);
        if (wants_dbias) results[2] = as_matrix(grads[0]).sum(0, false, grads[0].scalar_type());
        return results;
    }

    static variable_list products(const Pass &pass, const Tensor &dy) {
        const at::NoGradGuard no_grad;
        const auto [dx, dweight] =
            linear::backward(pass, quantize_operand(pass, Role::GRADIENT, as_matrix(dy)));
        return {dx.defined() ? with_leading_sizes_of(dy, dx) : dx, dweight};
    }
};

Tensor apply_layer(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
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
    // All but "blockwise_2d", which is how "blockwise" scales the weight.
    const Recipe recipe{TFAN_E4M3,
                        parse_choice("recipe", recipe_name, c10::ArrayRef(FP8_RECIPES, 3))};
    const bool is_hybrid =
        parse_choice<bool>("format", format, {{"e4m3", false}, {"hybrid", true}});
    TORCH_CHECK_VALUE(!history || recipe.scaling == TFAN_PER_TENSOR,
                      "a history needs recipe='tensorwise'");
    return apply_layer(x, weight, bias,
                       {.forward = recipe,
                        .backward = recipe,
                        .e5m2_gradients = is_hybrid,
                        .quantized_wgrad = quantized_wgrad,
                        .main_grad = main_grad,
                        .history = {history.value_or(Tensor()), log, most_recent, margin}});
}

Tensor mxfp4_layer(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                   std::string_view backward_precision, bool stochastic_rounding,
                   bool quantized_wgrad, const OptionalTensor &main_grad) {
    constexpr Recipe MXFP4{TFAN_E2M1, TFAN_PER_BLOCK}, TENSORWISE{TFAN_E4M3, TFAN_PER_TENSOR};
    const bool fp8_backward = parse_choice<bool>("backward_precision", backward_precision,
                                                 {{"mxfp4", false}, {"fp8", true}});
    TORCH_CHECK_VALUE(!(fp8_backward && stochastic_rounding),
                      "stochastic_rounding is True; it needs backward_precision='mxfp4'");
    check_floating("x", x, "x", x);
    // Drawn even with no backward to come: reentrant checkpointing runs the forward both ways, and
    // the generator has to move alike.
    OptionalTensor seed;
    if (stochastic_rounding) seed = quantize::draw_rounding_seed(x);
    return apply_layer(x, weight, bias,
                       {.forward = MXFP4,
                        .backward = fp8_backward ? TENSORWISE : MXFP4,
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
} // namespace turbofan::linear
