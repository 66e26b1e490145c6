// The quantisers' kernels, for other operators' kernels to call. None is differentiable.
#pragma once

#include "common/quantized.h"

namespace turbofan::quantize {

// Checks the arguments of write(), and allocates its result. x is a matrix.
Quantized empty_for(const Tensor &x, const QuantizedLayout &layout, const Rounding &rounding);
void write(const tfan_quantized_tensor &y, const Tensor &x, const Rounding &rounding = {});

// Of the plain copy, with its padding.
Tensor dequantize(const Quantized &x, at::ScalarType dtype);

// Call it above autograd, so that compilers, graphs and checkpoints see the draw.
Tensor draw_rounding_seed(const Tensor &x);

} // namespace turbofan::quantize
