// Attention over many ranks on real tensors: the Ulysses exchange, the ring or one plain call, and
// the exchange back.
#include "usp.h"

namespace turbofan::usp {
namespace {

// [batch, heads, seq] as [batch, seq, heads, 1], so that it travels like the others.
Tensor as_rows(const Tensor &lse) { return lse.defined() ? lse.transpose(1, 2).unsqueeze(3) : lse; }

// Those of the queries and of the keys, where rows are reordered.
std::array<Tensor, 2> orders_of(const Plan &plan, const Grid &g, const Arguments &x) {
    if (!g.reorders(x)) return {};
    return {plan.order(false), plan.order(true)};
}

// Every rank raises here what its blocks would.
const Backend &checked_backend(const Arguments &held, const Grid &g) {
    Problem problem = attention::problem_of(held);
    problem.is_block = g.ring_size > 1;
    const Backend &backend = attention::backend_for(problem);
    attention::check_call(backend, problem);
    return backend;
}

// Then no rank has anything to compute or send, however large the other sizes are.
bool has_no_rows(const Arguments &x) { return x.q.numel() == 0 && x.keys().numel() == 0; }

// Refuses the offsets and lengths that a GPU would clamp, as the CPU does.
void check_sequences_on_host(const Arguments &x, const Grid &g) {
    const attention::HostSequences shard(x);
    const int64_t ranks = g.ulysses_size * g.ring_size;
    tfan_usp_params p{.whole = shard.params,
                      .ulysses_size = 1,
                      .ring_size = static_cast<int>(ranks),
                      .zigzag = g.zigzag};
    p.whole.seq_q *= ranks;
    p.whole.seq_k *= ranks;
    const tfan_device host{.kind = TFAN_CPU};
    raise_unless_ok(tfan_usp_check(&p, &host));
}

// What TURBOFAN_DEBUG adds: the ranks compare their calls, and the host reads the lengths.
void check_with_waits(const Arguments &x, const Grid &g, const Groups &groups, bool wants_lse) {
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
                     {"causal", x.causal},
                     {"window_size[0]", x.window_left},
                     {"window_size[1]", x.window_right},
                     {"return_lse", wants_lse},
                     {"seqlens_q is not None", x.lengths_q.has_value()},
                     {"seqlens_k is not None", x.lengths_k.has_value()}});
    check_sequences_on_host(x, g);
}

} // namespace

Results forward(const Arguments &x, const Grid &g, bool wants_lse) {
    Results results = forward_meta(x, g, wants_lse);
    const auto &[out, lse, held_q, held_k, held_v, held_out, held_lse, remainder] = results;
    const Groups groups(g);
    if (is_debugging()) check_with_waits(x, g, groups, wants_lse);

    const bool moves = g.moves_rows(x);
    const Arguments held = moves ? held_arguments(x, g, held_q, held_k, held_v) : x;
    if (has_no_rows(x)) {
        checked_backend(held, g);
        if (x.has_lengths() && x.q.is_cpu()) check_sequences_on_host(x, g);
        return results;
    }
    const Plan plan(held, g, x.q.size(-3), x.keys().size(-3));
    const Backend &backend = checked_backend(held, g);
    const Problem shard = attention::problem_of(x, out, lse);
    const Problem problem =
        attention::problem_of(held, moves ? held_out : out, moves ? held_lse : lse, remainder);
    const auto [query_order, key_order] = orders_of(plan, g, x);
    Ulysses ulysses(groups.ulysses, g);

    if (moves) {
        ulysses.gather(shard.q, problem.q, query_order);
        ulysses.gather(shard.k, problem.k, key_order);
        ulysses.gather(shard.v, problem.v, key_order);
        ulysses.finish();
    }
    if (groups.ring)
        ring_forward(groups.ring, plan, backend, problem);
    else
        attention::run_forward(backend, problem);
    if (moves) {
        ulysses.scatter(problem.out, shard.out, query_order);
        ulysses.scatter(as_rows(problem.lse), as_rows(shard.lse), query_order);
        ulysses.finish();
    }
    return results;
}

InputGradients backward(const Arguments &x, const Grid &g, const BackwardArguments &b,
                        const Shards &shards) {
    InputGradients results = backward_meta(x, g, b, shards);
    const auto &[out, lse, dout, dlse, remainder, wanted] = b;
    const auto &[for_q, for_k, for_v, no_dbias, dsink] = results;
    const Groups groups(g);
    if (is_debugging())
        check_agreement(groups, x.q,
                        {{"q.requires_grad", wanted[0]},
                         {"k.requires_grad", wanted[1]},
                         {"v.requires_grad", wanted[2]}});

    if (dsink.defined()) dsink.zero_();
    if (has_no_rows(x)) return results;

    const Arguments held = held_arguments(x, g, x.q, x.keys(), x.values());
    const Plan plan(held, g, x.q.size(-3) / g.ulysses_size, x.keys().size(-3) / g.ulysses_size);
    const Backend &backend = checked_backend(held, g);
    const Problem problem =
        attention::problem_of(held, out, lse.contiguous(), remainder.value_or(Tensor()));
    const auto [dq, dk, dv] = attention::separate(x, for_q, for_k, for_v);
    const Tensor shard_dout = attention::with_batch(x, dout);
    const auto [query_order, key_order] = orders_of(plan, g, x);
    Ulysses ulysses(groups.ulysses, g);

    const int64_t heads = problem.q.size(2);
    Gradients gradients{shard_dout, attention::with_batch(x, dlse.value_or(Tensor())), dq, dk, dv};
    if (dsink.defined()) gradients.dsink = dsink.narrow(0, heads * g.ulysses_rank, heads);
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
        ring_backward(groups.ring, plan, backend, problem, gradients);
    else
        attention::run_backward(backend, problem, gradients);
    if (g.moves_rows(x)) {
        ulysses.scatter(gradients.dq, dq, query_order);
        ulysses.scatter(gradients.dk, dk, key_order);
        ulysses.scatter(gradients.dv, dv, key_order);
        ulysses.finish();
    }
    return results;
}

} // namespace turbofan::usp
