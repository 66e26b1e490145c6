#include "launch.h"

#include "common/rows.h"

namespace turbofan::glu {
namespace {

using SavedOptions = std::tuple<int64_t, double, std::optional<double>, double, bool>;

// Puts even and odd columns together again, so that they are read in place.
void join_alternating_columns(Inputs &inputs) {
    const Tensor &gate = inputs.gate, &up = inputs.up;
    if (!up.defined() || gate.stride(-1) != 2 || gate.strides() != up.strides() ||
        !gate.is_alias_of(up) || up.storage_offset() != gate.storage_offset() + 1)
        return;
    c10::DimVector sizes(gate.sizes()), strides(gate.strides());
    sizes.back() *= 2;
    strides.back() = 1;
    inputs.gate = gate.as_strided(sizes, strides);
    inputs.up = Tensor();
    inputs.options.interleaved = true;
}

// `dy` may be absent. The params point into `inputs` and `dy`.
std::pair<tfan_glu, tfan_rows> describe(Inputs &inputs, Tensor &dy) {
    join_alternating_columns(inputs);
    if (inputs.bias.defined()) inputs.bias = inputs.bias.contiguous();
    const RowLayout layout{&inputs.gate, &inputs.up, &dy};
    tfan_glu glu{layout.shape,           layout.rows(inputs.gate),
                 layout.rows(inputs.up), inputs.options.interleaved,
                 data_of(inputs.bias),   inputs.options.params()};
    if (!inputs.up.defined()) glu.shape.cols /= 2;
    if (!inputs.up.defined() && !glu.interleaved) {
        glu.up = glu.gate;
        if (glu.up.data)
            glu.up.data =
                static_cast<char *>(glu.up.data) + glu.shape.cols * inputs.gate.itemsize();
    }
    return {glu, layout.rows(dy)};
}

} // namespace

Options options_of(int64_t activation, double alpha, std::optional<double> limit, double offset,
                   bool interleaved) {
    const Options options{static_cast<tfan_activation>(activation), alpha, limit, offset,
                          interleaved};
    const tfan_glu_options p = options.params();
    raise_unless_ok(tfan_check_glu_options(&p));
    TORCH_CHECK_VALUE(!limit || p.limit > 0, "limit is ", *limit, "; it must be positive, or None");
    return options;
}

Options Options::parse(std::string_view activation, double alpha, std::optional<double> limit,
                       double offset, bool interleaved) {
    const auto chosen = parse_choice<tfan_activation>(
        "activation", activation,
        {{"silu", TFAN_SILU}, {"gelu", TFAN_GELU}, {"gelu_tanh", TFAN_GELU_TANH}});
    return options_of(chosen, alpha, limit, offset, interleaved);
}

tfan_glu_options Options::params() const {
    return {activation, static_cast<float>(alpha), static_cast<float>(limit.value_or(0)),
            static_cast<float>(offset)};
}

void Options::save(AutogradContext *ctx) const {
    ctx->saved_data["glu"] = SavedOptions(activation, alpha, limit, offset, interleaved);
}

Options Options::restore(AutogradContext *ctx) {
    return std::apply(options_of, ctx->saved_data["glu"].to<SavedOptions>());
}

void run(Inputs inputs, tfan_glu_fwd_params p) {
    Tensor no_dy;
    p.glu = describe(inputs, no_dy).first;
    call_c<tfan_glu_fwd_workspace, tfan_glu_fwd>(p, inputs.gate);
}

void run(Inputs inputs, Tensor dy, tfan_glu_bwd_params p) {
    std::tie(p.glu, p.dy) = describe(inputs, dy);
    call_c<tfan_glu_bwd_workspace, tfan_glu_bwd>(p, inputs.gate);
}

} // namespace turbofan::glu
