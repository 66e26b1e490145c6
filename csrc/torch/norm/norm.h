// The norms' checks and launches, for every operator that contains a norm.
#pragma once

#include "common/glue.h"

namespace turbofan::norm {

using EnablePdl = std::optional<bool>; // true unless given

struct Options {
    double eps;
    bool zero_centered = false, subtract_mean = false;
};

// The tensors of tfan_norm_fwd_params and tfan_norm_bwd_params. Absent ones are undefined.
struct Forward {
    Options options;
    Tensor x, weight, y, residual{}, sum{}, bias{};
};

struct Backward {
    Options options;
    Tensor dy, s, weight, dx, dweight, dsum{}, dresidual{}, dbias{};
};

// ---- Checks, for Meta kernels

void check_eps(const char *name, double eps);

// A weight or a bias for x's last dimension.
void check_vector(const char *name, const Tensor &vector, const char *x_name, const Tensor &x);

void check_input(const char *x_name, const Tensor &x, const char *weight_name,
                 const Tensor &weight);
void check_dual_inputs(const Tensor &x1, const Tensor &weight1, const Tensor &x2,
                       const Tensor &weight2, double eps1, std::optional<double> eps2);
void check_residual_dtype(const Tensor &residual, const Tensor &x);
void check_residual(const Tensor &residual, const Tensor &x);

// ---- Launches. Each replaces by a copy any tensor that the kernels cannot take as it is, also a
// result that is not dense. Two norms share one launch.

void run(Forward &norm, EnablePdl pdl = {});
void run(Forward &first, Forward &second, EnablePdl pdl = {});
void run(Backward &norm);
void run(Backward &first, Backward &second);

} // namespace turbofan::norm
