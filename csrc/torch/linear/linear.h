// A linear layer's three products, on operands that may be quantised:
//
//   y = x weight^T,  dx = dy (weight^T)^T,  dweight = dy^T (x^T)^T
//
// A factor's scales run along its rows, which the product sums over. So each operand is quantised
// twice from the original, as it is and transposed, and its producer does both in one pass.
//
// An autograd function starts a Pass, makes x as request_input() says, and calls forward() and
// save(). Its backward calls restore(), makes dy as request_gradient() says, and calls backward().
// All of it can be traced.
#pragma once

#include "common/quantized.h"
#include "common/registration.h"

namespace turbofan::linear {

// That of activations. Where they have blocks, the weight has tiles.
struct Recipe {
    tfan_format format = TFAN_E4M3; // or TFAN_E2M1
    tfan_scaling scaling = TFAN_PER_TENSOR;
    bool quantizes = true;

    bool operator==(const Recipe &) const = default;
};

// Delayed scaling's. tfan_amax_history has its layout and rules.
struct History {
    Tensor state{}; // undefined without delayed scaling
    OptionalTensor log{};
    bool most_recent = false; // else the largest of the history counts
    int64_t margin = 0;       // in powers of two
};

// The ranks that split the weight's rows. Each has all of x, or an equal share of its rows.
struct Ranks {
    std::string group_name{};
    int64_t count = 1;
    bool split_tokens = false;
};

// A handle is a number on the CPU, by which a real kernel finds a weight's state in Python. So
// neither a compiler nor a saved-tensor hook ever holds what other passes write to.
struct Settings {
    Recipe forward{}, backward{};
    bool e5m2_gradients = false;
    bool quantized_wgrad = true;
    OptionalTensor seed{};      // rounds dy stochastically
    OptionalTensor main_grad{}; // a handle: the weight's gradient is added to its main_grad
    OptionalTensor keeper{};    // a handle: the quantised weight may be kept between passes
    History history{};
    Ranks ranks{};
};

// For an operator that takes a handle. Inductor's CUDA graphs would replay one weight's call for
// another.
inline void define_with_handle(torch::Library &library, const char *schema) {
    library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides,
                         at::Tag::cudagraph_unsafe});
}

// One forward and its backward.
struct Pass {
    Settings settings{};
    bool wants_dx = false, wants_dweight = false;
    Tensor in_force{}; // delayed scaling's predictions, from amaxes_for_forward()

    // What forward() leaves for backward(). With no scales, it is the operand as it came.
    QuantizedCopy x_t{}, weight_t{};
    Tensor x_amax{}, weight_amax{}; // under delayed scaling
    c10::SymInt in_features{};
};

enum class Role : uint8_t { INPUT, WEIGHT, GRADIENT };

// ---- passes.cpp

Settings fp8_settings(std::string_view recipe_name, std::string_view format);
QuantizedLayout layout_of(Recipe recipe, Role role, bool plain, bool transposed, bool e5m2 = false);

// `source` is any gradient that dy is made from. It keeps a prediction in a compiled backward.
Request request_input(const Pass &pass);
Request request_gradient(const Pass &pass, const Tensor &source);

// The producer for a tensor that is in memory already.
Operand produce(const Tensor &t, const Request &request);

// Both give matrices. The backward's are dx and dweight, where the pass wants them. With a
// main_grad, dweight is only a receipt for placeholder().
Tensor forward(Pass &pass, const Operand &x, const Tensor &weight, const OptionalTensor &bias,
               const OptionalTensor &addend = {});
std::pair<Tensor, Tensor> backward(const Pass &pass, const Operand &dy);

// ---- saving.cpp

// Adds to the tensors that the caller will save. restore() takes them off their front.
void save(AutogradContext *ctx, const std::string &name, Pass pass, variable_list &saved);
Pass restore(AutogradContext *ctx, const std::string &name, variable_list &saved);
Tensor take_first(variable_list &saved);

// Frees a tensor that the forward made and saved, unless another backward may follow. Autograd
// would keep it until the function's whole backward has run.
void allow_discarding(AutogradContext *ctx); // in the forward
bool may_discard(AutogradContext *ctx, const Tensor &saved);
void discard(AutogradContext *ctx, Tensor &saved);

// ---- history.cpp

// Undefined without delayed scaling. A recompute finds them again by a hash of the two matrices, so
// any that x is made from can stand for it. `grad_mode` is whether autograd records the forward.
Tensor amaxes_for_forward(const Tensor &x, const Tensor &weight, const History &history,
                          bool grad_mode);
Tensor predict_gradient_amax(const History &history, const Tensor &source);
void record_amaxes(const Pass &pass, const Tensor &dy_amax);

// ---- main_grad.cpp

struct MainGrad {
    Tensor total, weight;
    bool is_in_ddp, is_placeholder_added; // by Megatron's hook
};

// For real kernels. It also tells Megatron that the gradient has been added.
MainGrad claim_main_grad(const Tensor &handle);

// main_grad += a b^T. The receipt has main_grad's sizes and a 0. It takes no memory, so a backward
// can put its placeholders last.
Tensor add_to_main_grad(const Tensor &handle, const Quantized &a, const Quantized &b,
                        c10::SymInt rows, c10::SymInt columns, c10::SymInt depth,
                        at::ScalarType dtype);

// Stands for the weight's gradient, on which Megatron's hooks insist, in the receipt's dtype.
// A sparse one takes no memory, and more of the host's time. No graph can hold one.
Tensor placeholder(const Tensor &handle, const Tensor &receipt, bool prefers_sparse = false);

// ---- kept_weight.cpp

// For real kernels. The copies are undefined unless they are kept, which `may_keep` allows.
Quantized kept_copies(const Tensor &handle, const Tensor &weight, const QuantizedLayout &layout,
                      bool may_keep);

// multiply() by the weight's plain copy for Role::INPUT, and by its transposed one for
// Role::GRADIENT. Under delayed scaling the former also gives the weight's amax.
std::tuple<Tensor, Tensor> multiply_by_kept_weight(const Pass &pass, const Tensor &handle,
                                                   Role role, const Operand &a,
                                                   const Tensor &weight,
                                                   const OptionalTensor &bias = {},
                                                   const OptionalTensor &addend = {});

// ---- exchanges.cpp

// Each starts a collective on a matrix, which runs beside later kernels until finish_exchange().
// With nothing to exchange, the result is the matrix itself.
struct Exchange {
    Tensor result{};
    bool is_running = false;
};

Exchange start_gather(const Ranks &ranks, const Tensor &own_rows);
Exchange start_sum(const Ranks &ranks, const Tensor &partial); // which it may overwrite
Tensor finish_exchange(const Exchange &exchange);

// ---- gemm.cpp

// A factor that is not quantised, with any strides.
inline Quantized unquantized(const Tensor &matrix) { return {.plain = {matrix}}; }

// The first `rows` and `columns` of a b^T + bias + addend, from the plain copies. `depth` is the
// contraction without its padding.
Tensor multiply(const Quantized &a, const Quantized &b, const OptionalTensor &bias,
                c10::SymInt rows, c10::SymInt columns, c10::SymInt depth, at::ScalarType dtype,
                const OptionalTensor &addend = {});

// total += a b^T, inside the GEMM where that can be. For real kernels.
void accumulate_now(const Tensor &total, const Quantized &a, const Quantized &b);

} // namespace turbofan::linear
