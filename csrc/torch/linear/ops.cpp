// The operators of the linear layers, which parse their recipes and apply a chain.
#include "chain.h"
#include "common/autocast.h"
#include "common/registration.h"
#include "quantize/quantize.h"

namespace turbofan::linear {
namespace {

Settings mxfp4_settings(const Tensor &x, std::string_view backward_precision,
                        bool stochastic_rounding) {
    constexpr Recipe MXFP4{TFAN_E2M1, TFAN_PER_BLOCK}, TENSORWISE{TFAN_E4M3, TFAN_PER_TENSOR};
    const bool fp8_backward = parse_choice<bool>("backward_precision", backward_precision,
                                                 {{"mxfp4", false}, {"fp8", true}});
    TORCH_CHECK_VALUE(!(fp8_backward && stochastic_rounding),
                      "stochastic_rounding is True; it needs backward_precision='mxfp4'");
    check_floating("x", x, "x", x);
    Settings s{MXFP4, fp8_backward ? TENSORWISE : MXFP4, fp8_backward};
    // Drawn even with no backward to come: reentrant checkpointing runs the forward both ways, and
    // the generator has to move alike.
    if (stochastic_rounding) s.seed = quantize::draw_rounding_seed(x);
    return s;
}

Tensor lone_layer(const Tensor &x, const Layer &layer) {
    Chain chain{x};
    chain.layers[FIRST] = layer;
    return apply_chain(chain)[0];
}

Tensor fp8_linear(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                  std::string_view recipe, std::string_view format) {
    return lone_layer(x, {weight, bias, fp8_settings(recipe, format)});
}

Tensor mxfp4_linear(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                    std::string_view backward_precision, bool stochastic_rounding) {
    return lone_layer(x,
                      {weight, bias, mxfp4_settings(x, backward_precision, stochastic_rounding)});
}

// ---- _linear_chain. Each layer has a run of each list, as ops/_linear/chain.py lays them out.

constexpr size_t TENSORS = 6, NAMES = 2, OPTIONS = 4;

Layer unpack_layer(const Tensor &x, const OptionalTensor *tensors, const std::string *names,
                   const int64_t *options) {
    constexpr Recipe UNQUANTIZED{.quantizes = false};
    Settings s = names[0] == "none"    ? Settings{UNQUANTIZED, UNQUANTIZED}
                 : names[0] == "mxfp4" ? mxfp4_settings(x, names[1], options[0] != 0)
                                       : fp8_settings(names[0], names[1]);
    s.quantized_wgrad = s.backward.quantizes && options[1] != 0;
    s.main_grad = tensors[2];
    s.keeper = s.forward.quantizes ? tensors[3] : std::nullopt;
    s.history = {tensors[4].value_or(Tensor()), tensors[5], options[2] != 0, options[3]};
    TORCH_CHECK_VALUE(!tensors[4] || names[0] == "tensorwise",
                      "a history needs recipe='tensorwise'");
    const Tensor weight = tensors[0].value_or(Tensor());
    check_on_device("weight", weight, "x", x);
    return {weight, tensors[1], std::move(s)};
}

// One layer is the first, two have GLU between them, and three begin with the projection.
std::vector<Tensor> linear_chain(const Tensor &x, const OptionalTensor &residual,
                                 const c10::List<OptionalTensor> &tensor_list,
                                 const std::vector<std::string> &recipes, at::IntArrayRef options,
                                 const OptionalTensor &gain, const OptionalTensor &shift,
                                 double eps, bool zero_centered, std::string_view activation,
                                 double alpha, std::optional<double> limit, double offset,
                                 bool adds_stream, bool returns_stream, std::string_view group_name,
                                 int64_t world_size, bool split_tokens, at::TensorList parts,
                                 int64_t groups) {
    const std::vector<OptionalTensor> tensors = tensor_list.vec();
    const size_t count = recipes.size() / NAMES;
    TORCH_CHECK_VALUE(count >= 1 && count <= STAGES && tensors.size() == count * TENSORS &&
                          options.size() == count * OPTIONS,
                      "tensors, recipes and options must describe the same 1 to 3 layers");
    Chain chain{.x = x,
                .residual = residual,
                .gain = gain,
                .shift = shift,
                .norm = {eps, zero_centered, shift.has_value()},
                .glu = glu::Options::parse(activation, alpha, limit, offset),
                .adds_stream = adds_stream,
                .returns_stream = returns_stream,
                .first_stack = {parts.vec(), groups}};
    for (size_t i = 0; i < count; i++)
        chain.layers[count == STAGES ? i : FIRST + i] =
            unpack_layer(x, &tensors[i * TENSORS], &recipes[i * NAMES], &options[i * OPTIONS]);
    chain.layers[FIRST].settings.ranks = {std::string(group_name), world_size, split_tokens};
    return apply_chain(chain);
}

Tensor join_stack(at::TensorList parts, int64_t groups, at::ScalarType dtype) {
    return Stack{parts.vec(), groups}.joined(dtype);
}

template <auto Kernel>
void define_linear(torch::Library &library, const char *name, const char *options) {
    define(library, c10::str(name, "(Tensor x, Tensor weight, Tensor? bias=None, *, ", options,
                             ") -> Tensor")
                        .c_str());
    implement_with_autocast<Kernel>(library, name);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define_linear<fp8_linear>(library, "fp8_linear", "str recipe='tensorwise', str format='e4m3'");
    define_linear<mxfp4_linear>(library, "mxfp4_linear",
                                "str backward_precision='mxfp4', bool stochastic_rounding=False");
    define(library, "_linear_chain(Tensor x, Tensor? residual, Tensor?[] tensors, str[] recipes, "
                    "int[] options, Tensor? gain, Tensor? shift, float eps, bool zero_centered, "
                    "str activation, float alpha, float? limit, float offset, bool adds_stream, "
                    "bool returns_stream, str group_name, int world_size, bool split_tokens, "
                    "Tensor[] parts, int groups) -> Tensor[]");
    library.impl("_linear_chain", TORCH_FN(linear_chain));
    define(library, "_join_stack(Tensor[] parts, int groups, ScalarType dtype) -> Tensor");
    library.impl("_join_stack", TORCH_FN(join_stack));
}

} // namespace
} // namespace turbofan::linear
