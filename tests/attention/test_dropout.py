"""Dropout: the mask that a seed gives, and the seeds that torch's generator gives."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import turbofan
from tests.attention import dropout_reference
from tests.attention.cases import attend, both_halves, captured, check, differing, on_gpu, run, tuned_dims

BACKENDS = pytest.mark.parametrize("backend", ["native", "portable", "unfused"])


def revealing(make, b, h, size, d=None, **options):
    """Equal weights, and identities for v and dout: out is then the mask, and dv is its transpose."""
    problem = make.dense(b, size, size, h, h, d or size, size, **options)
    problem["q"].zero_()
    problem["v"][:] = problem["dout"][:] = torch.eye(size, device=make.device)[:, None]
    return problem


def masks(results):
    """The forward's and the backward's, `[b, h, sq, sk]`."""
    return results["out"].transpose(1, 2) != 0, results["dv"].permute(0, 2, 3, 1) != 0


def generator_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


@BACKENDS
@tuned_dims
@pytest.mark.parametrize("chance", [0.1, 0.9])
def test_every_pass_and_back_end_keeps_the_same_weights(make, backend, chance, d, dv):
    seeds = make.seeds(2, 2)
    results = run(
        revealing(
            make, 2, 2, dv, d, dropout_p=chance, dropout_seed=seeds, return_attn_probs=True, backend=backend
        )
    )
    expected = dropout_reference.kept(seeds.cpu(), chance, dv, dv)
    for kept in (*masks(results), results["probs"] != 0):
        assert torch.equal(kept.cpu(), expected)


@pytest.mark.parametrize("chance", [2**-16, 2**-15, 0.5 - 2**-16, 1 - 2**-15])
def test_the_chance_is_rounded_to_15_bits(make, chance):
    seeds = make.seeds(1, 2)
    kept = masks(run(revealing(make, 1, 2, 256, dropout_p=chance, dropout_seed=seeds)))[0]
    assert torch.equal(kept, dropout_reference.kept(seeds, chance, 256, 256))


@pytest.mark.parametrize("chance", [0.01, 0.1, 0.5, 0.97])
def test_weights_are_dropped_at_the_rate_and_independently(make, chance):
    kept, in_backward = masks(run(revealing(make, 2, 2, 256, dropout_p=chance)))
    assert torch.equal(kept, in_backward)
    noise = (kept.double() - (1 - chance)) / math.sqrt(chance * (1 - chance))
    neighbours = [
        noise.roll(1, 0),
        noise.roll(1, 1),
        *(noise.roll(n, axis) for n in (1, 8, 16, 128) for axis in (2, 3)),
    ]
    for values in (noise, *(noise * other for other in neighbours)):
        assert values.mean().abs() < 7 / math.sqrt(values.numel())


@both_halves
@pytest.mark.parametrize("chance", [0.01, 0.5, 0.9])
def test_kept_weights_are_scaled_up(make, chance):
    check(make.dense(2, 140, 270, 4, 2, 64, words="dropout+causal+dlse", dropout_p=chance))


@BACKENDS
def test_dropping_everything_gives_zeros(make, backend):
    problem = make.dense(
        1, 70, 140, 2, 1, 64, words="dropout+bias+sink+probs", dropout_p=1.0, backend=backend
    )
    assert [name for name, t in check(problem).items() if t.any()] == ["lse"]


def test_lse_is_taken_before_dropout(make):
    problem = make.dense(1, 70, 140, 2, 1, 64, words="dropout")
    torch.testing.assert_close(
        run(problem)["lse"], run(problem | {"dropout_p": 0.0, "dropout_seed": None})["lse"]
    )


@pytest.mark.parametrize("kind", ["transposed", "expanded", "small"])
def test_seed_tensors(make, kind):
    seeds = {
        "transposed": make.seeds(3, 2).T,
        "expanded": make.seeds(1, 3).expand(2, 3),
        "small": torch.arange(-3, 3, device=make.device).view(2, 3),
    }[kind]
    check(make.dense(2, 40, 50, 3, 1, 64, dropout_p=0.5, dropout_seed=seeds))


@BACKENDS
def test_the_generator_gives_a_new_mask_each_call(make, backend):
    problem = revealing(make, 1, 1, 64, dropout_p=0.5, backend=backend)
    outs = []
    for seed in (1, None, 1, 2):
        if seed is not None:
            torch.manual_seed(seed)
        outs.append(run(problem)["out"])
        assert outs[-1].unique().tolist() == [0, 1 / 32]
    assert [torch.equal(outs[0], out) for out in outs[1:]] == [False, True, False]


def test_back_ends_draw_the_same_mask_from_the_generator(make):
    problem, drawn = revealing(make, 2, 3, 64, dropout_p=0.3), []
    for backend in ("native", "auto", "unfused"):
        torch.manual_seed(5)
        drawn.append(masks(run(problem | {"backend": backend}))[0])
    assert all(torch.equal(drawn[0], other) for other in drawn[1:])


def test_packed_sequences_draw_masks_of_their_own(make):
    problem = revealing(make, 2, 1, 64, dropout_p=0.5)
    problem |= {name: problem[name].flatten(0, 1) for name in ("q", "k", "v", "dout")}
    offsets = make.ints([0, 64, 128])
    results = run(
        problem | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 64, "max_seqlen_k": 64}
    )
    forward, backward = masks({name: results[name].unflatten(0, (2, 64)) for name in ("out", "dv")})
    assert torch.equal(forward, backward)
    assert 0.45 < (forward[0] == forward[1]).float().mean() < 0.55


@pytest.mark.parametrize("words", ["plain", "dropout"])
def test_the_generator_is_left_alone_without_dropout_or_with_seeds(make, words):
    problem = make.dense(1, 8, 8, 2, 2, 64, words=words)
    before = generator_state(make.device)
    run(problem)
    assert torch.equal(generator_state(make.device), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(make, reentrant):
    problem = revealing(make, 2, 2, 64)
    v = problem["v"].requires_grad_()
    out = checkpoint(
        lambda v: attend(q=problem["q"], k=problem["k"], v=v, dropout_p=0.5), v, use_reentrant=reentrant
    )
    out.backward(problem["dout"])
    assert torch.equal(*masks({"out": out, "dv": v.grad}))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_calls_draw_new_masks(make):
    """Nor may the compiler merge two calls with equal arguments."""

    def twice(q, k, v):
        return [turbofan.flash_attn_func(q, k, v, 0.5) for _ in range(2)]

    compiled = torch.compile(twice, fullgraph=True, dynamic=True)
    problem, seen = revealing(make, 2, 3, 64), []
    v = problem["v"].requires_grad_()
    for _ in range(2):
        first, second = compiled(problem["q"], problem["k"], v)
        (dv,) = torch.autograd.grad(first, v, problem["dout"])
        assert torch.equal(*masks({"out": first, "dv": dv}))
        seen += [first.detach(), second.detach()]
    assert len(torch.stack(seen).float().unique(dim=0)) == 4


@on_gpu
def test_each_replay_of_a_graph_draws_a_new_mask(make):
    problem = revealing(make, 2, 2, 64, dropout_p=0.5)  # a graph does not keep its inputs alive
    graph, results = captured(problem)
    seen = []
    for seed in (1, None, 1):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        assert torch.equal(*masks(results))
        seen.append({"out": results["out"].clone()})
    assert differing(seen[0], seen[1])
    assert not differing(seen[0], seen[2])
