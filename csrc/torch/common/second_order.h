// Makes a second derivative raise where it would otherwise be left out without a word.
//
// refuse_double_backward() is enough for a backward operator that takes its forward's own inputs
// or results. One that takes copies, quantised or from other ranks, has no path to those inputs,
// and autograd.grad() never visits a node that has no path to the inputs that it was given.
#pragma once

#include "registration.h"

namespace turbofan {

struct Undifferentiable : torch::autograd::Function<Undifferentiable> {
    static Tensor forward(AutogradContext *ctx, const char *name, const Tensor &gradient,
                          at::TensorList) {
        ctx->saved_data["name"] = name;
        return gradient.tensor_data();
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &) {
        TORCH_CHECK(false, "derivative for ", ctx->saved_data["name"].toStringRef(),
                    " is not implemented");
    }
};

// For the end of a backward. Under create_graph=True, each of `results` then depends on the
// `incoming` gradients and, through the running node, on all inputs of the forward.
inline void refuse_second_order(const char *name, variable_list &results,
                                const variable_list &incoming) {
    if (!at::GradMode::is_enabled()) return;
    const auto node = torch::autograd::get_current_node();
    TORCH_CHECK(node, name, " does not support create_graph=True under compiled autograd");
    variable_list sources{at::empty({0}, incoming[0].options())};
    torch::autograd::impl::set_gradient_edge(sources[0], {node, 0});
    sources.insert(sources.end(), incoming.begin(), incoming.end());
    for (Tensor &result : results)
        if (result.defined())
            result = Undifferentiable::apply(name, result, at::TensorList(sources));
}

} // namespace turbofan
