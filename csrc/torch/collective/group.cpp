// A process group's two routes: its peer memory, and its own collectives.
#include <mutex>

#include <torch/library.h>

#include "collective.h"

namespace turbofan::collective {
namespace {

// Which groups have peer memory. Callers name only the group, so this table is global.
class PeerMemories {
  public:
    // Never destroyed, since the GPU's runtime may be gone by then.
    static PeerMemories &table() {
        static auto *const memories = new PeerMemories;
        return *memories;
    }

    void add(const ProcessGroup &group, const Tensor &own_buffer, const tfan_peers &peers) {
        const std::scoped_lock hold(lock_);
        std::erase_if(entries_, [](const Entry &entry) { return entry.group.expired(); });
        TORCH_CHECK_VALUE(!entry_of(group), "group has peer memory already; close that first");
        entries_.push_back({WeakGroup(group), own_buffer, peers});
    }

    void remove(const Tensor &own_buffer) {
        const std::scoped_lock hold(lock_);
        std::erase_if(entries_,
                      [&](const Entry &entry) { return entry.buffer.is_same(own_buffer); });
    }

    bool has(const ProcessGroup &group) {
        const std::scoped_lock hold(lock_);
        return entry_of(group) != nullptr;
    }

    std::optional<tfan_peers> find(const ProcessGroup &group, const char *name, const Tensor &t) {
        const std::scoped_lock hold(lock_);
        const Entry *entry = entry_of(group);
        if (!entry || entry->buffer.is_cpu() != t.is_cpu()) return std::nullopt;
        check_on_device(name, t, "the group's peer memory", entry->buffer);
        return entry->peers;
    }

  private:
    // A later group can have a destroyed one's name, so entries hold the group itself.
    using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;

    struct Entry {
        WeakGroup group;
        Tensor buffer; // keeps the other ranks' mapped too
        tfan_peers peers;
    };

    std::mutex lock_;
    std::vector<Entry> entries_;

