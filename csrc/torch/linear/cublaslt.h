// The GEMMs that torch has no operator for, from the cuBLASLt that it has loaded.
#pragma once

#include "common/quantized.h"

namespace turbofan::linear {

// result = a b^T + bias + addend, for 16-bit or FP8 factors without padded rows. `addend` has the
// result's dtype, and may be the result. False, with nothing written, if there is no such kernel.
bool add_product_by_cublaslt(const Tensor &result, const Quantized &a, const Quantized &b,
                             const OptionalTensor &bias, const Tensor &addend);

} // namespace turbofan::linear
