// linear_cross_entropy: its passes, on the route that head.h chooses, under autograd and autocast.
#include <ATen/autocast_mode.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>

#include "common/rows.h"
#include "head.h"
#include "linear/linear.h"
#include "loss.h"

namespace turbofan::loss {
namespace {

constexpr int64_t BUDGET = int64_t{3} << 30;

using ThreeFlags = std::array<bool, 3>; // for x, weight and bias
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

void check_weight(const Tensor &x, const Tensor &weight, const OptionalTensor &bias) {
    check_same_dtype("weight", weight, "x", x);
    check_dimensions("weight", weight, 2, "[classes, features]");
    check_shape("weight", weight, {weight.sym_size(0), x.sym_size(-1)}, "to match x's last size");
    if (!bias) return;
    check_same_dtype("bias", *bias, "x", x);
    check_shape("bias", *bias, {weight.sym_size(0)}, "one for each row of weight");
}

// `dtype` is the parameters' gradients'.
Gradients empty_gradients(const Tensor &x, const Tensor &weight, ThreeFlags wanted,
                          at::ScalarType dtype) {
    return {wanted[0] ? empty_like_shape(x) : Tensor(),
            wanted[1] ? empty_like_shape(weight, dtype) : Tensor(),
            wanted[2] ? at::empty_symint({weight.sym_size(0)}, x.options().dtype(dtype))
                      : Tensor()};
}

// ---- Forward. `kept` is Route::KEEP's result, and the last three are Route::DIFFERENTIATE's.

template <bool IsMeta>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>
linear_loss_fwd(const Tensor &x, const Tensor &weight, const OptionalTensor &bias,
                const Tensor &target, int64_t ignore_index, Options options, bool wants_argmax,
                bool keeps, ThreeFlags wanted, int64_t budget, std::string_view group_name,
                int64_t rank, int64_t world_size) {
    const Scores scores = empty_scores("x", x, target, options, wants_argmax);
    check_weight(x, weight, bias);
    const bool differentiates = wanted != ThreeFlags{};
    TORCH_CHECK_VALUE(!differentiates || (world_size == 1 && !keeps),
                      "wanted is set; it needs a rank that is alone, and keeps=False");
    const Tensor kept = keeps ? empty_logits(x, weight) : Tensor();
    const Gradients sums = empty_gradients(x, weight, wanted, at::kFloat);
    if (!IsMeta) {
        for (const Tensor &sum : {sums.dweight, sums.dbias})
            if (sum.defined()) sum.zero_();
        const Scoring scoring(scores, target, ignore_index, weight.size(0), options,
                              {std::string(group_name), rank, world_size});
        const bool leaves_gradient = differentiates || (keeps && keeps_gradient(x));
        for (const Chunk &chunk : make_chunks(x, weight, budget, kept, !keeps)) {
            const Tensor logits =
                keeps ? chunk.rows_of(kept) : as_matrix(empty_logits(chunk.x, weight));
            write_logits(logits, chunk, weight, bias);
            scoring.add(logits, chunk.first, leaves_gradient && world_size == 1);
            write_dx(sums, chunk, logits, {}, weight);
            add_parameter_gradients(sums, chunk, logits, {});
        }
        scoring.finish();
        if (leaves_gradient && world_size > 1)
            write_gradient(kept, kept, scores.tokens, {}, 0, options);
    }
    return {scores.losses, scores.tokens, scores.argmax, kept, sums.dx, sums.dweight, sums.dbias};
}

// ---- Backward

// Route::DIFFERENTIATE's. The product is taken in fp32.
template <bool IsMeta>
Tensor scale_gradient(const Tensor &gradient, const Tensor &factor, at::ScalarType dtype) {
    Tensor result = empty_like_shape(gradient, dtype);
    if (IsMeta || result.numel() == 0) return result;
    // The CPU makes fp32 copies of what it is given.
    const int64_t step = result.is_cpu() ? 1 << 24 : result.numel();
    const Tensor from = gradient.reshape(-1), to = result.view(-1);
    for (int64_t first = 0; first < to.numel(); first += step) {
        Tensor part = to.slice(0, first, first + step);
        at::mul_out(part, from.slice(0, first, first + step), factor.view(1));
    }
    return result;
}

// The ranks' sum of dx travels beside the last product.
void run_backward(const Gradients &sums, const std::vector<Chunk> &chunks, const Tensor &dlosses,
                  const Tensor &weight, const OptionalTensor &bias, const Tensor &tokens,
                  const Tensor &kept, Options options, const ProcessGroup &group) {
    const bool is_ready = kept.defined() && keeps_gradient(weight);
    const Tensor factors = is_ready ? row_factors(dlosses, tokens) : Tensor();
    const Tensor each = for_each_token(dlosses, tokens);
    c10::intrusive_ptr<c10d::Work> exchange;
    for (const Chunk &chunk : chunks) {
        const Tensor dlogits =
            is_ready ? chunk.rows_of(kept) : as_matrix(empty_logits(chunk.x, weight));
        if (!kept.defined()) write_logits(dlogits, chunk, weight, bias);
        if (!is_ready)
            write_gradient(dlogits, kept.defined() ? chunk.rows_of(kept) : dlogits, tokens, each,
                           chunk.first, options);
        write_dx(sums, chunk, dlogits, factors, weight);
        if (group && sums.dx.defined() && &chunk == &chunks.back()) {
            std::vector<Tensor> tensors{sums.dx};
            exchange = group->allreduce(tensors);
        }
        add_parameter_gradients(sums, chunk, dlogits, factors);
    }
    if (exchange) exchange->wait();
}

// With a handle, the weight's gradient is added to Megatron's main_grad, and a receipt returned.
template <bool IsMeta>
ThreeTensors
linear_loss_bwd(const Tensor &dlosses, const Tensor &x, const Tensor &weight,
                const OptionalTensor &bias, const Tensor &tokens, const OptionalTensor &given_kept,
                const OptionalTensor &main_grad_handle, Options options, ThreeFlags wanted,
                int64_t budget, std::string_view group_name, int64_t rank, int64_t world_size) {
    check_backward("x", x, dlosses, tokens, options);
    check_weight(x, weight, bias);
    const Tensor kept = given_kept.value_or(Tensor());
    if (given_kept) {
        c10::SymDimVector shape(x.sym_sizes());
        shape.back() = weight.sym_size(0);
        check_same_dtype("kept", kept, "x", x);
        check_shape("kept", kept, shape, "as the forward gave it");
    }
    const at::ScalarType dtype = x.scalar_type();
    const Tensor receipt =
        wanted[1] && main_grad_handle
            ? at::empty_symint({weight.sym_size(0), weight.sym_size(1), 0}, x.options())
            : Tensor();
    if (IsMeta) {
        const Gradients results = empty_gradients(x, weight, wanted, dtype);
        return {results.dx, receipt.defined() ? receipt : results.dweight, results.dbias};
    }

    const std::vector<Chunk> chunks =
        make_chunks(x, weight, budget, kept, !given_kept || !keeps_gradient(x));
    Gradients sums = empty_gradients(x, weight, {wanted[0], false, false}, dtype);
    const at::TensorOptions floats = x.options().dtype(at::kFloat);
    if (wanted[1] && main_grad_handle) {
        sums.dweight = linear::claim_main_grad(*main_grad_handle).total;
        check_floating("main_grad", sums.dweight, "x", x);
        check_shape("main_grad", sums.dweight, weight.sym_sizes(), "like weight");
    } else if (wanted[1]) {
        sums.has_one_term = chunks.size() == 1;
        sums.dweight =
            sums.has_one_term ? empty_like_shape(weight) : at::zeros(weight.sizes(), floats);
    }
    if (wanted[2]) sums.dbias = at::zeros({weight.size(0)}, floats);
    run_backward(sums, chunks, dlosses, weight, bias, tokens, kept, options,
                 Group{std::string(group_name), rank, world_size}.resolve());
    const auto rounded = [&](const Tensor &sum) { return sum.defined() ? sum.to(dtype) : sum; };
    return {sums.dx, receipt.defined() ? receipt : rounded(sums.dweight), rounded(sums.dbias)};
}

// ---- Autograd

// The options, the budget, and the group's name, rank and size.
using SavedSettings = std::tuple<std::vector<double>, int64_t, std::string, int64_t, int64_t>;

struct LinearLoss : torch::autograd::Function<LinearLoss> {
    // `argmax` is null unless that is wanted.
    static Tensor forward(AutogradContext *ctx, const Tensor &x, const Tensor &weight,
                          const OptionalTensor &bias, const Tensor &target,
                          const OptionalTensor &main_grad_handle, const Settings &s, int64_t budget,
                          Route route, ThreeFlags wanted, Tensor *argmax) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const bool is_early = route == Route::DIFFERENTIATE;
        const auto [losses, tokens, found, kept, dx, dweight, dbias] =
            Adapted<linear_loss_fwd<false>>{"turbofan::_linear_loss_fwd"}.call(
                x, weight, bias, target, s.ignore_index, s.options, argmax != nullptr,
                route == Route::KEEP, is_early ? wanted : ThreeFlags{}, budget, s.group.name,
                s.group.rank, s.group.size);
        if (argmax) *argmax = found;
        const auto [loss, divisor] = reduce({losses, tokens, {}}, s.reduction);
        ctx->saved_data["has_bias"] = bias.has_value();
        if (is_early) {
            ctx->save_for_backward({divisor, dx, dweight, dbias});
            ctx->saved_data["dtype"] = x.scalar_type();
        } else {
            ctx->save_for_backward({divisor, x, weight, bias.value_or(Tensor()), tokens, kept,
                                    main_grad_handle.value_or(Tensor())});
            ctx->saved_data["settings"] =
                SavedSettings(s.options, budget, s.group.name, s.group.rank, s.group.size);
        }
        return loss;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        variable_list results = gradients(ctx, grads[0]);
        refuse_second_order("turbofan::linear_cross_entropy", results, grads);
        results.resize(10);
        return results;
    }

