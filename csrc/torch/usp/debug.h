// What TURBOFAN_DEBUG adds to attention over many ranks: the ranks compare their calls, and the
// host reads the lengths.
#pragma once

#include "attention/debug.h"
#include "exchange.h"

namespace turbofan {

// Raises the same error on every rank unless all give the same values. It waits for the device.
inline void check_agreement(const Groups &groups, const Tensor &like,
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
        const at::IntArrayRef by_rank(row, table.size(1));
        TORCH_CHECK_VALUE(
            std::equal(by_rank.begin() + 1, by_rank.end(), by_rank.begin()), fact.first, " is ",
            by_rank, " on the ranks, in the order of their shards; it must be the same on all");
        row = by_rank.end();
    }
}

inline void check_with_waits(const Operands &x, const Settings &s, const Grid &g,
                             const Groups &groups, bool wants_lse) {
    check_agreement(groups, x.q,
                    {{"q's sequence length", x.q.size(-3)},
                     {"k's sequence length", x.keys().size(-3)},
                     {"the number of sequences", x.sequences().expect_int()},
                     {"q's number of heads", x.q.size(-2)},
                     {"k's number of heads", x.keys().size(-2)},
                     {"q's head dim", x.q.size(-1)},
                     {"v's head dim", x.values().size(-1)},
                     {"q's element size", x.q.element_size()},
                     {"q.dtype == torch.float16", x.q.scalar_type() == at::kHalf},
                     {"layout == 'zigzag'", g.zigzag},
                     {"causal", s.causal},
                     {"window_size[0]", s.window_left},
                     {"window_size[1]", s.window_right},
                     {"return_lse", wants_lse},
                     {"seqlens_q is not None", x.lengths_q.has_value()},
                     {"seqlens_k is not None", x.lengths_k.has_value()}});
    check_sequences_on_host(x, g.ulysses.size * g.ring.size, g.zigzag);
}

} // namespace turbofan
