// Which process groups have peer memory. Callers name only the group, so this table is global.
#pragma once

#include <mutex>

#include "common/group.h"

namespace turbofan {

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

    // A tensor on the wrong GPU is refused, or this rank alone would take the other route.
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

inline int64_t peer_buffer_bytes(int64_t max_bytes) {
    size_t bytes = 0;
    raise_unless_ok(tfan_peer_buffer_bytes(max_bytes, &bytes));
    return static_cast<int64_t>(bytes);
}

inline void attach_peer_memory(at::TensorList buffers, std::string_view group_name,
                               int64_t max_bytes, int64_t sms, double timeout) {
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

inline void detach_peer_memory(const Tensor &own_buffer) {
    PeerMemories::table().remove(own_buffer);
}

inline bool has_peer_memory(std::string_view group_name) {
    return PeerMemories::table().has(c10d::resolve_process_group(std::string(group_name)));
}

} // namespace turbofan
