// _attn_fwd and _attn_bwd, which every public attention operator is made of, under autograd and
// autocast.
#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros_like.h>

#include "attention.h"

namespace turbofan::attention {
namespace {

// How many of FIELDS, from the first on, autocast casts, and how many are differentiable.
constexpr size_t CAST_FIELDS = 3, DIFFERENTIABLE_FIELDS = std::tuple_size_v<InputGradients>;

std::span<c10::IValue> first_arguments(const c10::OperatorHandle &op, Stack &stack, size_t count) {
    return std::span(stack).last(op.schema().arguments().size()).first(count);
}

torch::CppFunction autocast_kernel(c10::DeviceType device) {
    return boxed([=](const c10::OperatorHandle &op, Stack &stack) {
        const c10::impl::ExcludeDispatchKeyGuard below_autocast(
            at::autocast::get_autocast_dispatch_key_from_device_type(device));
        const at::ScalarType dtype = at::autocast::get_autocast_dtype(device);
        for (c10::IValue &value : first_arguments(op, stack, CAST_FIELDS))
            if (value.isTensor())
                value = at::autocast::cached_cast(dtype, value.toTensor(), device);
        op.callBoxed(stack);
    });
}

torch::CppFunction autograd_kernel(Kernel record) {
    return boxed([=](const c10::OperatorHandle &op, Stack &stack) {
        for (const c10::IValue &value : first_arguments(op, stack, DIFFERENTIABLE_FIELDS))
            if (value.isTensor() && needs_gradient(value.toTensor())) return record(stack);
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        op.callBoxed(stack);
    });
}

struct Attention : torch::autograd::Function<Attention> {
    // The first five are x's differentiable tensors again, where autograd can see them. The results
    // are out and lse; `all` gets the operator's.
    static variable_list forward(AutogradContext *ctx, const Tensor &, const OptionalTensor &,
                                 const OptionalTensor &, const OptionalTensor &,
                                 const OptionalTensor &, const Arguments &x, Results *all) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        std::ranges::move(dispatch_forward(x), all->begin());
        const auto &[out, lse, probs, remainder] = *all;
        save_call(ctx, x, out, lse, remainder);
        ctx->set_materialize_grads(false);
        return {out, lse};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        static const c10::OperatorHandle op = handle_of("turbofan::_attn_bwd");
        auto [x, b] = saved_call(ctx);
        b.dout = grads[0].defined() ? grads[0] : at::zeros_like(b.out);
        b.dlse = if_defined(grads[1]);
        Stack stack;
        push_fields(stack, SHARED_FIELDS, x);
        push_fields(stack, BACKWARD_FIELDS, b);
        variable_list results = results_of(op, stack);
        results.resize(DIFFERENTIABLE_FIELDS + 2);
        return results;
    }
};

Results record_forward(const Arguments &x) {
    Results all;
    std::ranges::move(Attention::apply(x.q, x.k, x.v, x.bias, x.sink, for_training(x), &all),
                      all.begin());
    return all;
}

template <auto Forward> void forward_kernel(Stack &stack) {
    push_results(stack, Forward(pop_fields<Arguments>(stack, FIELDS)));
}

template <auto Backward> void backward_kernel(Stack &stack) {
    const auto b = pop_fields<BackwardArguments>(stack, BACKWARD_FIELDS);
    push_results(stack, Backward(pop_fields<Arguments>(stack, SHARED_FIELDS), b));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define_forward(library, "_attn_fwd", schema_of(FIELDS),
                   "Tensor? out, Tensor? lse, Tensor? probs, Tensor? remainder",
                   forward_kernel<forward>, forward_kernel<forward_meta>,
                   forward_kernel<record_forward>);
    define_backward(library, "_attn_bwd",
                    c10::str(schema_of(SHARED_FIELDS), ", ", schema_of(BACKWARD_FIELDS)),
                    backward_kernel<backward>, backward_kernel<backward_meta>);
}

} // namespace

