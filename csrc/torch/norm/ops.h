// The private operators of one norm, for this family's files.
#pragma once

#include "common/registration.h"
#include "norm.h"

namespace turbofan::norm {

using Pair = std::tuple<Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// These check the arguments and allocate the results. `wanted` is for dx, dweight and dresidual,
// and a bias dtype asks for dbias.
Forward empty_forward(const Tensor &x, const OptionalTensor &weight, const OptionalTensor &residual,
                      const OptionalTensor &bias, const Options &options, bool wants_y);
Backward empty_backward(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
                        const OptionalTensor &weight, const Options &options,
                        std::array<bool, 3> wanted, std::optional<at::ScalarType> bias_dtype);

// (y, sum)
Pair norm_fwd(const Tensor &x, const OptionalTensor &weight, const OptionalTensor &residual,
              const OptionalTensor &bias, double eps, bool zero_centered, std::string_view kind,
              EnablePdl pdl);

// (dx, dweight, dresidual, dbias)
Four norm_bwd(const Tensor &dy, const OptionalTensor &dsum, const Tensor &s,
              const OptionalTensor &weight, double eps, bool zero_centered, bool subtract_mean,
              std::array<bool, 3> wanted, std::optional<at::ScalarType> bias_dtype);

constexpr Adapted<norm_fwd> norm_fwd_op{"turbofan::_norm_fwd"};
constexpr Adapted<norm_bwd> norm_bwd_op{"turbofan::_norm_bwd"};

} // namespace turbofan::norm
