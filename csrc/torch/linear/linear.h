// A linear layer's three products, on quantised operands:
//
//   y = x weight^T,  dx = dy (weight^T)^T,  dweight = dy^T (x^T)^T
//
// A factor's scales run along its rows, which the product sums over. So each operand is quantised
// twice from the original, as it is and transposed, and its producer does both in one pass.
//
// An autograd function starts a Pass, makes x as request() says, and calls forward() and save().
// Its backward calls restore(), makes dy likewise, and calls backward(). All of it can be traced.
#pragma once

#include "common/quantized.h"
#include "common/registration.h"

namespace turbofan::linear {

// That of activations. Where they have blocks, the weight has tiles.
struct Recipe {
    tfan_format format = TFAN_E4M3; // or TFAN_E2M1
    tfan_scaling scaling = TFAN_PER_TENSOR;

    bool operator==(const Recipe &) const = default;
};

// Delayed scaling's. tfan_amax_history has its layout and rules.
struct History {
    Tensor state{}; // undefined without delayed scaling
    OptionalTensor log{};
    bool most_recent = false; // else the largest of the history counts
    int64_t margin = 0;       // in powers of two
};

struct Settings {
    Recipe forward{}, backward{};
    bool e5m2_gradients = false;
    bool quantized_wgrad = true;
    OptionalTensor seed{};      // rounds dy stochastically
    OptionalTensor main_grad{}; // takes the weight's gradient, by addition
    History history{};
};

// One forward and its backward.
struct Pass {
    Settings settings;
    bool wants_dx, wants_dweight;
    Tensor in_force{}; // delayed scaling's predictions, from amaxes_for_forward()

    // What forward() leaves for backward(). x's copy has no scales unless quantized_wgrad.
    QuantizedCopy x_t{}, weight_t{};
    Tensor x_amax{}, weight_amax{}; // under delayed scaling
    c10::SymInt in_features{};
};

enum class Role : uint8_t { INPUT, WEIGHT, GRADIENT };

// ---- passes.cpp

QuantizedLayout layout_of(Recipe recipe, Role role, bool plain, bool transposed, bool e5m2 = false);
Request request(const Pass &pass, Role role);

// The producer for a matrix that is in memory already.
Operand quantize_operand(const Pass &pass, Role role, const Tensor &matrix);

// Both take and give matrices. The backward's are dx and dweight, where the pass wants them.
Tensor forward(Pass &pass, const Operand &x, const Tensor &weight, const OptionalTensor &bias);
std::pair<Tensor, Tensor> backward(const Pass &pass, const Operand &dy);

// The caller saves the tensors that save() returns, followed by any of its own.
std::vector<Tensor> save(AutogradContext *ctx, const Pass &pass);
Pass restore(AutogradContext *ctx, at::TensorList saved, bool wants_dx, bool wants_dweight);

// ---- history.cpp

// Undefined without delayed scaling. A recompute finds them again by a hash of the two matrices, so
// any that x is made from can stand for it. `grad_mode` is whether autograd records the forward.
Tensor amaxes_for_forward(const Tensor &x, const Tensor &weight, const History &history,
                          bool grad_mode);

// Under delayed scaling, the one operator that produces dy also predicts its amax and records the
// pass. That keeps compilers from moving the history's reads into the forward.
Quantized quantize_delayed_gradient(const Tensor &dy, const QuantizedLayout &layout,
                                    const Pass &pass);

// ---- gemm.cpp

// A factor that is not quantised, with any strides.
inline Quantized unquantized(const Tensor &matrix) { return {.plain = {matrix}}; }

// The first `rows` and `columns` of a b^T + bias + addend, from the plain copies. `depth` is the
// contraction without its padding.
Tensor multiply(const Quantized &a, const Quantized &b, const OptionalTensor &bias,
                c10::SymInt rows, c10::SymInt columns, c10::SymInt depth, at::ScalarType dtype,
                const OptionalTensor &addend = {});

// total += a b^T, inside the GEMM where that can be. The second is for real kernels.
void accumulate(const Tensor &total, const Quantized &a, const Quantized &b, c10::SymInt depth);
void accumulate_now(const Tensor &total, const Quantized &a, const Quantized &b);

} // namespace turbofan::linear