torch::CppFunction boxed(std::function<void(const c10::OperatorHandle &, Stack &)> kernel) {
    struct Functor : c10::OperatorKernel {
        decltype(kernel) run;

        void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet, Stack *stack) const {
            run(op, *stack);
        }
    };
    auto functor = std::make_unique<Functor>();
    functor->run = std::move(kernel);
    return torch::CppFunction::makeFromBoxedFunctor(std::move(functor));
}

void push_results(Stack &stack, c10::ArrayRef<Tensor> results) {
    for (const Tensor &result : results) stack.emplace_back(if_defined(result));
}

void define_private(torch::Library &library, const char *name, const std::string &arguments,
                    const char *results, Kernel real, Kernel meta) {
    using c10::DispatchKey;
    define(library, c10::str(name, "(", arguments, ") -> (", results, ")").c_str());
    for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::Meta}) {
        const Kernel kernel = key == DispatchKey::Meta ? meta : real;
        library.impl(name, key,
                     boxed([=](const c10::OperatorHandle &, Stack &stack) { kernel(stack); }));
    }
}

void define_forward(torch::Library &library, const char *name, const std::string &arguments,
                    const char *results, Kernel real, Kernel meta, Kernel record) {
    define_private(library, name, arguments, results, real, meta);
    library.impl(name, c10::DispatchKey::Autograd, autograd_kernel(record));
    library.impl(name, c10::DispatchKey::AutocastCPU, autocast_kernel(at::kCPU));
    library.impl(name, c10::DispatchKey::AutocastCUDA, autocast_kernel(at::kCUDA));
}

void define_backward(torch::Library &library, const char *name, const std::string &arguments,
                     Kernel real, Kernel meta) {
    define_private(library, name, arguments,
                   "Tensor? dq, Tensor? dk, Tensor? dv, Tensor? dbias, Tensor? dsink", real, meta);
    refuse_double_backward(library, name);
}

c10::OperatorHandle handle_of(const char *name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

variable_list results_of(const c10::OperatorHandle &op, Stack &arguments) {
    op.callBoxed(arguments);
    variable_list results(arguments.size());
    for (size_t i = 0; i < results.size(); i++)
        if (arguments[i].isTensor()) results[i] = std::move(arguments[i]).toTensor();
    return results;
}

variable_list dispatch_forward(const Arguments &x) {
    static const c10::OperatorHandle op = handle_of("turbofan::_attn_fwd");
    Stack stack;
    push_fields(stack, FIELDS, x);
    return results_of(op, stack);
}

Arguments for_training(Arguments x) {
    x.wants_remainder |= any_needs_gradient(x.q, x.k, x.bias, x.sink);
    return x;
}

// Autograd keeps the tensors, each of which leaves `true` in its place among the other values.
void save_call(AutogradContext *ctx, const Arguments &x, const Tensor &out, const Tensor &lse,
               const Tensor &remainder) {
    Stack values;
    push_fields(values, SHARED_FIELDS, x);
    variable_list tensors;
    tensors.reserve(values.size());
    tensors.insert(tensors.end(), {out, lse, remainder});
    for (c10::IValue &value : values)
        if (value.isTensor()) tensors.push_back(std::exchange(value, true).toTensor());
    ctx->save_for_backward(std::move(tensors));
    ctx->saved_data["call"] = c10::ivalue::Tuple::create(std::move(values));
}

std::pair<Arguments, BackwardArguments> saved_call(AutogradContext *ctx) {
    const variable_list tensors = ctx->get_saved_variables();
    Stack values = ctx->saved_data["call"].toTupleRef().elements().vec();
    for (size_t i = 0, next = 3; i < values.size(); i++)
        if (SHARED_FIELDS[i].is_tensor() && !values[i].isNone()) values[i] = tensors[next++];
    auto x = pop_fields<Arguments>(values, SHARED_FIELDS);
    const auto wanted = needs_input_grads(
        ctx, {true, x.k.has_value(), x.v.has_value(), x.bias.has_value(), x.sink.has_value()});
    return {std::move(x), BackwardArguments{.out = tensors[0],
                                            .lse = tensors[1],
                                            .remainder = if_defined(tensors[2]),
                                            .wanted = wanted}};
}

} // namespace turbofan::attention
