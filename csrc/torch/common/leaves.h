// Who sees a gradient that a backward returns.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>

namespace turbofan {

// The leaf to which `edge` leads directly, or null if it has a hook that is shown its gradient.
// A hook after the accumulation, such as Megatron's, does not count.
inline torch::autograd::AccumulateGrad *unhooked_leaf(const torch::autograd::Edge &edge) {
    auto *leaf = dynamic_cast<torch::autograd::AccumulateGrad *>(edge.function.get());
    const bool is_unhooked = leaf && leaf->pre_hooks().empty() &&
                             leaf->tensor_pre_hooks().empty() &&
                             !leaf->tensor_post_acc_grad_hooks();
    return is_unhooked ? leaf : nullptr;
}

} // namespace turbofan
