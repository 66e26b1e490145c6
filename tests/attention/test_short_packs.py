"""Packs of mostly short sequences, which a GPU divides between two kinds of kernels."""

import pytest
import torch

from tests.attention.cases import (
    BF16,
    FP16,
    assert_as_close_as_unfused,
    attend,
    check,
    differing,
    expected_of,
    on_gpu,
    run,
    stored_as,
    with_shared_parts,
)
from tests.attention.fp8_reference import attend_fp8, with_rounded_inputs
from tests.attention.test_lengths import assert_replays

# With so many empty sequences, a few others make a short pack. One is long from 257 queries and keys on.
EMPTY = [0] * 24
MIXES = {
    "tile edges": ([1, 15, 16, 17, *EMPTY, 33, 2, 0, 5], [2, 17, 16, 15, *EMPTY, 1, 48, 7, 0]),
    "around the limit": ([128, 129, 3, 1, *EMPTY, 250, 2], [128, 128, 3, 255, *EMPTY, 7, 2]),
    "only long": ([*EMPTY, 130, 127, 0], [*EMPTY, 127, 130, 257]),
    "no queries": ([0, 0, *EMPTY], [5, 260, *EMPTY]),
    "no keys": ([5, 260, *EMPTY], [0, 0, *EMPTY]),
}
MIXED = ([3, 150, 0, 20, *EMPTY, 2, 170, 35], [5, 200, 4, 20, *EMPTY, 2, 190, 18])
EVERY_OPTION = "window+seqlens+sink+softcap+alibi+dropout+dlse"

in_bf16 = pytest.mark.parametrize("dtype", [BF16], ids=str)


@in_bf16
@pytest.mark.parametrize(("words", "before"), [("plain", 0), ("causal+sink+alibi+dropout+dlse", 3)])
@pytest.mark.parametrize("mix", MIXES)
def test_mixes(make, mix, words, before):
    check(make.packed(*MIXES[mix], 2, 1, 64, words=words, before=before, after=2 * before))


@pytest.mark.parametrize(
    ("dtype", "d", "dv"), [(FP16, 24, 40), (BF16, 128, 128), (FP16, 192, 128), (BF16, 512, 264)], ids=str
)
def test_every_option_on_every_kernel(make, d, dv):
    rooms = [3, 37, *EMPTY, 18], [20, 33, *EMPTY, 2]
    check(make.packed(*rooms, 4, 2, d, dv, EVERY_OPTION, before=1, after=70))


@in_bf16
def test_long_sequences_keep_their_options_and_their_bits(make):
    lengths = {"seqlens_q": make.ints([max(room - 2, 0) for room in MIXED[0]])}
    problem = make.packed(*MIXED, 2, 2, 64, words=f"{EVERY_OPTION}+deterministic", **lengths)
    problem |= {name: stored_as(problem[name], "hsd") for name in ("q", "k", "v", "dout")}
    assert not differing(check(problem), run(problem))


@in_bf16
def test_more_sequences_than_a_block_has_threads(make):
    rooms = [{1: 129, 2: 130, 298: 131}.get(n, n % 3 // 2) for n in range(300)]
    check(make.packed(rooms, rooms, 1, 1, 8, words="causal", alibi_slopes=torch.ones(1, device=make.device)))


@in_bf16
@pytest.mark.parametrize("frozen", ["q", "kv", "qk", "qkv"])
def test_some_gradients(make, frozen):
    check(make.packed(*MIXES["tile edges"], 2, 1, 64, words="sink") | {"frozen": frozen})


@in_bf16
def test_keys_and_values_that_share_a_vector(make):
    rooms = [40, *EMPTY, 70]
    problem = with_shared_parts(make.packed(rooms, rooms, 2, 1, 64, words="causal"))
    assert_as_close_as_unfused(problem, run(problem))


@in_bf16
def test_fp8_works_on_rounded_copies(make):
    problem = make.packed(*MIXED, 1, 1, 128, words="causal", before=3)
    expected_of(with_rounded_inputs(problem)).assert_met_by(run(problem, attend_fp8))


@in_bf16
def test_a_sequence_is_untouched_by_its_neighbours_nans(make):
    problem = make.packed([3, 5, 4, *EMPTY], [3, 5, 4, *EMPTY], 2, 1, 64)
    clean = run(problem)
    for name in ("q", "dout", "k", "v"):
        problem[name][:3], problem[name][8:] = torch.nan, torch.nan
    assert not differing(*({n: r[n][3:8] for n in ("out", "dq", "dk", "dv")} for r in (clean, run(problem))))


@on_gpu
@pytest.mark.parametrize("words", ["causal", f"{EVERY_OPTION}+deterministic"])
def test_many_sequences_of_any_length(make, words):
    rooms = torch.empty(100).exponential_(1 / 60).int().clamp(max=200).tolist()
    check(make.packed(rooms, rooms, 4, 2, 128, words=words, before=5, after=300))


@on_gpu
def test_a_graph_replays_with_other_long_sequences(make):
    problem = make.packed([12] * 30, [12] * 30, 2, 1, 128, words="causal+alibi+sink")
    rounds = ([0] * 30 + [360],) * 2, ([0, *range(140, 169), 360],) * 2, (list(range(31)),) * 2
    assert_replays(problem, ["cu_seqlens_q", "cu_seqlens_k"], *rounds)


@on_gpu
@in_bf16
@pytest.mark.parametrize(
    ("lengths", "function", "most"),
    [
        pytest.param([2] * 8192 + [16384], attend, 8, id="8192 x 2 and 16384"),
        pytest.param([30] * 1000, attend, 8, id="1000 x 30"),
        pytest.param([100] * 300, attend, 8, id="300 x 100"),
        pytest.param([0] * 50000 + [129] * 200, attend, 8, id="50000 x 0 and 200 x 129"),
        pytest.param([2] * 8192 + [16384], attend_fp8, 11, id="FP8"),
    ],
)
def test_peak_memory_follows_the_tokens(make, lengths, function, most):
    """In q's bytes. The results take 4, and FP8's rounded copies 3."""
    offsets = make.ints([0, *lengths]).cumsum(0).int()
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 0, "max_seqlen_k": 0}
    q, k, v = (make.normal(sum(lengths), 8, 128).requires_grad_() for _ in range(3))
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(function(q=q, k=k, v=v, causal=True, **packing), (q, k, v), q)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= most * q.nbytes
