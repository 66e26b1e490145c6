// Asks the C library for the rows' order, the ring's steps and each block's tables.
#include "usp.h"

namespace turbofan::usp {

Plan::Plan(const Arguments &x, const Grid &g, int64_t rows_q, int64_t rows_k)
    : call_(x.q), ints_(x.q.options().dtype(at::kInt)) {
    TORCH_CHECK_VALUE(std::max(g.ulysses_size, g.ring_size) <= INT32_MAX, "the groups have ",
                      g.ulysses_size, " and ", g.ring_size,
                      " ranks; each must have fewer than 2^31");
    const auto dense = [&](const OptionalTensor &t) {
        return t ? copies_.emplace_back(t->contiguous()).const_data_ptr<int32_t>() : nullptr;
    };
    const int64_t *seeds =
        x.dropout > 0 && x.seed
            ? copies_.emplace_back(x.seed->contiguous()).const_data_ptr<int64_t>()
            : nullptr;
    static const float present = 0;
    const int64_t ranks = g.ulysses_size * g.ring_size;
    p_ = {.whole = {.batch = x.sequences().expect_int(),
                    .seq_q = rows_q * ranks,
                    .seq_k = rows_k * ranks,
                    .heads = x.q.size(-2),
                    .causal = x.causal,
                    .queries = {dense(x.offsets_q), dense(x.lengths_q)},
                    .keys = {dense(x.offsets_k), dense(x.lengths_k)},
                    .reach_left = attention::reach_of(x.window_left),
                    .reach_right = attention::reach_of(x.window_right),
                    .slopes = x.slopes ? &present : nullptr,
                    .sink = x.sink ? &present : nullptr,
                    .seeds = seeds},
          .ulysses_size = static_cast<int>(g.ulysses_size),
          .ring_size = static_cast<int>(g.ring_size),
          .ring_rank = static_cast<int>(g.ring_rank),
          .zigzag = g.zigzag,
          .same_sequences = g.same_sequences};
    raise_unless_ok(tfan_usp_check(&p_, &call_.device));
}

Tensor Plan::order(bool of_keys) const {
    Tensor order =
        at::empty({2, (of_keys ? p_.whole.seq_k : p_.whole.seq_q) / p_.ring_size}, ints_);
    raise_unless_ok(tfan_usp_order(&p_, of_keys, order.data_ptr<int32_t>(), &call_.device));
    return order;
}

std::vector<tfan_usp_step> Plan::steps() const {
    std::vector<tfan_usp_step> steps(p_.ring_size);
    for (int i = 0; i < p_.ring_size; i++) raise_unless_ok(tfan_usp_plan(&p_, i, &steps[i]));
    return steps;
}

OptionalTensor Plan::describe(const tfan_usp_block &block, Arguments &x) const {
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
        tables.seeds = x.seed.emplace(at::empty({batch, p_.whole.heads}, ints_.dtype(at::kLong)))
                           .data_ptr<int64_t>();
    if (block.is_placed || tables.seeds)
        raise_unless_ok(tfan_usp_describe(&p_, &block, &tables, &call_.device));
    return shifts;
}

} // namespace turbofan::usp
