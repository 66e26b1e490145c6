// The norms' checks and launches, for every operator that contains a norm.
#pragma once

#include "common/quantized.h"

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
    tfan_accumulation accumulation{};
};

// ---- Checks, for Meta kernels

void check_eps(const char *name, double eps);

// A weight or a bias for x's last dimension, if there is one.
void check_vector(const char *name, const OptionalTensor &vector, const char *x_name,
                  const Tensor &x);

void check_input(const char *x_name, const Tensor &x, const char *weight_name,
                 const OptionalTensor &weight);
void check_dual_inputs(const Tensor &x1, const OptionalTensor &weight1, const Tensor &x2,
                       const OptionalTensor &weight2, double eps1, std::optional<double> eps2);
void check_residual_dtype(const Tensor &residual, const Tensor &x);
void check_residual(const Tensor &residual, const Tensor &x);

// Of the weight, if it is wanted.
Tensor empty_gradient(bool wanted, const OptionalTensor &weight);

// ---- Launches. Each replaces by a copy any tensor that the kernels cannot take as it is, also a
// result that is not dense. Two norms share one launch.

void run(Forward &norm, EnablePdl pdl = {});
void run(Forward &first, Forward &second, EnablePdl pdl = {});
void run(Backward &norm);
void run(Backward &first, Backward &second);

// These also quantise y, or dx, which may then be absent.
void run(Forward &norm, const tfan_quantize_request &request);
void run(Backward &norm, const tfan_quantize_request &request);

// ---- Norms that feed a linear layer. They can be traced, and are not differentiable.
//
// An operand's `original` is there if the request needs it. Without copies, the forward's always
// is.

struct Produced {
    Operand y;
    Tensor sum; // x + residual; undefined without a residual
};

Produced produce(const Tensor &x, const OptionalTensor &residual, const OptionalTensor &weight,
                 const OptionalTensor &bias, const Options &options, const Request &request);

// The gradients beside dx. A bias dtype asks for dbias.
struct Wanted {
    bool dweight = false, dresidual = false;
    std::optional<at::ScalarType> bias_dtype{};
    // If that adds, dweight and dbias go to these. That cannot be traced.
    tfan_accumulation accumulation{};
    std::array<Tensor, 2> totals{};
};

struct ProducedGradients {
    Operand dx;
    Tensor dweight, dresidual, dbias; // undefined unless wanted
};

// s is the forward's sum, or its x if it had none.
ProducedGradients produce_backward(const Tensor &dy, const Tensor &s, const OptionalTensor &dsum,
                                   const OptionalTensor &weight, const Options &options,
                                   const Wanted &wanted, const Request &request);

} // namespace turbofan::norm
