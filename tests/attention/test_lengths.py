"""Packed batches, and real lengths inside padding. All padding holds NaNs."""

import pytest
import torch

from tests.attention.cases import (
    BF16,
    FP16,
    both_halves,
    captured,
    check,
    differing,
    expected_of,
    fill_padding,
    in_fp32_on_cpu,
    on_gpu,
    run,
    stored_as,
    tuned_dims,
)

PACKINGS = {
    "one": ([150], [150]),
    "whole tiles": ([128, 64, 192], [128, 64, 192]),
    "tile edges": ([127, 1, 193, 65], [129, 63, 191, 1]),
    "empty ones": ([0, 0, 70, 5, 0, 130, 0], [0, 9, 0, 140, 0, 30, 0]),
    "all empty": ([0, 0], [0, 0]),
    "no queries": ([0, 0], [5, 130]),
    "no keys": ([5, 130], [0, 0]),
    "many short": ([n % 5 for n in range(70)], [n % 7 for n in range(70)]),
    "few queries": ([1, 2, 1], [700, 3, 260]),
}
ROOMS = ([130, 0, 3, 200], [150, 20, 66, 129])


@pytest.mark.parametrize(("before", "after"), [(0, 0), (3, 0), (0, 2), (131, 260)])
@pytest.mark.parametrize("words", ["plain", "causal+sink+dlse"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_packings(make, packing, words, before, after):
    check(make.packed(*PACKINGS[packing], 2, 1, 64, words=words, before=before, after=after))


@both_halves
@tuned_dims
@pytest.mark.parametrize("words", ["causal", "window+seqlens+sink", "softcap+alibi+dropout+seqlens+dlse"])
def test_packed_on_every_kernel(make, words, d, dv):
    check(make.packed(*ROOMS, 2, 1, d, dv, words, before=1, after=7))


@pytest.mark.parametrize("words", ["window", "seqlens", "sink", "softcap", "alibi", "dropout", "dlse"])
@pytest.mark.parametrize(("h", "hk", "d", "dv"), [(2, 2, 128, 128), (6, 2, 20, 36)])
def test_packed_with_each_option(make, words, h, hk, d, dv):
    check(make.packed(*ROOMS, h, hk, d, dv, words, after=5))


@in_fp32_on_cpu
def test_packed_in_full_precision(make):
    check(
        make.packed(*ROOMS, 4, 2, 24, 40, "window+seqlens+sink+softcap+alibi+dropout+dlse", before=2, after=3)
    )


@pytest.mark.parametrize("words", ["causal", "window+alibi+dropout+sink"])
@pytest.mark.parametrize("sides", ["q", "k", "qk"])
def test_padded_offsets(make, sides, words):
    rooms, real = [12, 8, 384, 4, 136], {"q": [9, 8, 100, 0, 129], "k": [9, 0, 130, 4, 136]}
    lengths = {f"seqlens_{side}": make.ints(real[side]) for side in sides}
    check(make.packed(rooms, rooms, 2, 1, 64, words=words, **lengths))


def test_a_packed_batch_of_no_sequences(make):
    check(make.packed([], [], 2, 1, 64, words="sink", after=5))


@pytest.mark.parametrize("hint", [0, 1, 64, 10**6])
def test_max_seqlen_is_only_a_hint(make, hint):
    check(make.packed([300, 20], [400, 270], 4, 1, 64, words="causal", max_seqlen_q=hint, max_seqlen_k=hint))


def test_packed_tensors_and_offsets_with_strides(make):
    problem = make.packed(*ROOMS, 4, 2, 64, words="causal+seqlens")
    for name in ("q", "k", "v", "dout"):
        problem[name] = stored_as(problem[name], "hsd")
    for name in ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k"):
        problem[name] = problem[name].repeat_interleave(2)[::2]
    results = check(problem)
    assert [results[name].stride() for name in ("out", "dq", "dk", "dv")] == [
        problem[name].stride() for name in "qqkv"
    ]


@pytest.mark.parametrize("backend", ["native", "unfused"])
@pytest.mark.parametrize("words", ["plain", "softcap+sink"])
def test_a_sequence_is_untouched_by_its_neighbours_nans(make, words, backend):
    """Their rows share its tiles."""
    problem = make.packed(
        [30, 100, 50], [70, 90, 40], 2, 1, 64, words=words, deterministic=True, backend=backend
    )
    clean = run(problem)
    rows = dict.fromkeys(["q", "dout", "out", "dq"], slice(30, 130)) | dict.fromkeys(
        ["k", "v", "dk", "dv"], slice(70, 160)
    )
    for name in ("q", "dout", "k", "v"):
        problem[name][: rows[name].start], problem[name][rows[name].stop :] = torch.nan, torch.nan
    spoilt = run(problem)
    assert not differing(*({n: r[n][rows[n]] for n in ("out", "dq", "dk", "dv")} for r in (clean, spoilt)))


@pytest.mark.parametrize("backend", ["native", "unfused"])
def test_an_infinite_value_shows_in_its_own_sequence(make, backend):
    problem = make.packed([3, 4], [5, 6], 1, 1, 8, after=2, backend=backend)
    problem["v"][7, 0, 1] = torch.inf
    assert (~run(problem)["out"].isfinite()).nonzero().tolist() == [[row, 0, 1] for row in range(3, 7)]


@pytest.mark.parametrize(("dtype", "d"), [(BF16, 64), (FP16, 128)], ids=str)
@pytest.mark.parametrize(
    "words", ["plain", "causal+sink+dlse", "window+alibi", "wide_bias+mask+probs", "bias+dropout"]
)
@pytest.mark.parametrize("sides", ["q", "k", "qk"])
def test_real_lengths_in_a_dense_batch(make, sides, words, d):
    real = {"q": [0, 1, 128, 65, 199], "k": [70, 129, 0, 193, 1]}
    lengths = {f"seqlens_{side}": make.ints(real[side]) for side in sides}
    check(make.dense(5, 200, 200, 1, 1, d, words=words, **lengths))


def assert_replays(problem, names, *rounds):
    """Each round has new values for the tensors in `names`. Padding keeps its NaNs, so may only grow."""
    graph, results = captured(problem)
    for values in rounds:
        for name, value in zip(names, values, strict=True):
            problem[name].copy_(torch.tensor(value))
        fill_padding(problem)
        graph.replay()
        expected_of(problem).assert_met_by(results)


@on_gpu
@pytest.mark.parametrize("words", ["causal", "window+alibi+sink+deterministic"])
def test_a_graph_replays_with_other_offsets(make, words):
    problem = make.packed([256, 256, 0], [256, 256, 0], 4, 2, 128, words=words)
    rounds = ([0, 1, 512, 512],) * 2, ([0, 0, 0, 512],) * 2, ([5, 140, 141, 400], [0, 300, 300, 500])
    assert_replays(problem, ["cu_seqlens_q", "cu_seqlens_k"], *rounds)


@on_gpu
@pytest.mark.parametrize("sq", [1, 300])
def test_a_graph_replays_with_other_lengths(make, sq):
    lengths = {"seqlens_q": make.ints([sq, sq]), "seqlens_k": make.ints([1, 1])}
    rounds = ([sq, sq], [3000, 2000]), ([sq // 2, sq], [1500, 129]), ([0, 1], [7, 0])
    assert_replays(make.dense(2, sq, 3000, 4, 1, 128, causal=True) | lengths, lengths, *rounds)


@on_gpu
def test_a_gpu_clamps_lengths_and_offsets_to_the_tensors(make):
    dense = make.dense(2, 70, 90, 2, 1, 64, causal=True, seqlens_k=make.ints([0, 90]))
    expected_of(dense).assert_met_by(run(dense | {"seqlens_k": make.ints([-4, 1000])}))
    packed = make.packed([30, 40], [50, 60], 2, 1, 64, words="causal")
    expected_of(packed).assert_met_by(run(packed | {"cu_seqlens_q": make.ints([-3, 30, 500])}))
