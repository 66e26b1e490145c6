#include "vector_totals.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/graph_task.h>

#include "leaves.h"

namespace turbofan {
namespace {

// Its kernel is in Python, once turbofan.megatron is imported: the vector's main_grad if we may add
// to it, and whether Megatron's hook insists on a gradient.
std::tuple<OptionalTensor, bool> find_in_python(const Tensor &) { return {}; }

bool needs_dispatcher(const Tensor &t) {
    constexpr c10::DispatchKeySet LAZY({c10::DispatchKey::ZeroTensor, c10::DispatchKey::Negative});
    return t.defined() && (at::isTensorSubclassLike(t) || t.key_set().has_any(LAZY));
}

// Not autograd.grad(), nor a backward for some inputs or for a second derivative.
bool is_plain_backward() {
    const auto *chosen = torch::autograd::get_current_graph_task_exec_info();
    return chosen && chosen->empty() && !at::GradMode::is_enabled();
}

bool can_hold(const Tensor &total, const Tensor &vector) {
    const at::ScalarType type = total.scalar_type();
    return !needs_dispatcher(total) && total.device() == vector.device() &&
           total.sizes() == vector.sizes() && total.is_contiguous() &&
           (type == at::kFloat || type == at::kBFloat16 || type == at::kHalf);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_find_main_grad(Tensor vector) -> (Tensor?, bool)");
}

} // namespace

VectorTotals VectorTotals::behind(torch::autograd::Node &node, Edges edges,
                                  at::TensorList operands) {
    const auto &ask = dispatched<find_in_python>("turbofan::_find_main_grad");
    if (!ask.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
        !is_plain_backward() || !node.post_hooks().empty() ||
        std::ranges::any_of(operands, needs_dispatcher))
        return {};
    VectorTotals found;
    for (size_t i = 0; i < edges.size(); i++) {
        const std::optional<size_t> &edge = edges[i];
        if (!edge) continue;
        auto *leaf = unhooked_leaf(node.next_edge(*edge));
        const bool has_megatrons_hook = leaf && !leaf->post_hooks().empty();
        if (!has_megatrons_hook || needs_dispatcher(leaf->variable)) return {};
        const Tensor &vector = leaf->variable;
        const auto [total, needs_gradient] = ask.call(vector);
        if (!total || !can_hold(*total, vector)) return {};
        // One launch makes both additions, which would race for a shared vector.
        if (data_of(*total) == data_of(found.totals[0])) return {};
        if (found && found.accumulation.rounding != dtype_of(vector)) return {};
        found.accumulation = {true, dtype_of(vector)};
        found.totals[i] = *total;
        if (needs_gradient)
            found.zeros_[i] = at::zeros(vector.sizes(), vector.options().layout(at::kSparse));
    }
    return found;
}

} // namespace turbofan
