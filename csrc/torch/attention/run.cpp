// Attention on real tensors: chooses a back end, and gives it the call in one form.
#include "backend.h"
#include "common/capability.h"

namespace turbofan::attention {
namespace {

// Whether the field differs from its default. Of a tensor, only whether it is there.
bool is_in_use(const Field<Arguments> &field, const Arguments &x) {
    static const Arguments defaults;
    const auto differs = [&]<typename T>(T Arguments::*member) {
        if constexpr (std::is_same_v<T, Tensor>)
            return (x.*member).defined();
        else if constexpr (std::is_same_v<T, OptionalTensor>)
            return (x.*member).has_value();
        else
            return x.*member != defaults.*member;
    };
    // causal puts 0 in place of the window's right side.
    return std::visit(differs, field.member) && !(x.causal && field.name == "window_right");
}

void raise_any_objection(const Backend &backend, const Problem &problem) {
    const std::string why = backend.objection(problem);
    TORCH_CHECK_NOT_IMPLEMENTED(why.empty(), "backend '", backend.name, "' ", why);
}

Problem as_backend_takes(const Backend &backend, Problem problem) {
    raise_any_objection(backend, problem);
    if (!problem.given.fp8 || backend.rounds_to_fp8) return problem;
    backend.check(problem);
    round_to_fp8(problem);
    return problem;
}

// The variable is read here, below compilers, so that no cached graph holds on to its value.
std::string_view requested_backend(const Arguments &x) {
    if (x.backend != "auto" && x.backend != AUTO_WITHOUT_CUDNN) return x.backend;
    const char *variable = std::getenv("TURBOFAN_BACKEND");
    if (variable == nullptr || *variable == '\0') return "auto";
    check_backend_name("TURBOFAN_BACKEND", variable);
    return variable;
}

} // namespace

std::array<Tensor, 3> separate(const Arguments &x, const Tensor &q, const Tensor &k,
                               const Tensor &v) {
    const auto whole = [&](const Tensor &t) { return with_batch(x, t); };
    const auto part = [&](const Tensor &t, int index) {
        return t.defined() ? whole(t.select(-3, index)) : t;
    };
    if (!x.k) return {part(q, 0), part(q, 1), part(q, 2)};
    if (!x.v) return {whole(q), part(k, 0), part(k, 1)};
    return {whole(q), whole(k), whole(v)};
}

Tensor with_batch(const Arguments &x, const Tensor &t) {
    return x.is_varlen() && t.defined() ? t.unsqueeze(0) : t;
}

Problem problem_of(const Arguments &x, const Tensor &out, const Tensor &lse,
                   const Tensor &remainder) {
    auto [q, k, v] = separate(x, x.q, x.keys(), x.values());
    Problem problem{
        x, std::move(q), std::move(k), std::move(v), with_batch(x, out), with_batch(x, lse)};
    if (remainder.defined()) problem.remainder = with_batch(x, remainder.contiguous());
    return problem;
}

std::string Backend::objection(const Problem &problem) const {
    if (problem.is_block && !runs_blocks)
        return "cannot run a ring; use ulysses_group alone, or another backend";
    const OptionSet taken = options | options_named({"q", "k", "v", "backend", "wants_remainder"});
    for (size_t i = 0; i < std::size(FIELDS); i++)
        if ((taken >> i & 1) == 0 && is_in_use(FIELDS[i], problem.given))
            return c10::str("does not support ", FIELDS[i].public_name);
    return {};
}

const Backend &backend_for(const Problem &problem) {
    const std::string_view name = requested_backend(problem.given);
    for (const Backend *backend :
         {&native_backend, &portable_backend, &unfused_backend, &cudnn_backend})
        if (name == backend->name) return *backend;
    if (vendor_of(problem.q) == Vendor::NONE) return native_backend;
    if (problem.q.scalar_type() == at::kFloat) return unfused_backend;
    const Backend *cudnn = cudnn_if_preferred(problem);
    return cudnn != nullptr ? *cudnn : native_backend;
}

// A call without queries has nothing to compute, and no limit on its other sizes. So the back end
// checks it with no rows at all.
void check_call(const Backend &backend, const Problem &problem) {
    raise_any_objection(backend, problem);
    if (problem.q.numel() > 0) return backend.check(problem);
    const auto no_rows = [](const Tensor &t) {
        return at::empty({0, 0, 0, t.size(3)}, t.options());
    };
    Arguments x = problem.given;
    x.q = no_rows(problem.q);
    backend.check({x, x.q, x.q, no_rows(problem.v), /*out=*/{}, /*lse=*/{}, problem.probs,
                   problem.is_block, problem.shifts});
}

void run_forward(const Backend &backend, const Problem &problem) {
    if (problem.q.numel() == 0) return check_call(backend, problem);
    if (&backend == &unfused_backend && requested_backend(problem.given) == "auto") {
        TORCH_WARN_ONCE(
            "turbofan runs float32 attention on a GPU unfused, in quadratic memory. Cast "
            "q, k and v to bfloat16 or float16, use autocast, or pass backend='unfused'.");
    }
    backend.forward(as_backend_takes(backend, problem));
}

void run_backward(const Backend &backend, const Problem &problem, const Gradients &g) {
    if (problem.q.numel() > 0) return backend.backward(as_backend_takes(backend, problem), g);
    for (const Tensor &gradient : {g.dk, g.dv, g.dbias, g.dsink})
        if (gradient.defined()) gradient.zero_();
}

HostSequences::HostSequences(const Arguments &x) {
    const auto on_host = [&](const OptionalTensor &t) {
        return t ? copies.emplace_back(t->cpu().contiguous()).const_data_ptr<int32_t>() : nullptr;
    };
    const int64_t row_dim = x.is_varlen() ? 0 : 1;
    params.batch = x.sequences().expect_int();
    params.seq_q = x.q.size(row_dim);
    params.seq_k = x.keys().size(row_dim);
    params.queries = {on_host(x.offsets_q), on_host(x.lengths_q)};
    params.keys = {on_host(x.offsets_k), on_host(x.lengths_k)};
}

Results forward(const Arguments &x) {
    Results results = forward_meta(x);
    const auto &[out, lse, probs, remainder] = results;
    // The CPU's kernels check lengths themselves, if they run.
    if (x.has_lengths() && (is_debugging() || (x.q.is_cpu() && x.q.numel() == 0))) {
        const HostSequences host(x);
        raise_unless_ok(tfan_attn_check_sequences(&host.params));
    }
    Problem problem = problem_of(x, out, lse, remainder);
    problem.probs = probs;
    run_forward(backend_for(problem), problem);
    return results;
}

InputGradients backward(const Arguments &x, const BackwardArguments &b) {
    InputGradients results = backward_meta(x, b);
    const auto &[for_q, for_k, for_v, dbias, dsink] = results;
    const auto [dq, dk, dv] = separate(x, for_q, for_k, for_v);
    const Problem problem =
        problem_of(x, b.out, b.lse.contiguous(), b.remainder.value_or(Tensor()));
    const Tensor dlse = b.dlse ? with_batch(x, b.dlse->contiguous()) : Tensor();
    run_backward(backend_for(problem), problem,
                 {with_batch(x, b.dout), dlse, dq, dk, dv, dbias, dsink});
    return results;
}

} // namespace turbofan::attention
