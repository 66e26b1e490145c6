// Attention over many ranks on real tensors: the Ulysses exchange, the ring or one plain call, and
// the exchange back.
#pragma once

#include "debug.h"
#include "ring.h"

namespace turbofan {

// [batch, heads, seq] as [batch, seq, heads, 1], so that it travels like the others.
inline Tensor as_rows(const Tensor &lse) {
    return lse.defined() ? lse.transpose(1, 2).unsqueeze(3) : lse;
}

// Those of the queries and of the keys, where rows are reordered.
inline std::array<Tensor, 2> orders_of(const Plan &plan, const Grid &g, const Operands &x) {
    if (!g.reorders(x)) return {};
    return {plan.order(false), plan.order(true)};
}

// Every rank raises here what its blocks would.
inline const Backend &checked_backend(const Operands &held, const Settings &s, const Grid &g) {
    Problem problem = problem_of(held, s, {}, {}, {});
    problem.is_block = g.ring.size > 1;
    const Backend &backend = backend_for(problem);
    check_call(backend, problem);
    return backend;
}

// Then no rank has anything to compute or send, however large the other sizes are.
inline bool has_no_rows(const Operands &x) { return x.q.numel() == 0 && x.keys().numel() == 0; }

inline UspResults usp_fwd(const Operands &x, const Settings &s, const Grid &g, bool wants_lse) {
    UspResults results = usp_fwd_meta(x, s, g, wants_lse);
    const auto &[out, lse, held_q, held_k, held_v, held_out, held_lse] = results;
    const Groups groups(g);
    if (is_debugging()) check_with_waits(x, s, g, groups, wants_lse);

    const bool moves = g.moves_rows(x);
    const Operands held = moves ? held_operands(x, g, held_q, held_k, held_v) : x;
    if (has_no_rows(x)) {
        checked_backend(held, s, g);
        if (has_lengths(x) && x.q.is_cpu())
            check_sequences_on_host(x, g.ulysses.size * g.ring.size, g.zigzag);
        return results;
    }
    const Plan plan(held, s, g, x.q.size(-3), x.keys().size(-3));
    const Backend &backend = checked_backend(held, s, g);
    const Problem shard = problem_of(x, s, out, lse, {});
    const Problem problem = moves ? problem_of(held, s, held_out, held_lse, {}) : shard;
    const auto [query_order, key_order] = orders_of(plan, g, x);
    Ulysses ulysses(groups.ulysses, g);

    if (moves) {
        ulysses.gather(shard.q, problem.q, query_order);
        ulysses.gather(shard.k, problem.k, key_order);
        ulysses.gather(shard.v, problem.v, key_order);
        ulysses.finish();
    }
    if (groups.ring)
        Ring(groups.ring, plan, backend, problem).forward();
    else
        run_forward(backend, problem);
    if (moves) {
        ulysses.scatter(problem.out, shard.out, query_order);
        ulysses.scatter(as_rows(problem.lse), as_rows(shard.lse), query_order);
        ulysses.finish();
    }
    return results;
}

// Arguments as for usp_bwd_meta.
inline InputGradients usp_bwd(const Operands &x, const Settings &s, const Grid &g,
                              const Tensor &out, const Tensor &lse, const Tensor &dout,
                              const OptionalTensor &dlse, Wanted wanted, c10::SymInt kv_heads,
                              at::IntArrayRef orders) {
    InputGradients results =
        usp_bwd_meta(x, s, g, out, lse, dout, dlse, wanted, std::move(kv_heads), orders);
    const auto &[for_q, for_k, for_v, no_dbias, dsink] = results;
    const Groups groups(g);
    if (is_debugging())
        check_agreement(groups, x.q,
                        {{"q.requires_grad", wanted[0]},
                         {"k.requires_grad", wanted[1]},
                         {"v.requires_grad", wanted[2]}});

    zero({dsink});
    if (has_no_rows(x)) return results;

    const Operands held = held_operands(x, g, x.q, x.keys(), x.values());
    const Plan plan(held, s, g, x.q.size(-3) / g.ulysses.size, x.keys().size(-3) / g.ulysses.size);
    const Backend &backend = checked_backend(held, s, g);
    const Problem problem = problem_of(held, s, out, lse.contiguous(), {});
    const auto [dq, dk, dv] = separate(x, for_q, for_k, for_v);
    const Tensor shard_dout = with_batch(x, dout);
    const auto [query_order, key_order] = orders_of(plan, g, x);
    Ulysses ulysses(groups.ulysses, g);

    const int64_t heads = problem.q.size(2);
    Gradients gradients{shard_dout, with_batch(x, dlse.value_or(Tensor())), dq, dk, dv};
    if (dsink.defined()) gradients.dsink = dsink.narrow(0, heads * g.ulysses.rank, heads);
    if (g.moves_rows(x)) {
        const auto held_like = [](const Tensor &like, const Tensor &shard) {
            return shard.defined() ? empty_rows_first(like.sym_sizes(), like.options()) : shard;
        };
        const Tensor dlse_rows = held_like(as_rows(problem.lse), gradients.dlse);
        gradients.dout = held_like(problem.out, dout);
        gradients.dq = held_like(problem.q, dq);
        gradients.dk = held_like(problem.k, dk);
        gradients.dv = held_like(problem.v, dv);
        ulysses.gather(shard_dout, gradients.dout, query_order);
        ulysses.gather(as_rows(gradients.dlse), dlse_rows, query_order);
        ulysses.finish();
        if (dlse) gradients.dlse = dlse_rows.squeeze(3).transpose(1, 2);
    }
    if (dlse) gradients.dlse = gradients.dlse.contiguous();

    if (groups.ring)
        Ring(groups.ring, plan, backend, problem).backward(gradients);
    else
        run_backward(backend, problem, gradients);
    if (g.moves_rows(x)) {
        ulysses.scatter(gradients.dq, dq, query_order);
        ulysses.scatter(gradients.dk, dk, key_order);
        ulysses.scatter(gradients.dv, dv, key_order);
        ulysses.finish();
    }
    return results;
}

} // namespace turbofan
