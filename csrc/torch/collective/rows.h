// A process group's own collectives, on matrices whose rows are dealt out by tfan_share_of.
#pragma once

#include "common/group.h"

namespace turbofan {

class RowGroup {
  public:
    const int rank, size;
    const ProcessGroup group; // null for a rank that is alone

    RowGroup(std::string_view name, int64_t own_rank, int64_t world_size)
        : rank(static_cast<int>(own_rank)), size(static_cast<int>(world_size)),
          group(world_size == 1 ? ProcessGroup() : resolve_group(name, own_rank, world_size)) {}

    [[nodiscard]] Tensor own_rows(const Tensor &all) const {
        const tfan_range share = tfan_share_of(all.size(0), rank, size);
        return all.narrow(0, share.first, share.count);
    }

    // `t` is dense.
    void sum_in_place(const Tensor &t) const {
        std::vector<Tensor> tensors{t};
        if (group && t.numel() > 0) group->allreduce(tensors)->wait();
    }

    // `all` is dense.
    void gather(const Tensor &own, Tensor all) const {
        if (!group || all.numel() == 0) {
            own_rows(all).copy_(own);
        } else if (all.size(0) % size == 0) {
            Tensor dense = own.contiguous();
            group->_allgather_base(all, dense)->wait();
        } else {
            Tensor slot = empty_slots(all, 1), slots = empty_slots(all, size);
            slot.narrow(0, 0, own.size(0)).copy_(own);
            slot.slice(0, own.size(0)).zero_();
            group->_allgather_base(slots, slot)->wait();
            for (const auto &[rows, in_slots] : matching_parts(all, slots)) rows.copy_(in_slots);
        }
    }

    // The rank's rows of the sum over ranks, in a new dense tensor.
    [[nodiscard]] Tensor reduce_scatter(const Tensor &all) const {
        if (!group || all.numel() == 0) return own_rows(all).clone(at::MemoryFormat::Contiguous);
        const bool is_even = all.size(0) % size == 0;
        Tensor slot = empty_slots(all, 1),
               slots = is_even ? all.contiguous() : empty_slots(all, size);
        if (!is_even) {
            for (const auto &[rows, in_slots] : matching_parts(all, slots)) in_slots.copy_(rows);
            slots.unflatten(0, {size, -1}).slice(0, all.size(0) % size).select(1, -1).zero_();
        }
        group->_reduce_scatter_base(slot, slots)->wait();
        return slot.narrow(0, 0, tfan_share_of(all.size(0), rank, size).count);
    }

  private:
    // Not every back end takes unequal shares, so each travels in a slot that fits the largest. A
    // spare row is sent as zeros, since NCCL can check all that it is given for NaNs.
    [[nodiscard]] Tensor empty_slots(const Tensor &all, int64_t count) const {
        return at::empty({count * tfan_share_of(all.size(0), 0, size).count, all.size(1)},
                         all.options());
    }

    // The shares that fill their slots, and those that are a row short.
    [[nodiscard]] std::array<std::pair<Tensor, Tensor>, 2>
    matching_parts(const Tensor &all, const Tensor &slots) const {
        const int64_t fewer = all.size(0) / size, short_shares = size - all.size(0) % size;
        const int64_t full_rows = all.size(0) - short_shares * fewer;
        return {{{all.slice(0, 0, full_rows), slots.slice(0, 0, full_rows)},
                 {all.slice(0, full_rows).unflatten(0, {short_shares, fewer}),
                  slots.slice(0, full_rows)
                      .unflatten(0, {short_shares, fewer + 1})
                      .narrow(1, 0, fewer)}}};
    }
};

} // namespace turbofan
