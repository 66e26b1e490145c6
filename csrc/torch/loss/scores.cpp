// From logits to each token's loss and its gradient, across ranks too, and the losses' reduction.
#include <ATen/ops/zeros.h>

#include "common/quantized.h"
#include "common/rows.h"
#include "loss.h"

namespace turbofan::loss {
namespace {

constexpr int64_t TOKEN_INTS = sizeof(tfan_loss_token) / 4,
                  COLUMN_INT = offsetof(tfan_loss_token, column) / 4;

tfan_loss_options checked_options(Options values) {
    TORCH_CHECK_VALUE(values.size() == 4, "options has ", values.size(), " values; it must have 4");
    const tfan_loss_options options{static_cast<float>(values[0]), static_cast<float>(values[1]),
                                    static_cast<float>(values[2]), static_cast<float>(values[3])};
    raise_unless_ok(tfan_check_loss_options(&options));
    TORCH_CHECK_VALUE(values[2] == 0 || options.softcap > 0, "softcap is ", values[2],
                      "; it must be positive in fp32, or 0 for none");
    return options;
}

c10::SymIntArrayRef leading_sizes(const Tensor &t) { return t.sym_sizes().slice(0, t.dim() - 1); }

c10::SymDimVector shape_of_tokens(c10::SymIntArrayRef leading) {
    c10::SymDimVector shape(leading);
    shape.emplace_back(TOKEN_INTS);
    return shape;
}

void check_token_records(const Tensor &tokens, c10::SymIntArrayRef leading, const char *name,
                         const Tensor &first) {
    check_dtype("tokens", tokens, at::kInt, name, first);
    check_shape("tokens", tokens, shape_of_tokens(leading), "as the forward gave it");
}

// Element `first` of a dense array, which may be absent.
template <typename T> T *array_from(const Tensor &t, int64_t first = 0) {
    return t.defined() ? static_cast<T *>(data_of(t)) + first : nullptr;
}

// ---- The reduction

std::tuple<Tensor, Tensor> reduce_meta(const Tensor &losses, const Tensor &tokens,
                                       std::string_view reduction) {
    check_dtype("losses", losses, at::kFloat, "losses", losses);
    check_token_records(tokens, losses.sym_sizes(), "losses", losses);
    const bool is_mean =
        parse_choice<bool>("reduction", reduction, {{"mean", true}, {"sum", false}});
    return {at::empty({}, losses.options()), is_mean ? at::empty({}, losses.options()) : Tensor()};
}

std::tuple<Tensor, Tensor> reduce_losses(const Tensor &given_losses, const Tensor &given_tokens,
                                         std::string_view reduction) {
    const auto [loss, divisor] = reduce_meta(given_losses, given_tokens, reduction);
    const Tensor losses = given_losses.contiguous(), tokens = given_tokens.contiguous();
    const tfan_loss_reduce_params p{losses.numel(), array_from<float>(losses),
                                    array_from<tfan_loss_token>(tokens), array_from<float>(loss),
                                    array_from<float>(divisor)};
    const Call call(losses);
    raise_unless_ok(tfan_loss_reduce(&p, &call.device));
    return {loss, divisor};
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_reduce_losses(Tensor losses, Tensor tokens, str reduction) "
                    "-> (Tensor? loss, Tensor? divisor)");
    implement_adapted<reduce_losses, reduce_meta>(library, "_reduce_losses");
    refuse_double_backward(library, "_reduce_losses");
}

} // namespace

Settings make_settings(int64_t ignore_index, std::string_view reduction, Options options,
                       Group group) {
    parse_choice<int>("reduction", reduction, {{"mean", 0}, {"sum", 0}, {"none", 0}});
    check_rank(group.rank, group.size);
    return {ignore_index, reduction, options.vec(), std::move(group)};
}

std::pair<Tensor, Tensor> reduce(const Scores &scores, std::string_view reduction) {
    if (reduction == "none") return {scores.losses, Tensor()};
    const auto [loss, divisor] = Adapted<reduce_losses>{"turbofan::_reduce_losses"}.call(
        scores.losses, scores.tokens, reduction);
    return {loss, divisor};
}

// ---- Forward

Scores empty_scores(const char *name, const Tensor &rows, const Tensor &target, Options options,
                    bool wants_argmax) {
    check_floating(name, rows, name, rows);
    check_has_rows(name, rows);
    check_on_device("target", target, name, rows);
    const at::ScalarType type = target.scalar_type();
    TORCH_CHECK_TYPE(type == at::kLong || type == at::kInt, "target is ", dtype_name(type),
                     "; it must be int64 or int32, with the index of each token's class");
    check_shape("target", target, leading_sizes(rows),
                c10::str("which is ", name, " without its last dimension").c_str());
    checked_options(options);
    return {empty_like_shape(target, at::kFloat),
            at::empty_symint(shape_of_tokens(target.sym_sizes()), target.options().dtype(at::kInt)),
            wants_argmax ? empty_like_shape(target, at::kLong) : Tensor()};
}

