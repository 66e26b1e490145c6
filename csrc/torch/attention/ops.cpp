// The public attention operators. They differ only in how q, k and v arrive, and in FP8.
#include <ATen/autocast_mode.h>
#include <ATen/core/functional.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include "backend.h"

namespace turbofan::attention {
namespace {

// ---- Options

using Setter = std::function<void(Request &, c10::IValue &&)>;

Setter setter_of(const c10::Argument &option) {
    if (option.name() == "return_lse")
        return [](Request &x, c10::IValue &&value) { x.wants_lse = value.toBool(); };
    if (option.name() == "window_size")
        return [](Request &x, c10::IValue &&value) {
            const c10::DimVector window = value.toDimVector();
            TORCH_CHECK_VALUE(window.size() == 2, "window_size is ", at::IntArrayRef(window),
                              "; it must be (left, right)");
            x.window_left = window[0];
            x.window_right = window[1];
        };
    const auto *field = std::ranges::find(FIELDS, option.name(), &Field<Arguments>::public_name);
    TORCH_INTERNAL_ASSERT(field != std::end(FIELDS), "no field takes the option ", option.name());
    return [field](Request &x, c10::IValue &&value) { field->set(x, std::move(value)); };
}

Request pop_options(Stack &stack) {
    static const std::vector<Setter> setters = c10::fmap(
        torch::schema(c10::str("options(", PUBLIC_OPTIONS, ") -> ()").c_str()).arguments(),
        setter_of);
    Request x;
    auto value = stack.end() - std::ssize(setters);
    for (const Setter &set : setters) set(x, std::move(*value++));
    torch::jit::drop(stack, setters.size());
    check_backend_name("backend", x.backend);
    if (x.backend == "auto") x.backend = automatic_backend();
    return x;
}

// Only the gradients of q and the bias can differ from run to run.
void drop_idle_determinism(Arguments &x) { x.deterministic &= any_needs_gradient(x.q, x.bias); }

// ---- Inputs

// Below here, None in place of k or v would mean that they are packed.
Tensor required(const char *name, const Tensor &t, const Tensor &q) {
    check_on_device(name, t, "q", q);
    return t;
}

void pop_dense(Stack &stack, Arguments &x) {
    Tensor q, k, v;
    torch::jit::pop(stack, q, k, v);
    x.q = required("q", q, q);
    x.k = required("k", k, q);
    x.v = required("v", v, q);
}

void pop_qkvpacked(Stack &stack, Arguments &x) {
    const Tensor qkv = torch::jit::pop(stack).toTensor();
    x.q = required("qkv", qkv, qkv);
}

void pop_kvpacked(Stack &stack, Arguments &x) {
    Tensor q, kv;
    torch::jit::pop(stack, q, kv);
    x.q = required("q", q, q);
    x.k = required("kv", kv, q);
}

// The kernels find their work from the offsets, so the longest lengths go no further.
void check_longest(const char *name, const c10::SymInt &longest) {
    TORCH_CHECK_VALUE(!TORCH_GUARD_OR_FALSE(longest.sym_lt(0)), name, " is ", longest,
                      "; it must not be negative");
}

template <auto PopInputs> void pop_varlen(Stack &stack, Arguments &x) {
    Tensor offsets_q, offsets_k;
    c10::SymInt longest_q, longest_k;
    torch::jit::pop(stack, offsets_q, offsets_k, longest_q, longest_k);
    PopInputs(stack, x);
    x.offsets_q = required("cu_seqlens_q", offsets_q, x.q);
    x.offsets_k = required("cu_seqlens_k", offsets_k, x.q);
    check_longest("max_seqlen_q", longest_q);
    check_longest("max_seqlen_k", longest_k);
}

void pop_varlen_qkvpacked(Stack &stack, Arguments &x) {
    Tensor offsets;
    c10::SymInt longest;
    torch::jit::pop(stack, offsets, longest);
    pop_qkvpacked(stack, x);
    check_dtype("cu_seqlens", offsets, at::kInt, "qkv", x.q);
    check_dimensions("cu_seqlens", offsets, 1, "sequences + 1");
    check_longest("max_seqlen", longest);
    x.offsets_q = x.offsets_k = offsets;
}

// ---- Operators

void define_attention(torch::Library &library, const char *name, Form form, bool fp8 = false) {
    define_public(library, name, form.schema, "Tensor[]", [=](Request &x, Stack &stack) {
        x.fp8 = fp8;
        form.pop(stack, x);
        return attend(x, dispatch_forward);
    });
}

// A tensor with the shape and dtype that autocast would give `t`, and no contents.
Tensor as_autocast_would(const Tensor &t) {
    const at::ScalarType dtype = dtype_under_autocast(t);
    return dtype == t.scalar_type() ? t : at::empty({}, t.options().dtype(dtype)).expand(t.sizes());
}

std::string attention_backend(Request &x, Stack &stack) {
    torch::jit::pop(stack, x.offsets_q, x.offsets_k);
    pop_dense(stack, x);
    drop_idle_determinism(x);
    x.q = as_autocast_would(x.q);
    x.k = as_autocast_would(x.keys());
    x.v = as_autocast_would(x.values());
    check_arguments(x);
    const Problem problem = problem_of(x);
    const Backend &backend = backend_for(problem);
    if (!x.q.is_meta()) check_call(backend, problem);
    return backend.name;
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define_attention(library, "flash_attn_func", DENSE);
    define_attention(library, "flash_attn_qkvpacked_func", {"Tensor qkv", pop_qkvpacked});
    define_attention(library, "flash_attn_kvpacked_func", {"Tensor q, Tensor kv", pop_kvpacked});
    define_attention(library, "flash_attn_varlen_func", VARLEN);
    define_attention(library, "flash_attn_varlen_qkvpacked_func",
                     {"Tensor qkv, Tensor cu_seqlens, SymInt max_seqlen", pop_varlen_qkvpacked});
    define_attention(library, "flash_attn_varlen_kvpacked_func",
                     {"Tensor q, Tensor kv, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
                      "SymInt max_seqlen_q, SymInt max_seqlen_k",
                      pop_varlen<pop_kvpacked>});
    define_attention(library, "flash_attn_fp8_func", DENSE, /*fp8=*/true);
    define_attention(library, "_flash_attn_varlen_fp8_func", VARLEN, /*fp8=*/true);
    define_public(library, "attention_backend",
                  c10::str(DENSE.schema, ", Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None"),
                  "str", attention_backend);
}

} // namespace

constexpr Form DENSE{"Tensor q, Tensor k, Tensor v", pop_dense};
constexpr Form VARLEN{"Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
                      "SymInt max_seqlen_q, SymInt max_seqlen_k",
                      pop_varlen<pop_dense>};

std::string_view automatic_backend() {
    return cudnn_is_switched_on() ? "auto" : AUTO_WITHOUT_CUDNN;
}

at::ScalarType dtype_under_autocast(const Tensor &t) {
    const c10::DeviceType device = t.device().type();
    const bool is_cast = !t.is_meta() && at::autocast::is_autocast_enabled(device) &&
                         at::autocast::is_eligible(t, device);
    return is_cast ? at::autocast::get_autocast_dtype(device) : t.scalar_type();
}

void define_public(torch::Library &library, const char *name, const std::string &inputs,
                   const char *result, std::function<c10::IValue(Request &, Stack &)> kernel) {
    define(library, c10::str(name, "(", inputs, ", ", PUBLIC_OPTIONS, ") -> ", result).c_str());
    library.impl(name, boxed([run = std::move(kernel)](const c10::OperatorHandle &, Stack &stack) {
                     Request x = pop_options(stack);
                     stack.push_back(run(x, stack));
                 }));
}

variable_list attend(Request &x, c10::function_ref<variable_list(const Arguments &)> dispatch) {
    drop_idle_determinism(x);
    if (x.dropout > 0 && !x.seed) {
        check_arguments(x);
        const c10::SymDimVector shape{x.sequences(), x.q.sym_size(-2)};
        const at::TensorOptions longs = x.q.options().dtype(at::kLong);
        // An ATen operator above autograd, so that compilers, graphs and checkpoints see the draw.
        x.seed = TORCH_GUARD_OR_FALSE(x.q.sym_numel().sym_eq(0))
                     ? at::zeros({}, longs).expand_symint(shape)
                     : at::randint_symint(std::numeric_limits<int64_t>::max(), shape, longs);
    }
    const variable_list all = dispatch(x);
    variable_list results{all[0]};
    if (x.wants_lse) results.push_back(all[1]);
    if (x.wants_probs) results.push_back(all[2]);
    return results;
}

} // namespace turbofan::attention
