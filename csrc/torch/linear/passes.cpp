// What each recipe asks of the operands, and the forward and backward passes over them.
#include <ATen/ops/zeros.h>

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

bool has_copies(const QuantizedLayout &layout) {
    return layout.plain.is_wanted() || layout.transposed.is_wanted();
}

Quantized quantized(const Tensor &t, const QuantizedLayout &layout, const Rounding &rounding = {}) {
    if (!has_copies(layout)) return {layout};
    // A product reads nothing of an empty factor, whose rows would still get a scale each.
    const bool is_empty = TORCH_GUARD_OR_FALSE(t.sym_numel().sym_eq(0));
    const Tensor &source = is_empty ? t.narrow(0, 0, 0).narrow(1, 0, 0) : t;
    return Quantized::from_results(
        layout, Adapted<operand_kernel<false>>{"turbofan::_quantize_operand"}.call(
                    source, layout.packed(), rounding.amax, rounding.seed));
}

// Whether the backward multiplies by the operand's transposed copy.
bool uses_transposed(const Pass &pass, Role role) {
    return role == Role::WEIGHT ? pass.wants_dx
                                : pass.wants_dweight && pass.settings.quantized_wgrad;
}

QuantizedLayout requested_layout(const Pass &pass, Role role) {
    const Settings &s = pass.settings;
    const bool transposed = uses_transposed(pass, role);
    return role == Role::GRADIENT
               ? layout_of(s.backward, role, pass.wants_dx, transposed, s.e5m2_gradients)
               : layout_of(s.forward, role, true, transposed && s.forward == s.backward);
}

// Of x's or the weight's transposed copy, alone.
QuantizedLayout backward_layout(const Pass &pass, Role role) {
    return layout_of(pass.settings.backward, role, false, uses_transposed(pass, role));
}

QuantizedCopy copy_for_backward(const Pass &pass, Role role, const Operand &operand) {
    if (pass.settings.forward == pass.settings.backward) return operand.quantized.transposed;
    if (!uses_transposed(pass, role)) return {};
    return quantized(as_matrix(operand.original), backward_layout(pass, role)).transposed;
}

Quantized unquantized_transpose(const Tensor &t) { return unquantized(as_matrix(t).t()); }

// The backward's recipe, e5m2_gradients, quantized_wgrad, most_recent and margin.
using SavedOptions = std::tuple<int64_t, int64_t, bool, bool, bool, int64_t>;

} // namespace

