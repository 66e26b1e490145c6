// How USP's tensors travel. Everything is an all-to-all, which NCCL and gloo both have on every
// device, and which runs beside the current stream until it is waited for.
#pragma once

#include <ATen/ops/index_select.h>

#include "meta.h"

namespace turbofan {

class Transfer {
  public:
    Transfer() = default;

    // Both tensors are contiguous. Counts are of elements, for each rank; none means equal shares.
    Transfer(const ProcessGroup &group, const Tensor &received, const Tensor &sent,
             std::vector<int64_t> received_counts = {}, std::vector<int64_t> sent_counts = {})
        : received_(flat(received)), sent_(flat(sent)), shape_(received.sizes()),
          work_(group->alltoall_base(received_, sent_, received_counts, sent_counts)) {}

    // What was received, or nothing if no transfer is under way.
    Tensor finish() {
        if (!received_.defined()) return {};
        if (work_) work_->wait();
        const Transfer ended = std::exchange(*this, {});
        return ended.received_.view(ended.shape_);
    }

  private:
    Tensor received_, sent_;
    c10::DimVector shape_;
    c10::intrusive_ptr<c10d::Work> work_;

    static Tensor flat(const Tensor &t) { return t.as_strided({t.numel()}, {1}); }
};

// The process groups of a grid. An axis of one rank has none.
struct Groups {
    ProcessGroup ulysses, ring;

    explicit Groups(const Grid &g) : ulysses(resolved(g.ulysses)), ring(resolved(g.ring)) {}

  private:
    static ProcessGroup resolved(const Axis &axis) {
        return axis.size > 1 ? resolve_group(axis.group, axis.rank, axis.size) : ProcessGroup();
    }
};

// Moves [batch, seq, heads, dim] tensors of the queries, or of the keys, between shards and held
// rows, whose memory has rows outermost. Transfers run side by side until `finish`.
class Ulysses {
  public:
    Ulysses(ProcessGroup group, const Grid &grid) : group_(std::move(group)), grid_(grid) {}

    // `order` is tfan_usp_order's, or undefined for none.
    void gather(const Tensor &shard, const Tensor &held, const Tensor &order) {
        if (!shard.defined() || shard.numel() == 0) return;
        const Tensor rows = held.transpose(0, 1);
        if (!group_) return reorder(rows, shard.transpose(0, 1), order[0]);
        const int64_t copies = grid_.head_copies(shard.size(2));
        const Tensor sent = by_rank(copies > 1 ? shard.repeat_interleave(copies, 2) : shard);
        const Tensor received = order.defined() ? empty_like_shape(rows) : rows;
        start(received, sent.contiguous(), [=](const Tensor &arrived) {
            if (order.defined()) reorder(rows, arrived, order[0]);
        });
    }

    // The way back, which sums the copies of a key head.
    void scatter(const Tensor &held, const Tensor &shard, const Tensor &order) {
        if (!shard.defined() || shard.numel() == 0) return;
        const Tensor rows = held.transpose(0, 1);
        if (!group_) return reorder(shard.transpose(0, 1), rows, order[1]);
        const int64_t copies = grid_.head_copies(shard.size(2)), heads = shard.size(2);
        const Tensor repeated =
            copies == 1 ? shard
                        : at::empty({shard.size(0), shard.size(1), heads * copies, shard.size(3)},
                                    shard.options());
        const Tensor target = by_rank(repeated);
        start(empty_like_shape(target),
              order.defined() ? rows.index_select(0, order[1]) : rows.contiguous(),
              [=](const Tensor &arrived) {
                  target.copy_(arrived);
                  if (copies > 1) shard.copy_(repeated.unflatten(2, {heads, copies}).sum(3));
              });
    }

    void finish() {
        for (auto &[transfer, then] : std::exchange(under_way_, {})) then(transfer.finish());
    }

  private:
    using Delivery = std::function<void(const Tensor &)>;

    ProcessGroup group_;
    const Grid &grid_;
    std::vector<std::pair<Transfer, Delivery>> under_way_;

    void start(const Tensor &received, const Tensor &sent, Delivery then) {
        under_way_.emplace_back(Transfer(group_, received, sent), std::move(then));
    }

    // [ranks, seq, batch, heads / ranks, dim]
    [[nodiscard]] Tensor by_rank(const Tensor &shard) const {
        const int64_t ranks = grid_.ulysses.size;
        return shard.unflatten(2, {ranks, shard.size(2) / ranks}).permute({2, 1, 0, 3, 4});
    }

    static void reorder(Tensor to, const Tensor &from, const Tensor &order) {
        if (to.is_contiguous())
            at::index_select_out(to, from, 0, order);
        else
            to.copy_(from.index_select(0, order));
    }
};

} // namespace turbofan
