// What cross_entropy and linear_cross_entropy share: their options, and all that follows the
// logits.
#pragma once

#include "common/group.h"
#include "common/registration.h"

namespace turbofan::loss {

// tfan_loss_options, in its order, as private schemas take it.
using Options = at::ArrayRef<double>;

// The end of both public schemas.
constexpr const char *PUBLIC_OPTIONS =
    "int ignore_index=-100, str reduction='mean', float label_smoothing=0.0, float softcap=0.0, "
    "float z_loss=0.0, str group_name='', int rank=0, int world_size=1";

// The ranks that share out the classes, in their order.
struct Group {
    std::string name;
    int64_t rank, size;

    // For real kernels. Null for a rank that is alone.
    [[nodiscard]] ProcessGroup resolve() const {
        return size == 1 ? ProcessGroup() : resolve_group(name, rank, size);
    }
};

// ---- For Meta kernels

// Dense, in target's shape. A token is four int32 more.
struct Scores {
    Tensor losses, tokens, argmax;
};

// `rows` has a row for each token.
Scores empty_scores(const char *name, const Tensor &rows, const Tensor &target, Options options,
                    bool wants_argmax);

// `dlosses` has the tokens' shape, or is one gradient for all.
void check_backward(const char *name, const Tensor &rows, const Tensor &dlosses,
                    const Tensor &tokens, Options options);

// ---- For real kernels

// Fills Scores from logits that may come in chunks. Ranks may chunk as they like: they exchange
// their numbers of classes at the start, and their stats at the finish.
class Scoring {
  public:
    Scoring(Scores scores, const Tensor &target, int64_t ignore_index, int64_t classes,
            Options options, const Group &group);

    // The logits of the tokens from `first` on. A rank that is alone can have them replaced by the
    // gradient of each token's own loss.
    void add(Tensor logits, int64_t first, bool leaves_gradient) const;
    void finish() const;

  private:
    Scores scores_;
    ProcessGroup group_;
    Tensor target_, offsets_, stats_;
    tfan_loss_targets targets_;
    tfan_loss_options options_;

    [[nodiscard]] tfan_loss_results results_from(int64_t first) const;
};

// A vector with each token's gradient.
Tensor for_each_token(const Tensor &dlosses, const Tensor &tokens);
// The same as a column, with 0 for ignored tokens, whatever came for them.
Tensor row_factors(const Tensor &dlosses, const Tensor &tokens);

// For the tokens from `first` on. `dlosses` is for_each_token's, or undefined for ones. The two
// matrices may be one.
void write_gradient(Tensor dlogits, Tensor logits, const Tensor &tokens, const Tensor &dlosses,
                    int64_t first, Options options);

// ---- For autograd functions. These can be traced.

struct Settings {
    int64_t ignore_index;
    std::string_view reduction;
    std::vector<double> options;
    Group group;
};

// Checks the reduction and the rank.
Settings make_settings(int64_t ignore_index, std::string_view reduction, Options options,
                       Group group);

// The loss, and a divisor that the backward passes to gradient_of_losses().
std::pair<Tensor, Tensor> reduce(const Scores &scores, std::string_view reduction);

inline Tensor gradient_of_losses(const Tensor &dloss, const Tensor &divisor) {
    return divisor.defined() ? dloss.div(divisor) : dloss;
}

} // namespace turbofan::loss