    static variable_list gradients(AutogradContext *ctx, const Tensor &dloss) {
        const at::NoGradGuard no_grad;
        const ThreeFlags wanted =
            needs_input_grads(ctx, {true, true, ctx->saved_data["has_bias"].toBool()});
        const variable_list saved = ctx->get_saved_variables();
        const Tensor dlosses = gradient_of_losses(dloss, saved[0]);
        if (ctx->saved_data.count("dtype") != 0) {
            variable_list results(3);
            for (size_t i = 0; i < 3; i++)
                if (wanted[i])
                    results[i] = Adapted<scale_gradient<false>>{"turbofan::_scale_gradient"}.call(
                        saved[i + 1], dlosses, ctx->saved_data["dtype"].toScalarType());
            return results;
        }
        const auto [options, budget, name, rank, size] =
            ctx->saved_data["settings"].to<SavedSettings>();
        const auto [dx, dweight, dbias] =
            Adapted<linear_loss_bwd<false>>{"turbofan::_linear_loss_bwd"}.call(
                dlosses, saved[1], saved[2], if_defined(saved[3]), saved[4], if_defined(saved[5]),
                if_defined(saved[6]), options, wanted, budget, name, rank, size);
        const bool is_receipt = dweight.defined() && saved[6].defined();
        return {dx, is_receipt ? linear::placeholder(saved[6], dweight) : dweight, dbias};
    }
};

// ---- Operators. The private one adds what Megatron needs, and a budget that tests can lower.

std::vector<Tensor> head_loss(const Tensor &x, const Tensor &weight, const Tensor &target,
                              const OptionalTensor &bias, double logit_scale, int64_t ignore_index,
                              std::string_view reduction, double label_smoothing, double softcap,
                              double z_loss, std::string_view group_name, int64_t rank,
                              int64_t world_size, bool returns_argmax,
                              const OptionalTensor &main_grad_handle, int64_t budget) {
    const Settings s =
        make_settings(ignore_index, reduction, {logit_scale, label_smoothing, softcap, z_loss},
                      {std::string(group_name), rank, world_size});
    check_floating("x", x, "x", x);
    check_has_rows("x", x);
    check_weight(x, weight, bias);
    const ThreeFlags wanted{needs_gradient(x), needs_gradient(weight), needs_gradient(bias)};
    const bool may_differentiate = reduction != "none" && world_size == 1 && !main_grad_handle;
    const Route route = wanted == ThreeFlags{} ? Route::RECOMPUTE
                                               : choose_route(x, weight, budget, may_differentiate);
    std::vector<Tensor> results(returns_argmax ? 2 : 1);
    results[0] = LinearLoss::apply(x, weight, bias, target, main_grad_handle, s, budget, route,
                                   wanted, returns_argmax ? &results[1] : nullptr);
    return results;
}

Tensor linear_cross_entropy(const Tensor &x, const Tensor &weight, const Tensor &target,
                            const OptionalTensor &bias, double logit_scale, int64_t ignore_index,
                            std::string_view reduction, double label_smoothing, double softcap,
                            double z_loss, std::string_view group_name, int64_t rank,
                            int64_t world_size) {
    return head_loss(x, weight, target, bias, logit_scale, ignore_index, reduction, label_smoothing,
                     softcap, z_loss, group_name, rank, world_size, false, std::nullopt, BUDGET)[0];
}

template <auto Kernel, c10::DeviceType Device,
          typename Type = std::remove_pointer_t<decltype(Kernel)>>
using Autocast = typename at::autocast::WrapFunction<at::autocast::CastPolicy::lower_precision_fp,
                                                     Device, Type, Type, Kernel>::type;

template <auto Kernel>
void define_head(torch::Library &library, const char *name, const std::string &ending) {
    using OnCpu = Autocast<Kernel, at::kCPU>;
    using OnGpu = Autocast<Kernel, at::kCUDA>;
    define(library,
           c10::str(name, "(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, *, ",
                    "float logit_scale=1.0, ", PUBLIC_OPTIONS, ending)
               .c_str());
    library.impl(name, TORCH_FN(Kernel));
    library.impl(name, c10::DispatchKey::AutocastCPU, TORCH_FN(OnCpu::call));
    library.impl(name, c10::DispatchKey::AutocastCUDA, TORCH_FN(OnGpu::call));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define_head<linear_cross_entropy>(library, "linear_cross_entropy", ") -> Tensor");
    define_head<head_loss>(
        library, "_head_loss",
        c10::str(", bool returns_argmax=False, Tensor? main_grad_handle=None, int budget=", BUDGET,
                 ") -> Tensor[]"));

    define(library,
           "_linear_loss_fwd(Tensor x, Tensor weight, Tensor? bias, Tensor target, "
           "int ignore_index, float[] options, bool wants_argmax, bool keeps, bool[3] wanted, "
           "int budget, str group_name, int rank, int world_size) -> (Tensor? losses, "
           "Tensor? tokens, Tensor? argmax, Tensor? kept, Tensor? dx, Tensor? dweight, "
           "Tensor? dbias)");
    implement_adapted<linear_loss_fwd<false>, linear_loss_fwd<true>>(library, "_linear_loss_fwd");

    define(library, "_linear_loss_bwd(Tensor dlosses, Tensor x, Tensor weight, Tensor? bias, "
                    "Tensor tokens, Tensor? kept, Tensor? main_grad_handle, float[] options, "
                    "bool[3] wanted, int budget, "
                    "str group_name, int rank, int world_size) "
                    "-> (Tensor? dx, Tensor? dweight, Tensor? dbias)");
    implement_adapted<linear_loss_bwd<false>, linear_loss_bwd<true>>(library, "_linear_loss_bwd");

    define(library, "_scale_gradient(Tensor gradient, Tensor factor, int dtype) -> Tensor");
    implement_adapted<scale_gradient<false>, scale_gradient<true>>(library, "_scale_gradient");

    for (const char *name : {"_linear_loss_fwd", "_linear_loss_bwd", "_scale_gradient"})
        refuse_double_backward(library, name);
}

} // namespace
} // namespace turbofan::loss
