// The norms' tensors as params, and the checks on their arguments.
#pragma once

#include "common/rows.h"

namespace turbofan {

using Hint = std::optional<bool>; // enable_pdl

struct NormOptions {
    double eps;
    bool zero_centered = false, subtract_mean = false;
};

// The C API would say so too, but of the rounded value, under one name for all, and only after a
// group's collective.
inline void check_eps(const char *name, double eps) {
    TORCH_CHECK_VALUE(eps >= 0 && eps <= std::numeric_limits<float>::max(), name, " is ", eps,
                      "; it must be finite and not negative");
}

inline void check_vector(const char *name, const Tensor &vector, const char *x_name,
                         const Tensor &x) {
    check_floating(name, vector, x_name, x);
    check_shape(name, vector, {x.sym_size(-1)}, "the last dimension of the input");
}

inline void check_norm_input(const char *x_name, const Tensor &x, const char *weight_name,
                             const Tensor &weight) {
    check_floating(x_name, x, x_name, x);
    check_has_rows(x_name, x);
    check_vector(weight_name, weight, x_name, x);
}

inline void check_twin(const char *name, const Tensor &t, const char *x_name, const Tensor &x) {
    check_same_dtype(name, t, x_name, x);
    check_shape(name, t, x.sym_sizes(), "like the input");
}

inline void check_residual_dtype(const Tensor &residual, const Tensor &x) {
    check_floating("residual", residual, "x", x);
    TORCH_CHECK_TYPE(residual.scalar_type() == x.scalar_type() ||
                         residual.scalar_type() == at::kFloat,
                     "residual is ", dtype_name(residual.scalar_type()),
                     "; it must be float32 or have x's dtype, ", dtype_name(x.scalar_type()));
}

inline void check_residual(const Tensor &residual, const Tensor &x) {
    check_residual_dtype(residual, x);
    check_shape("residual", residual, x.sym_sizes(), "like x");
}

inline void check_dual_inputs(const Tensor &x1, const Tensor &weight1, const Tensor &x2,
                              const Tensor &weight2, double eps1, std::optional<double> eps2) {
    check_norm_input("x1", x1, "weight1", weight1);
    check_same_dtype("x2", x2, "x1", x1);
    check_norm_input("x2", x2, "weight2", weight2);
    check_eps("eps1", eps1);
    if (eps2) check_eps("eps2", *eps2);
}

inline tfan_vector vector_of(const Tensor &t) {
    return t.defined() ? tfan_vector{data_of(t), dtype_of(t)} : tfan_vector{};
}

inline tfan_norm norm_of(const RowLayout &layout, Tensor &weight, const NormOptions &options) {
    weight = weight.contiguous();
    return {layout.shape, vector_of(weight), static_cast<float>(options.eps), options.subtract_mean,
            options.zero_centered};
}

// Any of these tensors may be replaced by a copy, the results included.
struct NormForward {
    NormOptions options;
    Tensor x, weight, y, residual{}, sum{}, bias{};

    tfan_norm_fwd_params params() {
        const RowLayout layout{&x, &residual, &y, &sum};
        if (bias.defined()) bias = bias.contiguous();
        return {norm_of(layout, weight, options),
                layout.rows(x),
                layout.rows(residual),
                vector_of(bias),
                layout.rows(y),
                layout.rows(sum)};
    }
};

struct NormBackward {
    NormOptions options;
    Tensor dy, s, weight, dx, dweight, dsum{}, dresidual{}, dbias{};

    tfan_norm_bwd_params params() {
        const RowLayout layout{&s, &dy, &dsum, &dx, &dresidual};
        return {norm_of(layout, weight, options),
                layout.rows(s),
                layout.rows(dy),
                layout.rows(dsum),
                layout.rows(dx),
                layout.rows(dresidual),
                vector_of(dweight),
                vector_of(dbias)};
    }
};

template <typename... Norms> void run_forward(Hint enable_pdl, NormForward &first, Norms &...rest) {
    Call call(first.x);
    call.device.serial_launches = !enable_pdl.value_or(true);
    const std::array params{first.params(), rest.params()...};
    raise_unless_ok(tfan_norm_fwd(params.data(), params.size(), &call.device));
}

template <typename... Norms> void run_backward(NormBackward &first, Norms &...rest) {
    Call call(first.s);
    const std::array params{first.params(), rest.params()...};
    size_t bytes = 0;
    raise_unless_ok(tfan_norm_bwd_workspace(params.data(), params.size(), &call.device, &bytes));
    raise_unless_ok(
        tfan_norm_bwd(params.data(), params.size(), &call.device, call.workspace(bytes)));
}

} // namespace turbofan
