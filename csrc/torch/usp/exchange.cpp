// How USP's tensors travel. Everything is an all-to-all, which NCCL and gloo both have on every
// device, and which runs beside the current stream until it is waited for.
#include <ATen/ops/index_select.h>

#include "usp.h"

namespace turbofan::usp {
namespace {

Tensor flat(const Tensor &t) { return t.as_strided({t.numel()}, {1}); }

ProcessGroup resolved(const std::string &name, int64_t rank, int64_t size) {
    return size > 1 ? resolve_group(name, rank, size) : ProcessGroup();
}

// [ranks, seq, batch, heads / ranks, dim]
Tensor by_rank(const Tensor &shard, int64_t ranks) {
    return shard.unflatten(2, {ranks, shard.size(2) / ranks}).permute({2, 1, 0, 3, 4});
}

void reorder(Tensor to, const Tensor &from, const Tensor &order) {
    if (to.is_contiguous())
        at::index_select_out(to, from, 0, order);
    else
        to.copy_(from.index_select(0, order));
}

} // namespace

Transfer::Transfer(const ProcessGroup &group, const Tensor &received, const Tensor &sent,
                   std::vector<int64_t> received_counts, std::vector<int64_t> sent_counts)
    : received_(flat(received)), sent_(flat(sent)), shape_(received.sizes()),
      work_(group->alltoall_base(received_, sent_, received_counts, sent_counts)) {}

Tensor Transfer::finish() {
    if (!received_.defined()) return {};
    if (work_) work_->wait();
    const Transfer ended = std::exchange(*this, {});
    return ended.received_.view(ended.shape_);
}

Groups::Groups(const Grid &g)
    : ulysses(resolved(g.ulysses_group, g.ulysses_rank, g.ulysses_size)),
      ring(resolved(g.ring_group, g.ring_rank, g.ring_size)) {}

void check_agreement(const Groups &groups, const Tensor &like,
                     std::initializer_list<std::pair<const char *, int64_t>> facts) {
    Tensor table = at::empty({1, static_cast<int64_t>(facts.size())}, at::kLong);
    auto *own = table.data_ptr<int64_t>();
    for (const auto &fact : facts) *own++ = fact.second;
    table = table.to(like.device());
    for (const ProcessGroup &group : {groups.ulysses, groups.ring}) {
        if (!group) continue;
        const Tensor sent = table.repeat({group->getSize(), 1});
        table = Transfer(group, empty_like_shape(sent), sent).finish();
    }
    table = table.t().cpu().contiguous();
    const int64_t *row = table.const_data_ptr<int64_t>();
    for (const auto &fact : facts) {
        const at::IntArrayRef values(row, table.size(1));
        TORCH_CHECK_VALUE(
            std::equal(values.begin() + 1, values.end(), values.begin()), fact.first, " is ",
            values, " on the ranks, in the order of their shards; it must be the same on all");
        row = values.end();
    }
}

void Ulysses::gather(const Tensor &shard, const Tensor &held, const Tensor &order) {
    if (!shard.defined() || shard.numel() == 0) return;
    const Tensor rows = held.transpose(0, 1);
    if (!group_) return reorder(rows, shard.transpose(0, 1), order[0]);
    const int64_t copies = grid_.head_copies(shard.size(2));
    const Tensor sent =
        by_rank(copies > 1 ? shard.repeat_interleave(copies, 2) : shard, grid_.ulysses_size);
    const Tensor received = order.defined() ? empty_like_shape(rows) : rows;
    start(received, sent.contiguous(), [=](const Tensor &arrived) {
        if (order.defined()) reorder(rows, arrived, order[0]);
    });
}

void Ulysses::scatter(const Tensor &held, const Tensor &shard, const Tensor &order) {
    if (!shard.defined() || shard.numel() == 0) return;
    const Tensor rows = held.transpose(0, 1);
    if (!group_) return reorder(shard.transpose(0, 1), rows, order[1]);
    const int64_t copies = grid_.head_copies(shard.size(2)), heads = shard.size(2);
    const Tensor repeated =
        copies == 1 ? shard
                    : at::empty({shard.size(0), shard.size(1), heads * copies, shard.size(3)},
                                shard.options());
    const Tensor target = by_rank(repeated, grid_.ulysses_size);
    start(empty_like_shape(target),
          order.defined() ? rows.index_select(0, order[1]) : rows.contiguous(),
          [=](const Tensor &arrived) {
              target.copy_(arrived);
              if (copies > 1) shard.copy_(repeated.unflatten(2, {heads, copies}).sum(3));
          });
}

void Ulysses::finish() {
    for (auto &[transfer, then] : std::exchange(under_way_, {})) then(transfer.finish());
}

void Ulysses::start(const Tensor &received, const Tensor &sent, Delivery then) {
    under_way_.emplace_back(Transfer(group_, received, sent), std::move(then));
}

} // namespace turbofan::usp
