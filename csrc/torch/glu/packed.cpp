// Gated linear units over one tensor h, whose packed rows hold both sides, with a bias. Their
// results can be quantised.
#include <ATen/TensorSubclassLikeUtils.h>

#include "common/registration.h"
#include "common/rows.h"
#include "launch.h"

namespace turbofan::glu {
namespace {

// Checks the inputs, and returns y's shape.
c10::SymDimVector checked_y_shape(const Tensor &h, const OptionalTensor &bias) {
    check_floating("h", h, "h", h);
    check_has_rows("h", h);
    c10::SymDimVector shape(h.sym_sizes());
    TORCH_CHECK_VALUE(holds((shape.back() % 2).sym_eq(0)), "h has shape ", h.sym_sizes(),
                      "; its last dimension must be even");
    if (bias) {
        check_same_dtype("bias", *bias, "h", h);
        check_shape("bias", *bias, shape.back(), "h's last dimension");
    }
    shape.back() /= 2;
    return shape;
}

// The values, dbias, and then the QuantizedResults.
using Produced = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// It makes dh if it is given dy, and else y.
template <bool IsMeta, bool OverwritesH = false>
Produced produce_kernel(const Tensor &h, const OptionalTensor &bias, const OptionalTensor &dy,
                        int64_t activation, double alpha, std::optional<double> limit,
                        double offset, bool interleaved, at::IntArrayRef layout, int64_t scale_rule,
                        const OptionalTensor &amax, const OptionalTensor &seed, bool wants_values,
                        bool wants_dbias) {
    const c10::SymDimVector y_shape = checked_y_shape(h, bias);
    if (dy) {
        check_same_dtype("dy", *dy, "h", h);
        check_shape("dy", *dy, y_shape, "like y");
    }
    TORCH_CHECK_VALUE(dy || !wants_dbias, "wants_dbias is True; it needs dy");
    const Options options = options_of(activation, alpha, limit, offset, interleaved);
    const Rounding rounding{amax, seed, static_cast<tfan_scale_rule>(scale_rule)};
    const c10::SymIntArrayRef shape = dy ? h.sym_sizes() : y_shape;
    const Quantized q = empty_produced(layout, rounding, row_count(h), shape.back(), h);
    Tensor values;
    // Another tensor over h's memory, so that h can be discarded.
    if (wants_values || !q.layout.has_copies())
        values = OverwritesH ? h.tensor_data() : at::empty_symint(shape, h.options());
    const Tensor dbias = wants_dbias ? at::empty_symint(shape.back(), h.options()) : Tensor();
    if (!IsMeta) {
        const Inputs inputs{h, {}, bias.value_or(Tensor()), options};
        const tfan_quantize_request request = request_params(q, rounding);
        if (dy)
            run(inputs, *dy,
                {.dh = data_of(OverwritesH ? h : values),
                 .dh_is_scratch = !values.defined(),
                 .quantized = request,
                 .dbias = data_of(dbias)});
        else
            run(inputs, {.y = data_of(values), .quantized = request});
    }
    return std::tuple_cat(std::tuple(values, dbias), q.results());
}

Gradients call_producer(const Tensor &h, const OptionalTensor &bias, const OptionalTensor &dy,
                        const Options &o, const Request &request, bool wants_dbias,
                        bool overwrites_h = false) {
    const Rounding &rounding = request.rounding;
    const auto call = [&](const auto &...arguments) {
        return overwrites_h
                   ? produce_kernel<false, true>(arguments...)
                   : Adapted<produce_kernel<false>>{"turbofan::_glu_produce"}.call(arguments...);
    };
    auto [values, dbias, data, scales, data_t, scales_t, amax] =
        call(h, bias, dy, o.activation, o.alpha, o.limit, o.offset, o.interleaved,
             request.layout.packed(), rounding.scale_rule, rounding.amax, rounding.seed,
             request.needs_original, wants_dbias);
    const Quantized q{request.layout, {data, scales}, {data_t, scales_t}, amax};
    return {{q, row_count(h), h.sym_size(-1) / (dy ? 1 : 2), h.scalar_type(), values}, dbias};
}

struct PackedGlu : torch::autograd::Function<PackedGlu> {
    static Tensor forward(AutogradContext *ctx, const Tensor &h, const OptionalTensor &bias,
                          const Options &options) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        options.save(ctx);
        ctx->save_for_backward({h, bias.value_or(Tensor())});
        return produce(h, bias, options, {}).original;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        const bool wants_dbias = needs_input_grads(ctx, {true, saved[1].defined()})[1];
        const auto [dh, dbias] = produce_backward(grads[0], saved[0], if_defined(saved[1]),
                                                  Options::restore(ctx), {}, wants_dbias);
        return {dh.original, dbias, {}};
    }
};

Tensor packed_glu(const Tensor &h, const OptionalTensor &bias, std::string_view activation,
                  double alpha, std::optional<double> limit, double offset, bool interleaved) {
    const Options options = Options::parse(activation, alpha, limit, offset, interleaved);
    return any_needs_gradient(h, bias) ? PackedGlu::apply(h, bias, options)
                                       : produce(h, bias, options, {}).original;
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library,
           "_glu_produce(Tensor h, Tensor? bias, Tensor? dy, int activation, float alpha, "
           "float? limit, float offset, bool interleaved, int[] layout, int scale_rule, "
           "Tensor? amax, Tensor? seed, bool wants_values, bool wants_dbias) -> (Tensor? values, "
           "Tensor? dbias, Tensor? data, Tensor? scale, Tensor? data_t, Tensor? scale_t, "
           "Tensor? measured_amax)");
    implement_adapted<produce_kernel<false>, produce_kernel<true>>(library, "_glu_produce");
    refuse_double_backward(library, "_glu_produce");

    define(library, "_packed_glu(Tensor h, Tensor? bias, str activation, float alpha, "
                    "float? limit, float offset, bool interleaved) -> Tensor");
    library.impl("_packed_glu", TORCH_FN(packed_glu));
}

} // namespace

Operand produce(const Tensor &h, const OptionalTensor &bias, const Options &options,
                const Request &request) {
    return call_producer(h, bias, {}, options, request, false).dh;
}

Gradients produce_backward(const Tensor &dy, const Tensor &h, const OptionalTensor &bias,
                           const Options &options, const Request &request, bool wants_dbias,
                           bool h_is_spent) {
    // No schema shows that write, so nothing may stand between this and the kernel.
    const auto is_plain = [](const Tensor &t) {
        return !at::isTensorSubclassLike(t) && !t.is_neg();
    };
    const bool overwrites_h = h_is_spent && is_plain(h) && is_plain(dy) &&
                              is_plain(bias.value_or(h)) && h.is_contiguous() &&
                              h.storage().use_count() == 1;
    return call_producer(h, bias, dy, options, request, wants_dbias, overwrites_h);
}

} // namespace turbofan::glu