QuantizedLayout layout_of(Recipe recipe, Role role, bool plain, bool transposed, bool e5m2) {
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

Request request(const Pass &pass, Role role) {
    const Settings &s = pass.settings;
    const bool for_wgrad = role != Role::WEIGHT && pass.wants_dweight && !s.quantized_wgrad;
    Request wanted{requested_layout(pass, role), {}, for_wgrad};
    if (role == Role::GRADIENT) {
        wanted.rounding.seed = s.seed;
        return wanted;
    }
    if (pass.in_force.defined()) wanted.rounding.amax = pass.in_force[role == Role::WEIGHT ? 1 : 0];
    wanted.needs_original |= s.forward != s.backward && uses_transposed(pass, role);
    return wanted;
}

Operand quantize_operand(const Pass &pass, Role role, const Tensor &matrix) {
    const auto [layout, rounding, needs_original] = request(pass, role);
    const bool records = role == Role::GRADIENT && pass.in_force.defined() && has_copies(layout);
    return {records ? quantize_delayed_gradient(matrix, layout, pass)
                    : quantized(matrix, layout, rounding),
            matrix.sym_size(0), matrix.sym_size(1), matrix.scalar_type(),
            needs_original ? matrix : Tensor()};
}

Tensor forward(Pass &pass, const Operand &x, const Tensor &weight, const OptionalTensor &bias) {
    TORCH_INTERNAL_ASSERT(x.quantized.layout == requested_layout(pass, Role::INPUT));
    pass.x_t = pass.wants_dweight && !pass.settings.quantized_wgrad
                   ? QuantizedCopy{x.original}
                   : copy_for_backward(pass, Role::INPUT, x);
    const Operand w = quantize_operand(pass, Role::WEIGHT, weight);
    pass.weight_t = copy_for_backward(pass, Role::WEIGHT, w);
    pass.in_features = x.cols;
    if (pass.in_force.defined()) {
        pass.x_amax = x.quantized.amax;
        pass.weight_amax = w.quantized.amax;
    }
    return multiply(x.quantized, w.quantized, bias, x.rows, w.rows, w.cols, x.dtype);
}

std::pair<Tensor, Tensor> backward(const Pass &pass, const Operand &dy) {
    TORCH_INTERNAL_ASSERT(dy.quantized.layout == requested_layout(pass, Role::GRADIENT));
    const Settings &s = pass.settings;
    const c10::SymInt &m = dy.rows, &n = dy.cols, &k = pass.in_features;
    const auto transpose_of = [&](Role role, const QuantizedCopy &copy) {
        return Quantized{.layout = backward_layout(pass, role), .transposed = copy}.t();
    };
    Tensor dx;
    if (pass.wants_dx)
        dx = multiply(dy.quantized, transpose_of(Role::WEIGHT, pass.weight_t), {}, m, k, n,
                      dy.dtype);
    if (!pass.wants_dweight) return {dx, Tensor()};

    const Quantized dy_t =
        s.quantized_wgrad ? dy.quantized.t() : unquantized_transpose(dy.original);
    const Quantized x_t = s.quantized_wgrad ? transpose_of(Role::INPUT, pass.x_t)
                                            : unquantized_transpose(pass.x_t.data);
    if (!s.main_grad) return {dx, multiply(dy_t, x_t, {}, n, k, m, dy.dtype)};
    accumulate(*s.main_grad, dy_t, x_t, m);
    // The hooks that start Megatron's gradient reductions insist on a tensor.
    return {dx, at::zeros_symint({n, k}, dy_t.plain.data.options().dtype(dy.dtype))};
}

// main_grad and the history are not saved tensors: other passes write to them in the meantime, and
// hooks must not swap them for copies. Compiled autograd takes no tensor inside a tuple.
std::vector<Tensor> save(AutogradContext *ctx, const Pass &pass) {
    const Settings &s = pass.settings;
    ctx->saved_data["linear"] =
        SavedOptions(s.backward.format, s.backward.scaling, s.e5m2_gradients, s.quantized_wgrad,
                     s.history.most_recent, s.history.margin);
    ctx->saved_data["in_features"] = pass.in_features;
    if (s.main_grad) ctx->saved_data["main_grad"] = *s.main_grad;
    if (s.history.state.defined()) ctx->saved_data["history"] = s.history.state;
    if (s.history.log) ctx->saved_data["log"] = *s.history.log;
    return {s.seed.value_or(Tensor()), pass.in_force,        pass.x_t.data, pass.x_t.scales,
            pass.weight_t.data,        pass.weight_t.scales, pass.x_amax,   pass.weight_amax};
}

Pass restore(AutogradContext *ctx, at::TensorList saved, bool wants_dx, bool wants_dweight) {
    const auto tensor = [&](const char *name) {
        const auto found = ctx->saved_data.find(name);
        return found == ctx->saved_data.end() ? Tensor() : found->second.toTensor();
    };
    const auto [format, scaling, e5m2, quantized_wgrad, most_recent, margin] =
        ctx->saved_data["linear"].to<SavedOptions>();
    return {{.backward = {static_cast<tfan_format>(format), static_cast<tfan_scaling>(scaling)},
             .e5m2_gradients = e5m2,
             .quantized_wgrad = quantized_wgrad,
             .seed = if_defined(saved[0]),
             .main_grad = if_defined(tensor("main_grad")),
             .history = {tensor("history"), if_defined(tensor("log")), most_recent, margin}},
            wants_dx,
            wants_dweight,
            saved[1],
            {saved[2], saved[3]},
            {saved[4], saved[5]},
            saved[6],
            saved[7],
            ctx->saved_data["in_features"].toSymInt()};
}

} // namespace turbofan::linear
