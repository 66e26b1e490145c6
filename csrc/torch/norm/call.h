// The collectives' names for what norm.h has.
#pragma once

#include "common/rows.h"
#include "norm.h"

namespace turbofan {

using norm::check_eps, norm::check_residual_dtype, norm::check_vector;
using NormOptions = norm::Options;
using NormForward = norm::Forward;
using NormBackward = norm::Backward;
constexpr auto check_twin = check_like;

template <typename... Norms>
void run_forward(norm::EnablePdl pdl, NormForward &first, Norms &...rest) {
    norm::run(first, rest..., pdl);
}

inline void run_backward(NormBackward &only) { norm::run(only); }

} // namespace turbofan
