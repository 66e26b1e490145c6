// Delayed scaling's two operators.
//
// Their schemas leave out the writes to the history and its log, as native_batch_norm's does for
// its running statistics. A compiler that knew of them would refuse a checkpointed forward, and the
// backward of a second microbatch in flight.
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/graph_task.h>

#include "common/registration.h"
#include "linear.h"
#include "quantize/quantize.h"

namespace turbofan::linear {
namespace {

void check_history(const Tensor &state, const OptionalTensor &log, const char *first_name,
                   const Tensor &first) {
    check_dtype("history", state, at::kFloat, first_name, first);
    TORCH_CHECK_VALUE(state.dim() == 2 && state.sym_size(0) == 3 && state.is_contiguous(),
                      "history has shape ", state.sym_sizes(), " and strides ", state.sym_strides(),
                      "; it must be a contiguous [3, 1 + length]");
    if (!log) return;
    check_dtype("log", *log, at::kByte, first_name, first);
    check_shape("log", *log, {int64_t{TFAN_AMAX_LOG_BYTES}}, "its size in bytes");
    TORCH_CHECK_VALUE(log->is_contiguous(), "log has strides ", log->sym_strides(),
                      "; it must be contiguous");
}

float *floats_of(const Tensor &t) { return static_cast<float *>(data_of(t)); }

tfan_amax_history history_of(const Tensor &state, const OptionalTensor &log) {
    return {floats_of(state), state.size(1) - 1, log ? data_of(*log) : nullptr};
}

tfan_amax_operand operand_of(const Tensor &t) {
    return {data_of(t), t.size(0), t.size(1), t.stride(0), t.stride(1), dtype_of(t)};
}

// A checkpoint is a pair of saved-tensor hooks, or a custom function that records nothing. A
// compiled forward that records is such a function too, hence `grad_mode` from the time of tracing.
bool is_checkpointed(bool grad_mode) {
    return at::SavedTensorDefaultHooks::get_hooks().has_value() ||
           (!grad_mode && in_custom_function());
}

// Every kind of checkpointing recomputes inside a backward pass. That is asked here and not while
// tracing, since a compiled forward serves both runs.
template <bool IsMeta>
Tensor amaxes_in_force(const Tensor &x, const Tensor &weight, const Tensor &state,
                       const OptionalTensor &log, bool most_recent, int64_t margin,
                       bool grad_mode) {
    check_floating("x", x, "x", x);
    check_floating("weight", weight, "x", x);
    TORCH_CHECK_VALUE(x.dim() == 2 && weight.dim() == 2, "x and weight have shapes ", x.sym_sizes(),
                      " and ", weight.sym_sizes(), "; both must be matrices");
    check_history(state, log, "x", x);
    Tensor in_force = at::empty({3}, state.options());
    if (IsMeta) return in_force;
    const Call call(x);
    const bool is_recompute = torch::autograd::get_current_graph_task_id() != -1;
    const tfan_amax_predict_params p{
        .history = history_of(state, log),
        .most_recent = most_recent,
        .margin = margin,
        .operands = {operand_of(x), operand_of(weight)},
        .is_checkpointed = is_checkpointed(grad_mode),
        .is_recompute = is_recompute,
        .keeps_graph = is_recompute && torch::autograd::get_current_graph_task_keep_graph(),
        .in_force = floats_of(in_force)};
    raise_unless_ok(tfan_amax_predict(&p, &call.device));
    return in_force;
}

void check_amaxes(const char *name, const Tensor &t, int64_t count, const Tensor &state) {
    check_same_dtype(name, t, "history", state);
    TORCH_CHECK_VALUE(t.sym_numel() == count, name, " has shape ", t.sym_sizes(), "; it must hold ",
                      count, " amaxes");
}

// Quantises dy by its history, and records this pass.
template <bool IsMeta>
QuantizedResults quantize_and_record(const Tensor &dy, bool plain, bool transposed, bool e5m2,
                                     const Tensor &state, const OptionalTensor &log,
                                     bool most_recent, int64_t margin, const Tensor &used,
                                     const Tensor &x_amax, const Tensor &weight_amax) {
    check_history(state, log, "dy", dy);
    check_amaxes("used", used, 3, state);
    check_amaxes("x_amax", x_amax, 1, state);
    check_amaxes("weight_amax", weight_amax, 1, state);
    const Rounding rounding{.amax = at::empty({}, state.options())};
    const Quantized q = quantize::empty_for(
        dy, layout_of({TFAN_E4M3, TFAN_PER_TENSOR}, Role::GRADIENT, plain, transposed, e5m2),
        rounding);
    // A copy that is left out comes back empty: Inductor's C++ wrapper takes no undefined result.
    QuantizedResults results = q.results();
    std::apply([&](auto &...t) { ((t = t.defined() ? t : at::empty({0}, state.options())), ...); },
               results);
    if (IsMeta) return results;

    const Call call(dy);
    const tfan_amax_predict_params prediction{.history = history_of(state, log),
                                              .most_recent = most_recent,
                                              .margin = margin,
                                              .gradient_amax = floats_of(*rounding.amax)};
    raise_unless_ok(tfan_amax_predict(&prediction, &call.device));
    quantize::write(q.params(), dy, rounding);
    const Tensor in_force = used.contiguous();
    const tfan_amax_record_params record{
        history_of(state, log),
        floats_of(in_force),
        {floats_of(x_amax), floats_of(weight_amax), floats_of(q.amax)},
        most_recent,
        margin};
    raise_unless_ok(tfan_amax_record(&record, &call.device));
    return results;
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_amaxes_in_force(Tensor x, Tensor weight, Tensor state, Tensor? log, "
                    "bool most_recent, int margin, bool grad_mode=True) -> Tensor");
    implement<amaxes_in_force<false>, amaxes_in_force<true>>(library, "_amaxes_in_force");
    refuse_double_backward(library, "_amaxes_in_force");

    const char *name = "_quantize_and_record";
    define(library, "_quantize_and_record(Tensor dy, bool plain, bool transposed, bool e5m2, "
                    "Tensor state, Tensor? log, bool most_recent, int margin, Tensor used, "
                    "Tensor x_amax, Tensor weight_amax) "
                    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)");
    implement<quantize_and_record<false>, quantize_and_record<true>>(library, name);
    refuse_double_backward(library, name);
}

} // namespace

Tensor amaxes_for_forward(const Tensor &x, const Tensor &weight, const History &history,
                          bool grad_mode) {
    if (!history.state.defined()) return {};
    return dispatched<amaxes_in_force<false>>("turbofan::_amaxes_in_force")
        .call(x, weight, history.state, history.log, history.most_recent, history.margin,
              grad_mode);
}

Quantized quantize_delayed_gradient(const Tensor &dy, const QuantizedLayout &layout,
                                    const Pass &pass) {
    const History &history = pass.settings.history;
    return Quantized::from_results(
        layout,
        dispatched<quantize_and_record<false>>("turbofan::_quantize_and_record")
            .call(dy, layout.plain.is_wanted(), layout.transposed.is_wanted(),
                  layout.format == TFAN_E5M2, history.state, history.log, history.most_recent,
                  history.margin, pass.in_force, pass.x_amax, pass.weight_amax));
}

} // namespace turbofan::linear