Scoring::Scoring(Scores scores, const Tensor &target, int64_t ignore_index, int64_t classes,
                 Options options, const Group &group)
    : scores_(std::move(scores)), group_(target.numel() > 0 ? group.resolve() : ProcessGroup()),
      target_(target.to(at::kLong).contiguous()),
      targets_{array_from<int64_t>(target_), ignore_index, nullptr, static_cast<int>(group.rank),
               static_cast<int>(group.size)},
      options_(checked_options(options)) {
    if (!group_) return;
    // Each rank moves the later ones' offsets on. The host never learns them.
    offsets_ = at::zeros({group.size + 1}, target_.options());
    offsets_.slice(0, group.rank + 1).fill_(classes);
    std::vector<Tensor> tensors{offsets_};
    group_->allreduce(tensors)->wait();
    targets_.offsets = array_from<int64_t>(offsets_);
    stats_ = at::empty({target.numel(), sizeof(tfan_loss_stats) / 4}, scores_.tokens.options());
}

tfan_loss_results Scoring::results_from(int64_t first) const {
    return {array_from<float>(scores_.losses, first),
            array_from<tfan_loss_token>(scores_.tokens, first),
            array_from<int64_t>(scores_.argmax, first)};
}

void Scoring::add(Tensor logits, int64_t first, bool leaves_gradient) const {
    const RowLayout layout{&logits};
    tfan_loss_fwd_params p{.shape = layout.shape,
                           .logits = layout.rows(logits),
                           .targets = targets_,
                           .options = options_,
                           .results = results_from(first),
                           .dlogits = leaves_gradient ? layout.rows(logits) : tfan_rows{},
                           .stats = array_from<tfan_loss_stats>(stats_, first)};
    p.targets.target += first;
    const Call call(logits);
    raise_unless_ok(tfan_loss_fwd(&p, &call.device));
}

void Scoring::finish() const {
    if (!group_) return;
    Tensor own = stats_,
           all = at::empty({targets_.parts * own.size(0), own.size(1)}, own.options());
    group_->_allgather_base(all, own)->wait();
    const tfan_loss_merge_params p{own.size(0), array_from<tfan_loss_stats>(all), targets_,
                                   options_, results_from(0)};
    const Call call(all);
    raise_unless_ok(tfan_loss_merge(&p, &call.device));
}

// ---- Backward

void check_backward(const char *name, const Tensor &rows, const Tensor &dlosses,
                    const Tensor &tokens, Options options) {
    check_floating(name, rows, name, rows);
    check_has_rows(name, rows);
    check_token_records(tokens, leading_sizes(rows), name, rows);
    check_dtype("dlosses", dlosses, at::kFloat, name, rows);
    if (dlosses.dim() > 0) check_shape("dlosses", dlosses, leading_sizes(rows), "like the losses");
    checked_options(options);
}

Tensor for_each_token(const Tensor &dlosses, const Tensor &tokens) {
    return dlosses.reshape(-1).expand(tokens.numel() / TOKEN_INTS);
}

Tensor row_factors(const Tensor &dlosses, const Tensor &tokens) {
    const Tensor is_ignored = as_matrix(tokens).select(1, COLUMN_INT).eq(int{TFAN_TARGET_IGNORED});
    return for_each_token(dlosses, tokens).masked_fill(is_ignored, 0).unsqueeze(1);
}

void write_gradient(Tensor dlogits, Tensor logits, const Tensor &tokens, const Tensor &dlosses,
                    int64_t first, Options options) {
    const Tensor dense_tokens = tokens.contiguous();
    const int64_t stride = dlosses.defined() ? dlosses.stride(0) : 0;
    const RowLayout layout{&logits, &dlogits};
    const tfan_loss_bwd_params p{.shape = layout.shape,
                                 .logits = layout.rows(logits),
                                 .tokens = array_from<tfan_loss_token>(dense_tokens, first),
                                 .options = checked_options(options),
                                 .dlosses = array_from<float>(dlosses, first * stride),
                                 .dlosses_stride = stride,
                                 .dlogits = layout.rows(dlogits)};
    const Call call(logits);
    raise_unless_ok(tfan_loss_bwd(&p, &call.device));
}

} // namespace turbofan::loss
