// cross_entropy and its gradient. The forward reads the logits once, and the backward once more.
#include "loss.h"

namespace turbofan::loss {
namespace {

template <bool IsMeta>
std::tuple<Tensor, Tensor>
cross_entropy_fwd(const Tensor &logits, const Tensor &target, int64_t ignore_index, Options options,
                  std::string_view group_name, int64_t rank, int64_t world_size) {
    const Scores scores = empty_scores("logits", logits, target, options, false);
    if (!IsMeta) {
        const Scoring scoring(scores, target, ignore_index, logits.size(-1), options,
                              {std::string(group_name), rank, world_size});
        scoring.add(logits, 0, false);
        scoring.finish();
    }
    return {scores.losses, scores.tokens};
}

template <bool IsMeta>
Tensor cross_entropy_bwd(const Tensor &dlosses, const Tensor &logits, const Tensor &tokens,
                         Options options) {
    check_backward("logits", logits, dlosses, tokens, options);
    Tensor dlogits = empty_like_shape(logits);
    if (!IsMeta)
        write_gradient(dlogits, logits, tokens, for_each_token(dlosses, tokens), 0, options);
    return dlogits;
}

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
    static Tensor forward(AutogradContext *ctx, const Tensor &logits, const Tensor &target,
                          const Settings &s) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        const auto [losses, tokens] =
            Adapted<cross_entropy_fwd<false>>{"turbofan::_cross_entropy_fwd"}.call(
                logits, target, s.ignore_index, s.options, s.group.name, s.group.rank,
                s.group.size);
        const auto [loss, divisor] = reduce({losses, tokens, {}}, s.reduction);
        ctx->save_for_backward({logits, tokens, divisor});
        ctx->saved_data["options"] = s.options;
        return loss;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        return {dispatched<cross_entropy_bwd<false>>("turbofan::_cross_entropy_bwd")
                    .call(gradient_of_losses(grads[0], saved[2]), saved[0], saved[1],
                          ctx->saved_data["options"].toDoubleVector()),
                {},
                {}};
    }
};

Tensor cross_entropy(const Tensor &logits, const Tensor &target, int64_t ignore_index,
                     std::string_view reduction, double label_smoothing, double softcap,
                     double z_loss, std::string_view group_name, int64_t rank, int64_t world_size) {
    return CrossEntropy::apply(logits, target,
                               make_settings(ignore_index, reduction,
                                             {1.0, label_smoothing, softcap, z_loss},
                                             {std::string(group_name), rank, world_size}));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, c10::str("cross_entropy(Tensor logits, Tensor target, *, ", PUBLIC_OPTIONS,
                             ") -> Tensor")
                        .c_str());
    library.impl("cross_entropy", TORCH_FN(cross_entropy));

    define(library, "_cross_entropy_fwd(Tensor logits, Tensor target, int ignore_index, "
                    "float[] options, str group_name, int rank, int world_size) "
                    "-> (Tensor? losses, Tensor? tokens)");
    implement_adapted<cross_entropy_fwd<false>, cross_entropy_fwd<true>>(library,
                                                                         "_cross_entropy_fwd");
    refuse_double_backward(library, "_cross_entropy_fwd");

    define(library, "_cross_entropy_bwd(Tensor dlosses, Tensor logits, Tensor tokens, "
                    "float[] options) -> Tensor");
    implement<cross_entropy_bwd<false>, cross_entropy_bwd<true>>(library, "_cross_entropy_bwd");
    refuse_double_backward(library, "_cross_entropy_bwd");
}

} // namespace
} // namespace turbofan::loss
