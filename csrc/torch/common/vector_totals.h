// Lets a backward add the gradients of two vectors, such as a norm's, to Megatron's main_grad.
//
// Megatron's hook would add each with a launch of its own. It is given a zero instead and no mark,
// so it still adds the gradients of a vector's other uses.
#pragma once

#include "registration.h"

namespace turbofan {

class VectorTotals {
  public:
    // Each vector's place among the tensors that the function was given, if it needs a gradient.
    using Edges = std::array<std::optional<size_t>, 2>;

    std::array<Tensor, 2> totals;     // where there are any, one for each edge
    tfan_accumulation accumulation{}; // rounds to the vectors' dtype, so the bits are the hook's

    // Finds none if other code could see those gradients, or if one of the backward's `operands`
    // needs the dispatcher, which the additions go around.
    template <typename Function>
    static VectorTotals find(const AutogradContext *ctx, Edges edges, at::TensorList operands) {
        const auto running = torch::autograd::get_current_node();
        auto *node = dynamic_cast<torch::autograd::CppNode<Function> *>(running.get());
        // Compiled autograd runs a backward without its node.
        return node && &node->ctx_ == ctx ? behind(*node, edges, operands) : VectorTotals();
    }

    explicit operator bool() const { return accumulation.adds; }

    // What the backward returns for that vector.
    [[nodiscard]] Tensor zero(size_t number) const { return zeros_[number]; }

  private:
    std::array<Tensor, 2> zeros_;

    static VectorTotals behind(torch::autograd::Node &node, Edges edges, at::TensorList operands);
};

} // namespace turbofan
