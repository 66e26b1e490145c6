// cuDNN's backward sums dout * out over a 16-bit out, and its forward gives no remainder
// (shared/attention_remainder.h). So our own forward runs again, and the remainder's share of each
// row's sum is put into one element of out.
//
// Centring the keys would be cheaper. But a key that lacks their mean, as an attention sink does,
// then rounds badly: its dk and dv come out three to four times as far off as unfused PyTorch's.
#include "cudnn.h"

namespace turbofan::attention::cudnn {

bool wants_exact_row_sums(const Problem &problem, const Gradients &g) {
    const char *variable = std::getenv("TURBOFAN_CUDNN_ROUNDED");
    const bool is_waived = variable != nullptr && std::string_view(variable) == "1";
    return !is_waived && problem.k.numel() > 0 && (g.dq.defined() || g.dk.defined());
}

Problem with_own_results(Problem problem) {
    Arguments x = problem.given;
    x.q = problem.q, x.k = problem.k, x.v = problem.v;
    x.fp8 = x.wants_probs = false;
    x.wants_remainder = true;
    x.backend = native_backend.name;
    const auto [out, lse, no_probs, remainder] = forward(x);
    problem.out = out, problem.lse = lse, problem.remainder = remainder;
    return problem;
}

Tensor out_with_exact_row_sums(const Problem &problem, const Tensor &dout) {
    const Call call(problem.q);
    Staging staging(call.device);
    const Tensor padded = staging.input(problem.out), exact = empty_like_shape(padded, at::kFloat);
    const tfan_range rows{0, padded.size(1)};
    merge({{rows, padded, problem.lse, problem.remainder}}, {},
          {rows, exact, empty_like_shape(problem.lse), {}});
    const Tensor &out = problem.out;
    const Tensor excess = exact.narrow(3, 0, out.size(3)).sub_(out).mul_(dout).sum(3, true);

    // Rounding the element again costs least where its term is smallest. The step has to fit fp16.
    const Tensor terms = dout.to(at::kFloat).abs_(),
                 is_too_light = terms.le(excess.abs().mul_(0x1p-14));
    const Tensor column =
        terms.mul_(out).abs_().masked_fill_(is_too_light, INFINITY).argmin(3, true);
    const Tensor before = out.gather(3, column);
    const Tensor after = excess.div(dout.gather(3, column)).add_(before).to(out.scalar_type());
    return out.scatter(3, column, after.where(after.isfinite(), before));
}

} // namespace turbofan::attention::cudnn
