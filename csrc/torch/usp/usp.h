// Attention over many ranks. A rank's *shard* has its own tokens and all heads. After the Ulysses
// exchange it *holds* its Ulysses group's tokens, and its share of the heads.
#pragma once

#include "attention/attention.h"
#include "common/group.h"

namespace turbofan::usp {

using attention::Arguments;
using attention::Backend;
using attention::BackwardArguments;
using attention::Gradients;
using attention::InputGradients;
using attention::Problem;

struct Grid {
    std::string ulysses_group, ring_group;
    int64_t ulysses_rank = 0, ulysses_size = 1, ring_rank = 0, ring_size = 1;
    bool zigzag = false;
    bool same_sequences = false; // as in tfan_usp_params

    // Whether held rows come in another order than the group's shards, laid end to end.
    [[nodiscard]] bool reorders(const Arguments &x) const {
        return zigzag && (ulysses_size > 1 || x.is_varlen());
    }

    // If not, a rank holds its shards themselves.
    [[nodiscard]] bool moves_rows(const Arguments &x) const {
        return ulysses_size > 1 || reorders(x);
    }

    // How often each key head is repeated so that the Ulysses ranks can share them out.
    [[nodiscard]] int64_t head_copies(const c10::SymInt &kv_heads) const;
};

// out and lse, and then the held q, k, v, out and lse if rows move. In that case the shard's lse
// costs an exchange, and is there only if it is wanted. Last comes the held rows' remainder.
using Results = std::array<Tensor, 8>;

// All that a backward needs of the shards of q, k and v.
struct Shards {
    c10::SymInt kv_heads;
    std::vector<int64_t> orders; // their three memory orders, end to end
};

// ---- meta.cpp

void check_grid(const Arguments &x, const Grid &g);
Results forward_meta(const Arguments &x, const Grid &g, bool wants_lse);

// x has the held q, k and v, and their results are held too; dout and dlse are the shard's.
InputGradients backward_meta(const Arguments &x, const Grid &g, const BackwardArguments &b,
                             const Shards &shards);

// The arguments of a rank's held heads, given its held q, k and v.
Arguments held_arguments(Arguments x, const Grid &g, const Tensor &q, const Tensor &k,
                         const Tensor &v);

// [batch, rows, heads, dim] or [rows, heads, dim], with rows outermost, as they travel.
Tensor empty_rows_first(c10::SymIntArrayRef shape, const at::TensorOptions &options);

// ---- run.cpp

Results forward(const Arguments &x, const Grid &g, bool wants_lse);
InputGradients backward(const Arguments &x, const Grid &g, const BackwardArguments &b,
                        const Shards &shards);

// ---- exchange.cpp

class Transfer {
  public:
    Transfer() = default;

    // Both tensors are contiguous. Counts are of elements, for each rank; none means equal shares.
    Transfer(const ProcessGroup &group, const Tensor &received, const Tensor &sent,
             std::vector<int64_t> received_counts = {}, std::vector<int64_t> sent_counts = {});

    // What was received, or nothing if no transfer is under way.
    Tensor finish();

  private:
    Tensor received_, sent_;
    c10::DimVector shape_;
    c10::intrusive_ptr<c10d::Work> work_;
};

// The process groups of a grid. An axis of one rank has none.
struct Groups {
    ProcessGroup ulysses, ring;

    explicit Groups(const Grid &g);
};

// Raises the same error on every rank unless all give the same values. It waits for the device.
void check_agreement(const Groups &groups, const Tensor &like,
                     std::initializer_list<std::pair<const char *, int64_t>> facts);

// Moves [batch, seq, heads, dim] tensors of the queries, or of the keys, between shards and held
// rows, whose memory has rows outermost. Transfers run side by side until `finish`.
class Ulysses {
  public:
    Ulysses(ProcessGroup group, const Grid &grid) : group_(std::move(group)), grid_(grid) {}

    // `order` is tfan_usp_order's, or undefined for none.
    void gather(const Tensor &shard, const Tensor &held, const Tensor &order);

    // The way back, which sums the copies of a key head.
    void scatter(const Tensor &held, const Tensor &shard, const Tensor &order);

    void finish();

  private:
    using Delivery = std::function<void(const Tensor &)>;

    ProcessGroup group_;
    const Grid &grid_;
    std::vector<std::pair<Transfer, Delivery>> under_way_;

    void start(const Tensor &received, const Tensor &sent, Delivery then);
};

// ---- plan.cpp

// The unsplit call as the C library takes it, and its answers.
class Plan {
  public:
    // `rows_q` and `rows_k` are those of a shard, and `x` has the held heads' seeds.
    Plan(const Arguments &x, const Grid &g, int64_t rows_q, int64_t rows_k);

    // [2, held rows], as tfan_usp_order gives it.
    [[nodiscard]] Tensor order(bool of_keys) const;

    [[nodiscard]] std::vector<tfan_usp_step> steps() const;

    // Gives `x` the block's own sequences and seeds, and returns its shifts.
    OptionalTensor describe(const tfan_usp_block &block, Arguments &x) const;

  private:
    Call call_;
    at::TensorOptions ints_;
    std::vector<Tensor> copies_;
    tfan_usp_params p_{};
};

// ---- ring.cpp: one pass over the held rows. The backward adds to dsink.

void ring_forward(const ProcessGroup &ring, const Plan &plan, const Backend &backend,
                  const Problem &held);
void ring_backward(const ProcessGroup &ring, const Plan &plan, const Backend &backend,
                   const Problem &held, const Gradients &g);

} // namespace turbofan::usp
