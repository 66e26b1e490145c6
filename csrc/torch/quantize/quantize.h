// The quantisers' operators, for other operators to call. None is differentiable.
//
// x is [rows, cols]. `plain` and `transposed` each ask for one copy: {} or {0, 0} leaves it out,
// and {a, b} pads that copy's rows to a multiple of a and its columns to a multiple of b.
// turbofan.h has the rest, under the same names.
#pragma once

#include "common/glue.h"

namespace turbofan {

// With all dimensions but the last as its rows.
inline Tensor as_matrix(const Tensor &x) {
    if (x.dim() == 2) return x;
    c10::SymInt rows = 1;
    for (int64_t dim = 0; dim + 1 < x.dim(); dim++) rows *= x.sym_size(dim);
    return x.reshape_symint({rows, x.dim() == 0 ? c10::SymInt(1) : x.sym_size(-1)});
}

struct Quantized {
    Tensor data, scale, data_t, scale_t;
    Tensor amax; // x's own, from the tensorwise recipe
};

// `amax` asks for delayed scaling.
Quantized dispatch_quantize_fp8(const Tensor &x, std::string_view recipe, at::ScalarType dtype,
                                at::IntArrayRef plain, at::IntArrayRef transposed, bool gemm_scales,
                                const OptionalTensor &amax = {});

Quantized dispatch_quantize_mxfp4(const Tensor &x, at::IntArrayRef plain,
                                  at::IntArrayRef transposed, bool gemm_scales, bool tiles,
                                  std::string_view scale_rule, bool hadamard, bool hadamard_t,
                                  const OptionalTensor &seed = {});

// Call it above autograd, so that compilers, graphs and checkpoints see the draw.
Tensor draw_rounding_seed(const Tensor &x);

Tensor dispatch_dequantize_fp8(const Tensor &data, const Tensor &scale, std::string_view recipe,
                               at::ScalarType dtype);
Tensor dispatch_dequantize_mxfp4(const Tensor &data, const Tensor &scale, at::ScalarType dtype);

} // namespace turbofan
