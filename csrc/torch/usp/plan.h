// The unsplit call as the C library takes it, and its answers: the rows' order, the ring's steps
// and each block's tables.
#pragma once

#include "meta.h"

namespace turbofan {

class Plan {
  public:
    // `rows_q` and `rows_k` are those of a shard, and `x` has the held heads' seeds.
    Plan(const Operands &x, const Settings &s, const Grid &g, int64_t rows_q, int64_t rows_k)
        : call_(x.q), ints_(x.q.options().dtype(at::kInt)) {
        TORCH_CHECK_VALUE(std::max(g.ulysses.size, g.ring.size) <= INT32_MAX, "the groups have ",
                          g.ulysses.size, " and ", g.ring.size,
                          " ranks; each must have fewer than 2^31");
        static const float present = 0;
        const int64_t ranks = g.ulysses.size * g.ring.size;
        p_ = {.whole = {.batch = x.sequences().expect_int(),
                        .seq_q = rows_q * ranks,
                        .seq_k = rows_k * ranks,
                        .heads = x.q.size(-2),
                        .causal = s.causal,
                        .queries = {dense<int32_t>(x.offsets_q), dense<int32_t>(x.lengths_q)},
                        .keys = {dense<int32_t>(x.offsets_k), dense<int32_t>(x.lengths_k)},
                        .reach_left = reach_of(s.window_left),
                        .reach_right = reach_of(s.window_right),
                        .slopes = x.slopes ? &present : nullptr,
                        .sink = x.sink ? &present : nullptr,
                        .seeds = s.dropout > 0 ? dense<int64_t>(x.seed) : nullptr},
              .ulysses_size = static_cast<int>(g.ulysses.size),
              .ring_size = static_cast<int>(g.ring.size),
              .ring_rank = static_cast<int>(g.ring.rank),
              .zigzag = g.zigzag,
              .same_sequences = g.same_sequences};
        raise_unless_ok(tfan_usp_check(&p_, &call_.device));
    }

    // [2, held rows], as tfan_usp_order gives it.
    [[nodiscard]] Tensor order(bool of_keys) const {
        Tensor order =
            at::empty({2, (of_keys ? p_.whole.seq_k : p_.whole.seq_q) / p_.ring_size}, ints_);
        raise_unless_ok(tfan_usp_order(&p_, of_keys, order.data_ptr<int32_t>(), &call_.device));
        return order;
    }

    [[nodiscard]] std::vector<tfan_usp_step> steps() const {
        std::vector<tfan_usp_step> steps(p_.ring_size);
        for (int i = 0; i < p_.ring_size; i++) raise_unless_ok(tfan_usp_plan(&p_, i, &steps[i]));
        return steps;
    }

    // Gives `x` the block's own sequences and seeds, and returns its shifts.
    OptionalTensor describe(const tfan_usp_block &block, Operands &x) const {
        const int64_t batch = p_.whole.batch;
        OptionalTensor shifts;
        tfan_usp_tables tables{};
        if (block.is_placed) {
            const Tensor table = at::empty({5, batch + 1}, ints_);
            const auto line = [&](OptionalTensor &t, int index, int64_t count) {
                return t.emplace(table[index].narrow(0, 0, count)).data_ptr<int32_t>();
            };
            // A dense call without lengths is faster for having none.
            if (x.is_varlen() || x.lengths_q) tables.lengths_q = line(x.lengths_q, 0, batch);
            if (x.is_varlen() || x.lengths_k) tables.lengths_k = line(x.lengths_k, 1, batch);
            if (x.is_varlen()) {
                tables.offsets_q = line(x.offsets_q, 2, batch + 1);
                tables.offsets_k = line(x.offsets_k, 3, batch + 1);
            }
            tables.shifts = line(shifts, 4, batch);
        }
        if (p_.whole.seeds)
            tables.seeds =
                x.seed.emplace(at::empty({batch, p_.whole.heads}, ints_.dtype(at::kLong)))
                    .data_ptr<int64_t>();
        if (block.is_placed || tables.seeds)
            raise_unless_ok(tfan_usp_describe(&p_, &block, &tables, &call_.device));
        return shifts;
    }

  private:
    Call call_;
    at::TensorOptions ints_;
    std::vector<Tensor> copies_;
    tfan_usp_params p_{};

    template <typename Element> const Element *dense(const OptionalTensor &t) {
        return t ? copies_.emplace_back(t->contiguous()).const_data_ptr<Element>() : nullptr;
    }
};

} // namespace turbofan
