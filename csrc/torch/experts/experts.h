// Linear layers with a weight for each group of rows, and the gated MLPs of a mixture of experts.
//
//   ops.cpp       parses and checks a call
//   autograd.cpp  orders the passes, and saves for the backward
//   passes.cpp    one layer's forward and backward, each as an operator
//   products.cpp  hands their products to the C API, and copies.cpp their factors to its quantiser
#pragma once

#include "glu/glu.h"
#include "linear/linear.h"

namespace turbofan::experts {

using linear::Role;

struct Precision {
    linear::Recipe recipe{.quantizes = false};
    bool e5m2_gradients = false, quantized_wgrad = false;

    // A schema takes it as one `int[]`.
    [[nodiscard]] std::array<int64_t, 4> packed() const;
    static Precision unpack(at::IntArrayRef packed);

    // Of its padding, only which copies are wanted counts: tfan_grouped_fp8 fixes the rest.
    [[nodiscard]] QuantizedLayout layout(Role role, bool plain, bool transposed) const {
        return layout_of(recipe, role, plain, transposed, e5m2_gradients && role == Role::GRADIENT);
    }
};

// A matrix whose rows are in groups: its values, its FP8 copies, or both.
struct Rows {
    c10::SymInt cols;
    Tensor values{};
    Quantized copies{};
    Tensor tokens{}; // optional: row r is values[tokens[r]]. The copies are gathered already.
};

// Whether a stack's columns are dense, and not its rows.
inline bool is_transposed(const Tensor &stack) {
    const auto is_dense = [&](int64_t dim) {
        return TORCH_GUARD_OR_FALSE(stack.sym_stride(dim).sym_eq(1));
    };
    return is_dense(1) && !is_dense(2);
}

// ---- passes.cpp. Both can be traced.

// y = x weight^T + bias, with each group's own. The gated unit comes after the forward's product
// and before the backward's, in that product's epilogue.
struct Pass {
    Precision precision;
    Tensor offsets;
    c10::SymInt rows;
    OptionalTensor main_grad{}, keeper{}; // as in linear::Settings
    bool wants_dx = false, wants_dweight = false;
};

struct Forward {
    Rows y;                 // with `glu`, in the form that the next layer multiplies
    Tensor h;               // what entered `glu`, if it is asked for
    QuantizedCopy weight_t; // if the backward needs the weight quantised, and nobody keeps it
};

struct Epilogue {
    const glu::Options *glu = nullptr;
    bool returns_h = false;
    bool zeros_rest = false; // otherwise rows in no group are not written
};

Forward forward(const Pass &pass, const Rows &x, const Tensor &weight, const OptionalTensor &bias,
                const Epilogue &epilogue);

// A layer's input that is row_weights * glu(h), and what is wanted of its gradients.
struct GatedInput {
    glu::Options glu{};
    Tensor row_weights{};
    bool wants_dh = false, wants_plain_dh = false, wants_transposed_dh = false;
    bool wants_drow_weights = false;
};

// The weight as it came, or its transposed copy. Only dx needs either.
struct SavedWeight {
    QuantizedCopy copy{};
    c10::SymInt in_features{};
    bool is_transposed = false; // and so is its gradient
};

struct Backward {
    Rows dx; // or dh. Unless x is gathered or gated, rows in no group are 0.
    Tensor drow_weights;
    Tensor dweight; // with a main_grad, only a receipt for linear::placeholder()
};

// `x` has values: h's for a gated input, and otherwise only for dweight.
Backward backward(const Pass &pass, const Rows &dy, const Rows &x, const SavedWeight &weight,
                  at::ScalarType dtype, const GatedInput *gated = nullptr);

// ---- autograd.cpp

// One linear layer of every expert.
struct Stack {
    variable_list weights; // one [E, n, k], or a list of E matrices
    OptionalTensor bias{}, main_grad{}, keeper{};
    bool is_list = false;
};

Tensor apply_grouped_linear(const Tensor &x, const Tensor &group_sizes, const Stack &stack,
                            const Precision &precision);
Tensor apply_experts(const Tensor &x, const Tensor &experts, const Tensor &weights,
                     const Stack &gate_up, const Stack &down, const glu::Options &glu,
                     const Precision &precision);

} // namespace turbofan::experts
