// What each recipe asks of the operands, and the forward and backward passes over them.
#include "common/registration.h"
#include "linear.h"
#include "quantize/quantize.h"

namespace turbofan::linear {
namespace {

// As _quantize, but a derivative through it raises, since an operand is no constant.
template <bool IsMeta>
QuantizedResults operand_kernel(const Tensor &t, at::IntArrayRef layout, const OptionalTensor &amax,
                                const OptionalTensor &seed) {
    const Rounding rounding{amax, seed};
    const Quantized q = quantize::empty_for(t, QuantizedLayout::unpack(layout), rounding);
    if (!IsMeta) quantize::write(q.params(), t, rounding);
    return q.results();
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_quantize_operand(Tensor t, int[] layout, Tensor? amax, Tensor? seed) "
                    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
    implement_adapted<operand_kernel<false>, operand_kernel<true>>(library, "_quantize_operand");
    refuse_double_backward(library, "_quantize_operand");
}

// Whether the backward multiplies by the operand's transpose.
bool uses_transpose(const Pass &pass, Role role) {
    return role == Role::WEIGHT ? pass.wants_dx : pass.wants_dweight;
}

// Whether the forward saves x or the weight as it came, and no quantised copy.
bool saves_original(const Pass &pass, Role role) {
    const Settings &s = pass.settings;
    return role == Role::WEIGHT ? !s.backward.quantizes || s.keeper
                                : !s.quantized_wgrad || s.ranks.split_tokens;
}

// For x or the weight, in the forward's product.
Request request_factor(const Pass &pass, Role role) {
    const Settings &s = pass.settings;
    const bool saves = uses_transpose(pass, role),
               in_one_pass = !saves_original(pass, role) && s.forward == s.backward;
    Request wanted{layout_of(s.forward, role, true, saves && in_one_pass),
                   {},
                   !s.forward.quantizes || (saves && !in_one_pass)};
    if (pass.in_force.defined()) wanted.rounding.amax = pass.in_force[role == Role::WEIGHT ? 1 : 0];
    return wanted;
}

QuantizedLayout transposed_layout(const Pass &pass, Role role) {
    return layout_of(pass.settings.backward, role, false, true);
}

// The transposed copy alone, of an x or a weight whose plain copy was made apart.
Quantized transposed_copy(const Pass &pass, Role role, const Tensor &t) {
    return produce(t, {transposed_layout(pass, role), request_factor(pass, role).rounding})
        .quantized;
}

QuantizedCopy copy_for_backward(const Pass &pass, Role role, const Operand &operand) {
    if (!uses_transpose(pass, role)) return {};
    if (saves_original(pass, role)) return {operand.original};
    if (pass.settings.forward == pass.settings.backward) return operand.quantized.transposed;
    return transposed_copy(pass, role, operand.original).transposed;
}

Quantized saved_transpose(const Pass &pass, Role role, const QuantizedCopy &copy) {
    if (!copy.scales.defined()) return unquantized(copy.data.t());
    return Quantized{.layout = transposed_layout(pass, role), .transposed = copy}.t();
}

Quantized factor_of(const Operand &operand) {
    return operand.quantized.layout.plain.is_wanted() ? operand.quantized
                                                      : unquantized(as_matrix(operand.original));
}

Tensor input_gradient(const Pass &pass, const Operand &dy) {
    if (pass.settings.keeper)
        return std::get<0>(multiply_by_kept_weight(pass, *pass.settings.keeper, Role::GRADIENT, dy,
                                                   pass.weight_t.data));
    return multiply(factor_of(dy), saved_transpose(pass, Role::WEIGHT, pass.weight_t), {}, dy.rows,
                    pass.in_features, dy.cols, dy.dtype);
}

// `x` is what the forward saved, for all the tokens.
Tensor weight_gradient(const Pass &pass, const Operand &dy, const QuantizedCopy &x) {
    const Settings &s = pass.settings;
    const Quantized dy_t =
        s.quantized_wgrad ? dy.quantized.t() : unquantized(as_matrix(dy.original).t());
    const Quantized x_t = s.quantized_wgrad && !x.scales.defined()
                              ? transposed_copy(pass, Role::INPUT, x.data).t()
                              : saved_transpose(pass, Role::INPUT, x);
    const c10::SymInt &m = dy.rows, &n = dy.cols, &k = pass.in_features;
    return s.main_grad ? add_to_main_grad(*s.main_grad, dy_t, x_t, n, k, m, dy.dtype)
                       : multiply(dy_t, x_t, {}, n, k, m, dy.dtype);
}

} // namespace

Settings fp8_settings(std::string_view recipe_name, std::string_view format) {
    // All but "blockwise_2d", which is how "blockwise" scales the weight.
    const Recipe recipe{TFAN_E4M3,
                        parse_choice("recipe", recipe_name, c10::ArrayRef(FP8_RECIPES, 3))};
    return {recipe, recipe,
            parse_choice<bool>("format", format, {{"e4m3", false}, {"hybrid", true}})};
}

QuantizedLayout layout_of(Recipe recipe, Role role, bool plain, bool transposed, bool e5m2) {
    if (!recipe.quantizes) return {};
    const bool is_mx = recipe.format == TFAN_E2M1, in_blocks = recipe.scaling == TFAN_PER_BLOCK;
    const CopyLayout padding{is_mx ? 32 : 16, in_blocks ? 128 : 16};
    QuantizedLayout layout{e5m2 ? TFAN_E5M2 : recipe.format,
                           in_blocks && role == Role::WEIGHT ? TFAN_PER_TILE : recipe.scaling,
                           plain ? padding : CopyLayout{},
                           transposed ? padding : CopyLayout{},
                           /*gemm_scales=*/!is_mx,
                           /*as_bytes=*/true};
    // Both factors of dweight are rotated, which cancels.
    layout.transposed.hadamard = is_mx && transposed && role != Role::WEIGHT;
    return layout;
}

// Ranks exchange unquantised values, so they need not agree on scales.
Request request_input(const Pass &pass) {
    return pass.settings.ranks.split_tokens ? Request{} : request_factor(pass, Role::INPUT);
}

Request request_gradient(const Pass &pass, const Tensor &source) {
    const Settings &s = pass.settings;
    Request wanted{layout_of(s.backward, Role::GRADIENT, pass.wants_dx,
                             pass.wants_dweight && s.quantized_wgrad, s.e5m2_gradients),
                   {.seed = s.seed},
                   !s.backward.quantizes || (pass.wants_dweight && !s.quantized_wgrad)};
    if (pass.in_force.defined() && wanted.layout.has_copies())
        wanted.rounding.amax = predict_gradient_amax(s.history, source);
    return wanted;
}

Operand produce(const Tensor &t, const Request &request) {
    const auto &[layout, rounding, needs_original] = request;
    Operand operand{
        {layout}, row_count(t), t.sym_size(-1), t.scalar_type(), needs_original ? t : Tensor()};
    if (!layout.has_copies()) return operand;
    // A product reads nothing of an empty factor, whose rows would still get a scale each.
    const bool is_empty = TORCH_GUARD_OR_FALSE(t.sym_numel().sym_eq(0));
    const Tensor source = is_empty ? as_matrix(t).narrow(0, 0, 0).narrow(1, 0, 0) : as_matrix(t);
    operand.quantized = Quantized::from_results(
        layout, Adapted<operand_kernel<false>>{"turbofan::_quantize_operand"}.call(
                    source, layout.packed(), rounding.amax, rounding.seed));
    return operand;
}

Tensor forward(Pass &pass, const Operand &x, const Tensor &weight, const OptionalTensor &bias,
               const OptionalTensor &addend) {
    const Settings &s = pass.settings;
    pass.x_t = copy_for_backward(pass, Role::INPUT, x);
    pass.in_features = x.cols;
    const Operand all = s.ranks.split_tokens
                            ? produce(finish_exchange(start_gather(s.ranks, as_matrix(x.original))),
                                      request_factor(pass, Role::INPUT))
                            : x;
    if (pass.in_force.defined()) pass.x_amax = all.quantized.amax;
    if (s.keeper) {
        if (pass.wants_dx) pass.weight_t = {weight};
        Tensor y;
        std::tie(y, pass.weight_amax) =
            multiply_by_kept_weight(pass, *s.keeper, Role::INPUT, all, weight, bias, addend);
        return y;
    }
    const Operand w = produce(weight, request_factor(pass, Role::WEIGHT));
    pass.weight_t = copy_for_backward(pass, Role::WEIGHT, w);
    if (pass.in_force.defined()) pass.weight_amax = w.quantized.amax;
    return multiply(factor_of(all), factor_of(w), bias, all.rows, w.rows, w.cols, x.dtype, addend);
}

// Between ranks, x is gathered again beside dx's product, and dx is summed beside dweight's.
std::pair<Tensor, Tensor> backward(const Pass &pass, const Operand &dy) {
    const Ranks &ranks = pass.settings.ranks;
    if (pass.in_force.defined() && dy.quantized.layout.has_copies())
        record_amaxes(pass, dy.quantized.amax);
    const Exchange gather =
        pass.wants_dweight ? start_gather(ranks, as_matrix(pass.x_t.data)) : Exchange{};
    const Tensor partial = pass.wants_dx ? input_gradient(pass, dy) : Tensor();
    const QuantizedCopy x{finish_exchange(gather), pass.x_t.scales};
    const Exchange sum = pass.wants_dx ? start_sum(ranks, partial) : Exchange{};
    const Tensor dweight = pass.wants_dweight ? weight_gradient(pass, dy, x) : Tensor();
    return {finish_exchange(sum), dweight};
}

} // namespace turbofan::linear