    [[nodiscard]] const Entry *entry_of(const ProcessGroup &group) const {
        for (const Entry &entry : entries_)
            if (entry.group.lock() == group) return &entry;
        return nullptr;
    }
};

int64_t peer_buffer_bytes(int64_t max_bytes) {
    size_t bytes = 0;
    raise_unless_ok(tfan_peer_buffer_bytes(max_bytes, &bytes));
    return static_cast<int64_t>(bytes);
}

void attach_peer_memory(at::TensorList buffers, std::string_view group_name, int64_t max_bytes,
                        int64_t sms, double timeout) {
    const ProcessGroup group = c10d::resolve_process_group(std::string(group_name));
    tfan_peers peers{.rank = group->getRank(),
                     .ranks = group->getSize(),
                     .max_bytes = max_bytes,
                     .processors = static_cast<int>(std::clamp<int64_t>(sms, 0, INT32_MAX)),
                     .timeout_seconds = timeout};
    TORCH_CHECK_VALUE(std::ssize(buffers) == peers.ranks, "there are ", buffers.size(),
                      " buffers; there must be one for each of the ", peers.ranks, " ranks");
    for (int rank = 0; rank < std::min<int>(peers.ranks, TFAN_MAX_PEERS); rank++) {
        const Tensor &buffer = buffers[rank];
        TORCH_CHECK_VALUE(buffer.is_contiguous() &&
                              std::cmp_greater_equal(buffer.nbytes(), peer_buffer_bytes(max_bytes)),
                          "rank ", rank, "'s buffer must be ", peer_buffer_bytes(max_bytes),
                          " dense bytes");
        peers.buffers[rank] = data_of(buffer);
    }
    raise_unless_ok(tfan_check_peers(&peers));
    PeerMemories::table().add(group, buffers[peers.rank], peers);
}

void detach_peer_memory(const Tensor &own_buffer) { PeerMemories::table().remove(own_buffer); }

bool has_peer_memory(std::string_view group_name) {
    return PeerMemories::table().has(c10d::resolve_process_group(std::string(group_name)));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_peer_buffer_bytes(int max_bytes) -> int", TORCH_FN(peer_buffer_bytes));
    library.def("_attach_peer_memory(Tensor[] buffers, str group_name, int max_bytes, "
                "int sms, float timeout) -> ()",
                TORCH_FN(attach_peer_memory));
    library.def("_detach_peer_memory(Tensor own_buffer) -> ()", TORCH_FN(detach_peer_memory));
    library.def("_has_peer_memory(str group_name) -> bool", TORCH_FN(has_peer_memory));
}

// Not every back end takes unequal shares, so each travels in a slot that fits the largest. A
// spare row is sent as zeros, since NCCL can check all that it is given for NaNs.
Tensor empty_slots(const Tensor &all, int size, int64_t count) {
    return at::empty({count * tfan_share_of(all.size(0), 0, size).count, all.size(1)},
                     all.options());
}

// The shares that fill their slots, and those that are a row short.
std::array<std::pair<Tensor, Tensor>, 2> matching_parts(const Tensor &all, int size,
                                                        const Tensor &slots) {
    const int64_t fewer = all.size(0) / size, short_shares = size - all.size(0) % size;
    const int64_t full_rows = all.size(0) - short_shares * fewer;
    return {
        {{all.slice(0, 0, full_rows), slots.slice(0, 0, full_rows)},
         {all.slice(0, full_rows).unflatten(0, {short_shares, fewer}),
          slots.slice(0, full_rows).unflatten(0, {short_shares, fewer + 1}).narrow(1, 0, fewer)}}};
}

} // namespace

c10::SymInt own_count(const c10::SymInt &tokens, int64_t rank, int64_t world_size) {
    check_rank(rank, world_size);
    return (tokens + (world_size - 1 - rank)) / world_size;
}

RowGroup::RowGroup(std::string_view name, int64_t own_rank, int64_t world_size)
    : rank(static_cast<int>(own_rank)), size(static_cast<int>(world_size)),
      group(world_size == 1 ? ProcessGroup() : resolve_group(name, own_rank, world_size)) {}

std::optional<tfan_peers> RowGroup::peers_for(const char *name, const Tensor &t) const {
    return group ? PeerMemories::table().find(group, name, t) : std::nullopt;
}

Tensor RowGroup::own_rows(const Tensor &all) const {
    const tfan_range share = tfan_share_of(all.size(0), rank, size);
    return all.narrow(0, share.first, share.count);
}

void RowGroup::sum_in_place(const Tensor &t) const {
    std::vector<Tensor> tensors{t};
    if (group && t.numel() > 0) group->allreduce(tensors)->wait();
}

void RowGroup::gather(const Tensor &own, Tensor all) const {
    if (!group || all.numel() == 0) {
        own_rows(all).copy_(own);
    } else if (all.size(0) % size == 0) {
        Tensor dense = own.contiguous();
        group->_allgather_base(all, dense)->wait();
    } else {
        Tensor slot = empty_slots(all, size, 1), slots = empty_slots(all, size, size);
        slot.narrow(0, 0, own.size(0)).copy_(own);
        slot.slice(0, own.size(0)).zero_();
        group->_allgather_base(slots, slot)->wait();
        for (const auto &[rows, in_slots] : matching_parts(all, size, slots)) rows.copy_(in_slots);
    }
}

Tensor RowGroup::reduce_scatter(const Tensor &all) const {
    if (!group || all.numel() == 0) return own_rows(all).clone(at::MemoryFormat::Contiguous);
    const bool is_even = all.size(0) % size == 0;
    Tensor slot = empty_slots(all, size, 1),
           slots = is_even ? all.contiguous() : empty_slots(all, size, size);
    if (!is_even) {
        for (const auto &[rows, in_slots] : matching_parts(all, size, slots)) in_slots.copy_(rows);
        slots.unflatten(0, {size, -1}).slice(0, all.size(0) % size).select(1, -1).zero_();
    }
    group->_reduce_scatter_base(slot, slots)->wait();
    return slot.narrow(0, 0, tfan_share_of(all.size(0), rank, size).count);
}

} // namespace turbofan::collective
