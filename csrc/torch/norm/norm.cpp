// Checks the norms' arguments, and passes their tensors to the C API.
#include "norm.h"

#include "common/rows.h"

namespace turbofan::norm {

void check_eps(const char *name, double eps) { raise_unless_ok(tfan_check_eps(name, eps)); }

void check_vector(const char *name, const OptionalTensor &vector, const char *x_name,
                  const Tensor &x) {
    if (!vector) return;
    check_floating(name, *vector, x_name, x);
    check_shape(name, *vector, {x.sym_size(-1)}, "the last dimension of the input");
}

void check_input(const char *x_name, const Tensor &x, const char *weight_name,
                 const OptionalTensor &weight) {
    check_floating(x_name, x, x_name, x);
    check_has_rows(x_name, x);
    check_vector(weight_name, weight, x_name, x);
}

void check_dual_inputs(const Tensor &x1, const OptionalTensor &weight1, const Tensor &x2,
                       const OptionalTensor &weight2, double eps1, std::optional<double> eps2) {
    check_input("x1", x1, "weight1", weight1);
    check_same_dtype("x2", x2, "x1", x1);
    check_input("x2", x2, "weight2", weight2);
    check_eps("eps1", eps1);
    if (eps2) check_eps("eps2", *eps2);
}

void check_residual_dtype(const Tensor &residual, const Tensor &x) {
    check_floating("residual", residual, "x", x);
    TORCH_CHECK_TYPE(residual.scalar_type() == x.scalar_type() ||
                         residual.scalar_type() == at::kFloat,
                     "residual is ", dtype_name(residual.scalar_type()),
                     "; it must be float32 or have x's dtype, ", dtype_name(x.scalar_type()));
}

void check_residual(const Tensor &residual, const Tensor &x) {
    check_residual_dtype(residual, x);
    check_shape("residual", residual, x.sym_sizes(), "like x");
}

Tensor empty_gradient(bool wanted, const OptionalTensor &weight) {
    TORCH_CHECK_VALUE(weight || !wanted, "the gradient of a weight is wanted, and there is none");
    return wanted ? empty_like_shape(*weight) : Tensor();
}

namespace {

tfan_norm norm_of(const RowLayout &layout, Tensor &weight, const Options &options) {
    if (weight.defined()) weight = weight.contiguous();
    return {layout.shape, vector_of(weight), static_cast<float>(options.eps), options.subtract_mean,
            options.zero_centered};
}

tfan_norm_fwd_params params_of(Forward &norm) {
    const RowLayout layout{&norm.x, &norm.residual, &norm.y, &norm.sum};
    if (norm.bias.defined()) norm.bias = norm.bias.contiguous();
    return {.norm = norm_of(layout, norm.weight, norm.options),
            .x = layout.rows(norm.x),
            .residual = layout.rows(norm.residual),
            .bias = vector_of(norm.bias),
            .y = layout.rows(norm.y),
            .sum = layout.rows(norm.sum)};
}

tfan_norm_bwd_params params_of(Backward &norm) {
    const RowLayout layout{&norm.s, &norm.dy, &norm.dsum, &norm.dx, &norm.dresidual};
    return {.norm = norm_of(layout, norm.weight, norm.options),
            .s = layout.rows(norm.s),
            .dy = layout.rows(norm.dy),
            .dsum = layout.rows(norm.dsum),
            .dx = layout.rows(norm.dx),
            .dresidual = layout.rows(norm.dresidual),
            .dweight = vector_of(norm.dweight),
            .dbias = vector_of(norm.dbias),
            .accumulation = norm.accumulation};
}

void launch(const Tensor &x, std::initializer_list<tfan_norm_fwd_params> norms, EnablePdl pdl) {
    Call call(x);
    call.device.serial_launches = !pdl.value_or(true);
    raise_unless_ok(tfan_norm_fwd(norms.begin(), static_cast<int>(norms.size()), &call.device));
}

void launch(const Tensor &s, std::initializer_list<tfan_norm_bwd_params> norms) {
    Call call(s);
    const auto count = static_cast<int>(norms.size());
    size_t bytes = 0;
    raise_unless_ok(tfan_norm_bwd_workspace(norms.begin(), count, &call.device, &bytes));
    raise_unless_ok(tfan_norm_bwd(norms.begin(), count, &call.device, call.workspace(bytes)));
}

template <auto Query, auto Run, typename Params>
void launch_quantizing(const Tensor &x, const Params &p, const tfan_quantize_request &request) {
    Call call(x);
    size_t bytes = 0;
    raise_unless_ok(Query(&p, &request, &call.device, &bytes));
    raise_unless_ok(Run(&p, &request, &call.device, call.workspace(bytes)));
}

} // namespace

void run(Forward &norm, EnablePdl pdl) { launch(norm.x, {params_of(norm)}, pdl); }

void run(Forward &first, Forward &second, EnablePdl pdl) {
    launch(first.x, {params_of(first), params_of(second)}, pdl);
}

void run(Backward &norm) { launch(norm.s, {params_of(norm)}); }

void run(Backward &first, Backward &second) {
    launch(first.s, {params_of(first), params_of(second)});
}

void run(Forward &norm, const tfan_quantize_request &request) {
    launch_quantizing<tfan_norm_quantize_fwd_workspace, tfan_norm_quantize_fwd>(
        norm.x, params_of(norm), request);
}

void run(Backward &norm, const tfan_quantize_request &request) {
    launch_quantizing<tfan_norm_quantize_bwd_workspace, tfan_norm_quantize_bwd>(
        norm.s, params_of(norm), request);
}

} // namespace turbofan::norm
