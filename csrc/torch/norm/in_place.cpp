// The norms that write into the caller's tensors. They have no backward.
#include "common/mutation.h"
#include "common/registration.h"
#include "common/rows.h"
#include "norm.h"

namespace turbofan::norm {
namespace {

void rmsnorm_out_meta(const Tensor &x, const OptionalTensor &weight, const Tensor &out, double eps,
                      bool, EnablePdl) {
    check_input("x", x, "weight", weight);
    check_eps("eps", eps);
    check_like("out", out, "x", x);
}

void rmsnorm_out(const Tensor &x, const OptionalTensor &weight, const Tensor &out, double eps,
                 bool zero_centered, EnablePdl pdl) {
    rmsnorm_out_meta(x, weight, out, eps, zero_centered, pdl);
    claim_for_writing("out", out);
    const Tensor w = weight.value_or(Tensor());
    Forward norm{{eps, zero_centered}, x, w, safe_target(out, x, {&w})};
    run(norm, pdl);
    deliver(out, norm.y);
}

void fused_add_meta(const Tensor &x, const Tensor &residual, const OptionalTensor &weight,
                    double eps, EnablePdl) {
    check_input("x", x, "weight", weight);
    check_eps("eps", eps);
    check_residual(residual, x);
}

template <bool ZeroCentered>
void fused_add(const Tensor &x, const Tensor &residual, const OptionalTensor &weight, double eps,
               EnablePdl pdl) {
    fused_add_meta(x, residual, weight, eps, pdl);
    claim_for_writing("x", x);
    claim_for_writing("residual", residual);
    check_distinct("x", x, "residual", residual);
    const Tensor w = weight.value_or(Tensor());
    const Tensor y = safe_target(x, x, {&w}), sum = safe_target(residual, residual, {&w});
    Forward norm{{eps, ZeroCentered}, x, w, y, residual, sum};
    run(norm, pdl);
    deliver(x, norm.y);
    deliver(residual, norm.sum);
}

void dual_out_meta(const Tensor &x1, const OptionalTensor &weight1, const Tensor &x2,
                   const OptionalTensor &weight2, const Tensor &out1, const Tensor &out2,
                   double eps1, std::optional<double> eps2, EnablePdl) {
    check_dual_inputs(x1, weight1, x2, weight2, eps1, eps2);
    check_like("out1", out1, "x1", x1);
    check_like("out2", out2, "x2", x2);
}

void dual_out(const Tensor &x1, const OptionalTensor &weight1, const Tensor &x2,
              const OptionalTensor &weight2, const Tensor &out1, const Tensor &out2, double eps1,
              std::optional<double> eps2, EnablePdl pdl) {
    dual_out_meta(x1, weight1, x2, weight2, out1, out2, eps1, eps2, pdl);
    claim_for_writing("out1", out1);
    claim_for_writing("out2", out2);
    check_distinct("out1", out1, "out2", out2);
    const Tensor w1 = weight1.value_or(Tensor()), w2 = weight2.value_or(Tensor());
    Forward first{{eps1}, x1, w1, safe_target(out1, x1, {&w1, &x2, &w2})};
    Forward second{{eps2.value_or(eps1)}, x2, w2, safe_target(out2, x2, {&w2, &x1, &w1})};
    run(first, second, pdl);
    deliver(out1, first.y);
    deliver(out2, second.y);
}

void refuse_custom_function(const Tensor &) {
    TORCH_CHECK(
        !in_custom_function(),
        "this norm module was compiled for serving, where it overwrites its inputs, and is now "
        "called inside a reentrant checkpoint, which needs them again. Checkpoint with "
        "use_reentrant=False, or call torch.compiler.reset() first");
}

void do_nothing(const Tensor &) {}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_in_custom_function() -> bool", TORCH_FN(in_custom_function));
    define(library, "_refuse_custom_function(Tensor x) -> ()");
    implement<refuse_custom_function, do_nothing>(library, "_refuse_custom_function");
    library.impl("_refuse_custom_function", c10::DispatchKey::Autograd,
                 torch::CppFunction::makeFallthrough());

    define(library,
           "_rmsnorm_out(Tensor x, Tensor? weight, Tensor(a!) out, float eps, bool zero_centered, "
           "bool? enable_pdl) -> ()");
    implement_mutation<rmsnorm_out, rmsnorm_out_meta>(library, "_rmsnorm_out");

    define(library,
           "fused_add_rmsnorm(Tensor(a!) x, Tensor(b!) residual, Tensor? weight, float eps=1e-6, "
           "bool? enable_pdl=None) -> ()");
    implement_mutation<fused_add<false>, fused_add_meta>(library, "fused_add_rmsnorm");
    define(library, "gemma_fused_add_rmsnorm(Tensor(a!) x, Tensor(b!) residual, Tensor? weight, "
                    "float eps=1e-6, bool? enable_pdl=None) -> ()");
    implement_mutation<fused_add<true>, fused_add_meta>(library, "gemma_fused_add_rmsnorm");

    define(library,
           "_dual_rmsnorm_out(Tensor x1, Tensor? weight1, Tensor x2, Tensor? weight2, "
           "Tensor(a!) out1, Tensor(b!) out2, float eps1, float? eps2, bool? enable_pdl) -> ()");
    implement_mutation<dual_out, dual_out_meta>(library, "_dual_rmsnorm_out");
}

} // namespace
} // namespace turbofan::norm
