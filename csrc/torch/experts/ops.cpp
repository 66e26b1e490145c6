// The operators of grouped layers, which parse and check a call.
#include "common/autocast.h"
#include "experts.h"

namespace turbofan::experts {
namespace {

using OptionalName = std::optional<std::string_view>;

Precision parse_precision(OptionalName recipe, std::string_view format, bool quantized_wgrad) {
    const linear::Settings s = linear::fp8_settings(recipe.value_or("tensorwise"), format);
    if (recipe) return {s.forward, s.e5m2_gradients, quantized_wgrad};
    return {};
}

Precision parse_precision(OptionalName recipe, std::string_view format) {
    const Precision precision = parse_precision(recipe, format, true);
    TORCH_CHECK_VALUE(recipe || format == "e4m3", "format is '", format, "'; it needs a recipe");
    return precision;
}

// A symbolic size is left to the real kernels, so that no graph gets a guard.
void check_sizes(const char *name, const Tensor &t) {
    for (const c10::SymInt &size : t.sym_sizes())
        TORCH_CHECK_VALUE(size.maybe_as_int().value_or(0) <= 1 << 30, name, " has shape ",
                          t.sym_sizes(), "; no size may be over 2^30");
}

void check_input(const Tensor &x, const char *dimensions) {
    check_floating("x", x, "x", x);
    check_dimensions("x", x, 2, dimensions);
    check_sizes("x", x);
}

// Returns its sizes, which the caller checks against the other tensors'.
c10::SymDimVector check_stack(const char *name, const char *bias_name, const Stack &stack,
                              const Tensor &x, const char *dimensions) {
    const Tensor &first = stack.weights[0];
    for (const Tensor &weight : stack.weights) {
        check_same_dtype(name, weight, "x", x);
        check_shape(name, weight, first.sym_sizes(), "like the first of its list");
    }
    if (!stack.is_list) check_dimensions(name, first, 3, dimensions);
    check_sizes(name, first);
    c10::SymDimVector sizes(first.sym_sizes());
    if (stack.is_list) sizes.insert(sizes.begin(), std::ssize(stack.weights));
    const int64_t count = sizes[0].maybe_as_int().value_or(1);
    TORCH_CHECK_VALUE(count >= 1 && count <= TFAN_MAX_GROUPS, name, " has ", count,
                      " matrices; it must have from 1 to ", TFAN_MAX_GROUPS);
    if (stack.bias) {
        check_same_dtype(bias_name, *stack.bias, "x", x);
        check_shape(bias_name, *stack.bias, {sizes[0], sizes[1]}, "one for each row of its weight");
    }
    return sizes;
}

void check_stack_sizes(const char *name, c10::SymIntArrayRef sizes, c10::SymIntArrayRef expected,
                       const char *reason) {
    const auto is_same = [](const auto &a, const auto &b) { return holds(a.sym_eq(b)); };
    TORCH_CHECK_VALUE(std::ranges::equal(sizes, expected, is_same), name, " has shape ", sizes,
                      "; it must have ", expected, ", ", reason);
}

// Empty weights leave nothing to quantise, yet FP8's scales and bands would grow with other sizes.
Precision precision_for(c10::SymIntArrayRef sizes, const Precision &asked) {
    const auto is_zero = [](const c10::SymInt &size) { return size.maybe_as_int() == 0; };
    return std::ranges::any_of(sizes, is_zero) ? Precision{} : asked;
}

Tensor checked_grouped_linear(const Tensor &x, const Tensor &group_sizes, const Stack &stack,
                              const Precision &precision) {
    check_input(x, "[rows, k]");
    const c10::SymDimVector sizes = check_stack("weight", "bias", stack, x, "[groups, n, k]");
    check_stack_sizes("weight", sizes, {sizes[0], sizes[1], x.sym_size(1)}, "to match x");
    check_on_device("group_sizes", group_sizes, "x", x);
    check_shape("group_sizes", group_sizes, sizes[0], "one for each matrix of weight");
    return apply_grouped_linear(x, group_sizes, stack, precision_for(sizes, precision));
}

Tensor checked_experts(const Tensor &x, const Tensor &experts, const Tensor &weights,
                       const Stack &gate_up, const Stack &down, const glu::Options &glu,
                       const Precision &precision) {
    check_input(x, "[tokens, d]");
    check_on_device("experts", experts, "x", x);
    check_dimensions("experts", experts, 2, "[tokens, top_k]");
    check_shape("experts", experts, {x.sym_size(0), experts.sym_size(1)}, "a row for each of x's");
    check_floating("weights", weights, "x", x);
    check_shape("weights", weights, experts.sym_sizes(), "like experts");
    const c10::SymDimVector first =
                                check_stack("gate_up", "gate_up_bias", gate_up, x, "[E, 2 * n, d]"),
                            second = check_stack("down", "down_bias", down, x, "[E, d, n]");
    const c10::SymInt &count = first[0], &n = second[2], d = x.sym_size(1);
    check_stack_sizes("gate_up", first, {count, 2 * n, d}, "to match x and down");
    check_stack_sizes("down", second, {count, d, n}, "to match x and gate_up");
    return apply_experts(x, experts, weights, gate_up, down, glu, precision_for(first, precision));
}

Tensor grouped_linear(const Tensor &x, const Tensor &weight, const Tensor &group_sizes,
                      const OptionalTensor &bias, OptionalName recipe, std::string_view format) {
    return checked_grouped_linear(x, group_sizes, {{weight}, bias},
                                  parse_precision(recipe, format));
}

Tensor moe_experts(const Tensor &x, const Tensor &experts, const Tensor &weights,
                   const Tensor &gate_up, const Tensor &down, const OptionalTensor &gate_up_bias,
                   const OptionalTensor &down_bias, OptionalName recipe, std::string_view format,
                   std::string_view activation, double alpha, std::optional<double> limit,
                   double offset) {
    return checked_experts(x, experts, weights, {{gate_up}, gate_up_bias}, {{down}, down_bias},
                           glu::Options::parse(activation, alpha, limit, offset),
                           parse_precision(recipe, format));
}

// ---- The forms with handles, as ops/_experts/stacks.py calls them

Stack stack_of(at::TensorList weights, const OptionalTensor &bias, const OptionalTensor &main_grad,
               const OptionalTensor &keeper) {
    const bool is_list = !weights.empty() && weights[0].dim() == 2;
    TORCH_CHECK_VALUE(is_list ? !main_grad && !keeper : weights.size() == 1,
                      "a weight must be one stack, or a list of matrices without handles");
    return {weights.vec(), bias, main_grad, keeper, is_list};
}

Tensor run_grouped(const Tensor &x, const Tensor &group_sizes, at::TensorList weight,
                   const OptionalTensor &bias, const OptionalTensor &main_grad,
                   const OptionalTensor &keeper, OptionalName recipe, std::string_view format,
                   bool quantized_wgrad) {
    return checked_grouped_linear(x, group_sizes, stack_of(weight, bias, main_grad, keeper),
                                  parse_precision(recipe, format, quantized_wgrad));
}

Tensor run_experts(const Tensor &x, const Tensor &experts, const Tensor &weights,
                   at::TensorList gate_up, const OptionalTensor &gate_up_bias,
                   const OptionalTensor &gate_up_main_grad, const OptionalTensor &gate_up_keeper,
                   at::TensorList down, const OptionalTensor &down_bias,
                   const OptionalTensor &down_main_grad, const OptionalTensor &down_keeper,
                   std::string_view activation, double alpha, std::optional<double> limit,
                   double offset, OptionalName recipe, std::string_view format,
                   bool quantized_wgrad) {
    return checked_experts(x, experts, weights,
                           stack_of(gate_up, gate_up_bias, gate_up_main_grad, gate_up_keeper),
                           stack_of(down, down_bias, down_main_grad, down_keeper),
                           glu::Options::parse(activation, alpha, limit, offset),
                           parse_precision(recipe, format, quantized_wgrad));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library,
           "grouped_linear(Tensor x, Tensor weight, Tensor group_sizes, Tensor? bias=None, "
           "*, str? recipe=None, str format='e4m3') -> Tensor");
    implement_with_autocast<grouped_linear>(library, "grouped_linear");
    define(library,
           "moe_experts(Tensor x, Tensor experts, Tensor weights, Tensor gate_up, Tensor down, "
           "Tensor? gate_up_bias=None, Tensor? down_bias=None, *, str? recipe=None, "
           "str format='e4m3', str activation='silu', float alpha=1.0, float? limit=None, "
           "float offset=0.0) -> Tensor");
    implement_with_autocast<moe_experts, /*weights*/ 2>(library, "moe_experts");

    define(library, "_run_grouped(Tensor x, Tensor group_sizes, Tensor[] weight, Tensor? bias, "
                    "Tensor? main_grad, Tensor? keeper, str? recipe, str format, "
                    "bool quantized_wgrad) -> Tensor");
    library.impl("_run_grouped", TORCH_FN(run_grouped));
    define(library,
           "_run_experts(Tensor x, Tensor experts, Tensor weights, Tensor[] gate_up, "
           "Tensor? gate_up_bias, Tensor? gate_up_main_grad, Tensor? gate_up_keeper, "
           "Tensor[] down, Tensor? down_bias, Tensor? down_main_grad, Tensor? down_keeper, "
           "str activation, float alpha, float? limit, float offset, str? recipe, str format, "
           "bool quantized_wgrad) -> Tensor");
    library.impl("_run_experts", TORCH_FN(run_experts));
}

} // namespace
} // namespace turbofan::experts
