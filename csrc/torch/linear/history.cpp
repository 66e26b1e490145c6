// Delayed scaling's operators.
//
// Their schemas leave out the writes to the history and its log, as native_batch_norm's does for
// its running statistics. A compiler that knew of them would refuse a checkpointed forward, and the
// backward of a second microbatch in flight.
#include <atomic>
#include <mutex>

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "common/registration.h"
#include "linear.h"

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
bool in_reentrant_checkpoint(bool grad_mode) { return !grad_mode && in_custom_function(); }

// A call's number is one more than the sequence number of an autograd node, or 0 for none.
//
// This kernel is in Python: the number of the outermost custom function whose forward is running,
// or of the outermost one in its backward that gave a number so.
int64_t function_in_python(bool) { return 0; }

uint64_t number_of_function(bool backward) {
    return dispatched<function_in_python>("turbofan::_number_of_function").call(backward);
}

// Threads count their nodes apart, so only one can have numbers: the first to run a checkpoint.
// This is autograd's id for it, which no later thread gets again.
std::atomic<uint64_t> numbered_thread;

// The node that it is part of. A compiled forward that records nothing has none, and takes the
// next: the last one is an earlier checkpoint's.
void describe_forward(tfan_amax_predict_params &p, bool grad_mode) {
    const bool is_reentrant = in_reentrant_checkpoint(grad_mode);
    p.is_checkpointed = is_reentrant || at::SavedTensorDefaultHooks::get_hooks().has_value();
    if (at::GradMode::is_enabled()) return;
    const uint64_t thread = at::RecordFunction::currentThreadId();
    uint64_t numbered = numbered_thread;
    if (!numbered && p.is_checkpointed) numbered_thread.compare_exchange_strong(numbered, thread);
    p.stops_predicting = p.is_checkpointed && numbered && numbered != thread;
    if (numbered && numbered != thread) return;
    p.number = is_reentrant ? number_of_function(false) : at::sequence_number::peek() + !grad_mode;
}

// The node that asks for it, unless an outer recompute made that. A leaf's has none, and wraps to
// 0. The backward that an outer recompute starts never keeps its graph, though the outer one may.
void describe_recompute(tfan_amax_predict_params &p) {
    thread_local bool outermost_keeps_graph = false;
    const auto node = torch::autograd::get_current_node();
    const uint64_t own = node && node->thread_id() == numbered_thread ? node->sequence_nr() + 1 : 0;
    const uint64_t function = number_of_function(true);
    const bool keeps_graph = torch::autograd::get_current_graph_task_keep_graph();
    p.number = function ? function : own;
    p.stops_predicting = !p.number && !node; // compiled autograd
    if (p.number == own) outermost_keeps_graph = keeps_graph;
    p.keeps_graph = keeps_graph || outermost_keeps_graph;
}

// On the CPU, nothing else keeps two threads from writing to a log at once.
std::mutex log_mutex;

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
    tfan_amax_predict_params p{.history = history_of(state, log),
                               .most_recent = most_recent,
                               .margin = margin,
                               .operands = {operand_of(x), operand_of(weight)},
                               .is_recompute = torch::autograd::get_current_graph_task_id() != -1,
                               .in_force = floats_of(in_force)};
    if (p.is_recompute)
        describe_recompute(p);
    else
        describe_forward(p, grad_mode);
    const std::scoped_lock lock(log_mutex);
    raise_unless_ok(tfan_amax_predict(&p, &call.device));
    return in_force;
}

void check_amaxes(const char *name, const Tensor &t, int64_t count, const Tensor &state) {
    check_same_dtype(name, t, "history", state);
    TORCH_CHECK_VALUE(t.sym_numel() == count, name, " has shape ", t.sym_sizes(), "; it must hold ",
                      count, " amaxes");
}

template <bool IsMeta>
Tensor gradient_amax(const Tensor &source, const Tensor &state, const OptionalTensor &log,
                     bool most_recent, int64_t margin) {
    check_history(state, log, "source", source);
    Tensor amax = at::empty({}, state.options());
    if (IsMeta) return amax;
    const Call call(state);
    const tfan_amax_predict_params p{.history = history_of(state, log),
                                     .most_recent = most_recent,
                                     .margin = margin,
                                     .gradient_amax = floats_of(amax)};
    raise_unless_ok(tfan_amax_predict(&p, &call.device));
    return amax;
}

template <bool IsMeta>
void record_kernel(const Tensor &state, const OptionalTensor &log, bool most_recent, int64_t margin,
                   const Tensor &used, const Tensor &x_amax, const Tensor &weight_amax,
                   const Tensor &dy_amax) {
    check_history(state, log, "dy_amax", dy_amax);
    check_amaxes("used", used, 3, state);
    check_amaxes("x_amax", x_amax, 1, state);
    check_amaxes("weight_amax", weight_amax, 1, state);
    check_amaxes("dy_amax", dy_amax, 1, state);
    if (IsMeta) return;
    const Call call(state);
    const Tensor in_force = used.contiguous();
    const tfan_amax_record_params p{history_of(state, log),
                                    floats_of(in_force),
                                    {floats_of(x_amax), floats_of(weight_amax), floats_of(dy_amax)},
                                    most_recent,
                                    margin};
    const std::scoped_lock lock(log_mutex);
    raise_unless_ok(tfan_amax_record(&p, &call.device));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_number_of_function(bool backward) -> int");
    define(library, "_amaxes_in_force(Tensor x, Tensor weight, Tensor state, Tensor? log, "
                    "bool most_recent, int margin, bool grad_mode=True) -> Tensor");
    implement<amaxes_in_force<false>, amaxes_in_force<true>>(library, "_amaxes_in_force");
    refuse_double_backward(library, "_amaxes_in_force");

    define(library, "_gradient_amax(Tensor source, Tensor state, Tensor? log, bool most_recent, "
                    "int margin) -> Tensor");
    implement<gradient_amax<false>, gradient_amax<true>>(library, "_gradient_amax");
    refuse_double_backward(library, "_gradient_amax");

    define(library, "_record_amaxes(Tensor state, Tensor? log, bool most_recent, int margin, "
                    "Tensor used, Tensor x_amax, Tensor weight_amax, Tensor dy_amax) -> ()");
    implement<record_kernel<false>, record_kernel<true>>(library, "_record_amaxes");
}

} // namespace

Tensor amaxes_for_forward(const Tensor &x, const Tensor &weight, const History &history,
                          bool grad_mode) {
    if (!history.state.defined()) return {};
    return dispatched<amaxes_in_force<false>>("turbofan::_amaxes_in_force")
        .call(as_matrix(x), weight, history.state, history.log, history.most_recent, history.margin,
              grad_mode);
}

Tensor predict_gradient_amax(const History &history, const Tensor &source) {
    return dispatched<gradient_amax<false>>("turbofan::_gradient_amax")
        .call(source, history.state, history.log, history.most_recent, history.margin);
}

void record_amaxes(const Pass &pass, const Tensor &dy_amax) {
    const History &history = pass.settings.history;
    dispatched<record_kernel<false>>("turbofan::_record_amaxes")
        .call(history.state, history.log, history.most_recent, history.margin, pass.in_force,
              pass.x_amax, pass.weight_amax, dy_amax);
}

} // namespace turbofan::linear
