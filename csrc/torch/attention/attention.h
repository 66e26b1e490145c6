// What attention's parts offer each other, and families that build on attention.
#pragma once

#include "common/registration.h"
#include "options.h"

namespace turbofan::attention {

// ---- meta.cpp: checks, and the results' shapes and strides. Sizes may be symbolic.

using Results = std::array<Tensor, 4>;        // out, lse, probs, remainder
using InputGradients = std::array<Tensor, 5>; // of q, k, v, bias and sink

void check_backend_name(const char *source, std::string_view name);
void check_arguments(const Arguments &x);
void check_options(const Arguments &x); // of q, k and v, only the heads and their dims
Results empty_results(const Arguments &x);
Results forward_meta(const Arguments &x);
InputGradients backward_meta(const Arguments &x, const BackwardArguments &b);
c10::SymDimVector lse_shape(const Arguments &x);
Tensor empty_remainder(const Arguments &x); // undefined unless x wants and has one

// A tensor's dimensions, from outermost to innermost in memory. The last stays last.
c10::DimVector memory_order(const Tensor &t);

// ---- run.cpp: real tensors

inline float scale_of(std::optional<double> given, const Tensor &q) {
    return static_cast<float>(given.value_or(1 / std::sqrt(static_cast<double>(q.size(-1)))));
}

// A checked call. q, k, v and out are [batch, seq, heads, dim] views, and lse is
// [batch, heads, seq], with a batch of 1 in a varlen call.
struct Problem {
    const Arguments &given;
    Tensor q, k, v, out, lse;
    Tensor probs; // optional
    // A block of a ring runs beside an exchange, and its backward has the whole ring's out and lse.
    bool is_block = false;
    OptionalTensor shifts; // as in tfan_attn_params
    Tensor remainder;      // optional, contiguous: [batch, heads, seq, bytes]

    [[nodiscard]] float scale() const { return scale_of(given.scale, q); }
};

// Shaped as in Problem. All but dout are optional; dbias and dsink are contiguous and fp32.
struct Gradients {
    Tensor dout, dlse, dq, dk, dv, dbias, dsink;
};

// q, k and v, or their gradients, as Problem has them. Absent ones stay so.
std::array<Tensor, 3> separate(const Arguments &x, const Tensor &q, const Tensor &k,
                               const Tensor &v);
Tensor with_batch(const Arguments &x, const Tensor &t);
Problem problem_of(const Arguments &x, const Tensor &out = {}, const Tensor &lse = {},
                   const Tensor &remainder = {});

inline tfan_attn_tensor view_of(const Tensor &t) {
    if (!t.defined()) return {};
    const auto stride = [&](int dim) { return t.size(dim) > 1 ? t.stride(dim) : 8; };
    return {data_of(t), stride(0), stride(1), stride(2)};
}

struct Backend;
const Backend &backend_for(const Problem &problem);

// Raises what run_forward would, with no results and no launch.
void check_call(const Backend &backend, const Problem &problem);
void run_forward(const Backend &backend, const Problem &problem);
void run_backward(const Backend &backend, const Problem &problem, const Gradients &g);

Results forward(const Arguments &x);
InputGradients backward(const Arguments &x, const BackwardArguments &b);

// What tfan_attn_check_sequences reads, in host memory.
struct HostSequences {
    std::vector<Tensor> copies;
    tfan_attn_params params{};

    explicit HostSequences(const Arguments &x);
};

// ---- autograd.cpp: private operators, whose arguments start with SHARED_FIELDS

// A kernel that works on the dispatcher's stack.
torch::CppFunction boxed(std::function<void(const c10::OperatorHandle &, Stack &)> kernel);

// A kernel pops its arguments and pushes its results. Undefined ones are None on the stack.
using Kernel = void (*)(Stack &);
void push_results(Stack &stack, c10::ArrayRef<Tensor> results);

void define_private(torch::Library &library, const char *name, const std::string &arguments,
                    const char *results, Kernel real, Kernel meta);
// `record` applies the autograd Function, and runs only if a gradient is needed.
void define_forward(torch::Library &library, const char *name, const std::string &arguments,
                    const char *results, Kernel real, Kernel meta, Kernel record);
void define_backward(torch::Library &library, const char *name, const std::string &arguments,
                     Kernel real, Kernel meta);

c10::OperatorHandle handle_of(const char *name);
variable_list results_of(const c10::OperatorHandle &op, Stack &arguments);
variable_list dispatch_forward(const Arguments &x); // _attn_fwd

// x, wanting a remainder if its backward will sum dout * out.
Arguments for_training(Arguments x);

void save_call(AutogradContext *ctx, const Arguments &x, const Tensor &out, const Tensor &lse,
               const Tensor &remainder);
std::pair<Arguments, BackwardArguments> saved_call(AutogradContext *ctx); // without dout and dlse

// ---- ops.cpp: public operators

struct Request : Arguments {
    bool wants_lse = false;
};

// How q, k and v arrive: their part of the schema, and what takes them off the stack.
struct Form {
    const char *schema;
    void (*pop)(Stack &, Arguments &);
};
extern const Form DENSE, VARLEN;

std::string_view automatic_backend(); // what "auto" means under torch's switches
at::ScalarType dtype_under_autocast(const Tensor &t);

// The arguments are `inputs`, which `kernel` pops, and then PUBLIC_OPTIONS, which fill its request.
void define_public(torch::Library &library, const char *name, const std::string &inputs,
                   const char *result, std::function<c10::IValue(Request &, Stack &)> kernel);

// Draws any seed that is missing, runs a private forward, and returns the results that x asks for.
variable_list attend(Request &x, c10::function_ref<variable_list(const Arguments &)> dispatch);

} // namespace turbofan::attention
