// The collectives of a layer whose weight is split by rows. They are torch's functional ones, which
// run beside later kernels, and which compilers know.
#include <ATen/TensorSubclassLikeUtils.h>

#include "common/registration.h"
#include "linear.h"

namespace turbofan::linear {
namespace {

Tensor call_collective(const char *name, torch::jit::Stack arguments) {
    const std::string qualified = std::string("_c10d_functional::") + name;
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), "");
    op.schema().checkAndNormalizeInputs(arguments); // newer releases have more, with defaults
    op.callBoxed(arguments);
    return std::move(arguments[0]).toTensor();
}

} // namespace

Exchange start_gather(const Ranks &ranks, const Tensor &own_rows) {
    if (!ranks.split_tokens) return {own_rows};
    return {call_collective("all_gather_into_tensor",
                            {own_rows.contiguous(), ranks.count, ranks.group_name}),
            true};
}

Exchange start_sum(const Ranks &ranks, const Tensor &partial) {
    if (ranks.count == 1) return {partial};
    if (ranks.split_tokens)
        return {call_collective("reduce_scatter_tensor",
                                {partial, "sum", ranks.count, ranks.group_name}),
                true};
    // The form that copies is the one that can be traced. Inductor drops its copy again.
    const char *name = at::isTensorSubclassLike(partial) ? "all_reduce" : "all_reduce_";
    return {call_collective(name, {partial, "sum", ranks.group_name}), true};
}

Tensor finish_exchange(const Exchange &exchange) {
    return exchange.is_running ? call_collective("wait_tensor", {exchange.result})
                               : exchange.result;
}

} // namespace turbofan::linear
