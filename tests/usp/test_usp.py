"""Attention over 2 and 4 ranks gives what one device does."""

import math
import os
import random

import pytest
import torch

from tests.attention import cases as attention_cases
from tests.attention.cases import BF16, FP16, FP32, Maker, differing, fill_padding, on_gpu
from tests.attention.fp8_reference import check_fp8, with_rounded_inputs
from tests.support.reference import snr
from tests.usp.cases import EVERY_GRID, Grid, attend, check, grids, run, with_same_sequences

ALL_SCORES = "window+alibi+softcap+sink+dlse"


@pytest.mark.parametrize("words", ["plain", "causal", "causal+sink+dlse", "causal+alibi", ALL_SCORES])
def test_dense(ranks, make, words):
    check(ranks, EVERY_GRID, make.dense(2, 152, 152, 4, 2, 64, words=words))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (3, 0)}], ids=str)
def test_in_fp32(ranks, device, options):
    """Exact enough to show one misplaced key, or a backward that stays with the local keys."""
    check(ranks, EVERY_GRID, Maker(device, FP32).dense(1, 16, 16, 4, 4, 64, words="sink+dlse", **options))


@pytest.mark.parametrize("backend", ["native", "unfused"])
@pytest.mark.parametrize("dv", [20, 64])
def test_keys_and_values_that_share_a_vector(ranks, make, backend, dv):
    problem = attention_cases.with_shared_parts(make.dense(1, 256, 256, 2, 2, 64, dv, "causal"))
    for grid in (Grid(2, 1), Grid(2, 2), Grid(1, 4, "zigzag")):
        attention_cases.assert_as_close_as_unfused(problem, run(ranks, grid, problem, backend=backend))


@attention_cases.both_halves
def test_training_gives_the_bits_of_inference(ranks, make):
    """The ring has more blocks than one merge takes."""
    problem = attention_cases.with_shared_parts(make.dense(1, 256, 256, 2, 2, 64, words="causal+alibi"))
    grid = Grid(1, 4, "zigzag")
    trained, frozen = (run(ranks, grid, problem, frozen=names) for names in ((), ("q", "k", "v")))
    assert torch.equal(trained["out"], frozen["out"])
    assert snr(trained["dq"], attention_cases.expected_of(problem).exact["dq"]) > 26


@pytest.mark.parametrize("window", [(70, 0), (200, 30), (-1, 100), (0, 0)], ids=str)
def test_windows_that_trim_the_pieces(ranks, make, window):
    check(ranks, grids((1, 2), (1, 4)), make.dense(1, 1104, 1104, 1, 1, 16, window_size=window))


@pytest.mark.parametrize(("sq", "sk"), [(40, 168), (168, 40)])
@pytest.mark.parametrize("words", ["causal+sink", ALL_SCORES, "causal+seqlens+alibi"])
def test_cross_attention(ranks, make, sq, sk, words):
    check(ranks, grids((1, 4), (2, 2)), make.dense(3, sq, sk, 2, 2, 32, words=words))


@pytest.mark.parametrize("words", ["causal+sink", ALL_SCORES])
def test_lengths_that_leave_ranks_without_tokens(ranks, make, words):
    lengths = make.ints([17, 0, 1, 21])
    check(
        ranks,
        grids((1, 4), (2, 2)),
        make.dense(4, 96, 96, 2, 1, 32, words=words, seqlens_q=lengths, seqlens_k=lengths),
    )


@pytest.mark.parametrize("words", ["plain", "causal", "causal+seqlens+sink", f"seqlens+{ALL_SCORES}"])
@pytest.mark.parametrize("same", [True, False], ids=["self", "cross"])
def test_packed(ranks, make, words, same):
    rooms = [24, 0, 280, 8, 48]
    problem = make.packed(rooms, rooms if same else [40, 16, 136, 0, 8], 4, 2, 64, None, words, 8, 16)
    if same:
        problem |= {name: problem[name].nan_to_num() for name in ("k", "v")}
        problem = fill_padding(with_same_sequences(problem))
    check(ranks, EVERY_GRID, problem)


def test_a_pack_of_mostly_short_sequences(ranks, make):
    """A block's padding has the rows of other blocks, which the sink's gradient must leave out."""
    rooms = [8, 40, *[0] * 24, 600, 4]
    problem = make.packed(rooms, rooms, 1, 1, 16, words="causal+alibi+sink")
    check(ranks, grids((1, 2)), with_same_sequences(problem))


@pytest.mark.parametrize("words", ["causal", ALL_SCORES])
def test_contiguous_packs_are_cut_anywhere(ranks, make, words):
    """The last rank has only padding."""
    rooms = [5, 61, 1, 0, 9]
    check(
        ranks,
        [Grid(1, 4), Grid(2, 2), Grid(2, 1)],
        with_same_sequences(make.packed(rooms, rooms, 2, 1, 32, None, words, 1, 79)),
    )


@pytest.mark.parametrize(("rooms", "lengths"), [([12, 8], [9, 8]), ([8], [7]), ([16], [3])], ids=str)
def test_chunks_of_padding(ranks, make, rooms, lengths):
    lengths = make.ints(lengths)
    problem = make.packed(rooms, rooms, 2, 2, 64, words="causal", seqlens_q=lengths, seqlens_k=lengths)
    problem |= {name: problem[name].nan_to_num(200) for name in ("q", "k", "v", "dout")}
    check(ranks, [Grid(1, 2, "zigzag")], with_same_sequences(problem))


@pytest.mark.parametrize(
    ("grid", "heads", "kv_heads"),
    [
        (Grid(4, 1), 8, 2),
        (Grid(4, 1, "zigzag"), 4, 1),
        (Grid(4, 1), 12, 6),
        (Grid(2, 2, "zigzag"), 6, 3),
        (Grid(2, 1), 2, 1),
    ],
    ids=str,
)
def test_key_heads_that_ulysses_does_not_divide(ranks, make, grid, heads, kv_heads):
    check(ranks, [grid], make.dense(2, 8, 8, heads, kv_heads, 64, words="causal+alibi+sink"))


@pytest.mark.parametrize("grid", [Grid(2, 1), Grid(1, 2), Grid(2, 2, "zigzag")], ids=str)
@pytest.mark.parametrize("order", attention_cases.LAYOUTS)
def test_memory_orders(ranks, make, grid, order):
    length = 3 * grid.size * (2 if grid.layout == "zigzag" else 1)
    check(ranks, [grid], make.dense(2, length, length, 4, 4, 64, words="causal"), order)


@pytest.mark.parametrize(
    ("dtype", "d", "dv"), [(FP16, 128, 128), (BF16, 192, 128), (BF16, 256, 256), (FP16, 21, 3)]
)
def test_dtypes_and_head_dims(ranks, make, d, dv):
    check(
        ranks, [Grid(1, 2, "zigzag"), Grid(2, 2)], make.dense(1, 280, 280, 2, 2, d, dv, words="window+sink")
    )


@pytest.mark.parametrize("frozen", [("q",), ("k", "sink"), ("k", "v"), ("q", "k", "v")], ids=str)
def test_frozen_inputs(ranks, make, frozen):
    check(ranks, grids((1, 2), (2, 2)), make.dense(1, 40, 40, 2, 2, 32, words="causal+sink", frozen=frozen))


def test_without_lse_and_with_only_its_gradient(ranks, make):
    check(ranks, grids((1, 2), (2, 2)), make.dense(1, 40, 40, 2, 2, 32, words="causal", return_lse=False))
    check(ranks, grids((1, 2), (2, 2)), make.dense(1, 40, 40, 2, 2, 32, words="causal+dlse", dout=None))


@pytest.mark.parametrize(("b", "sq", "sk"), [(2, 0, 0), (2, 0, 8), (2, 8, 0), (0, 8, 8)])
def test_empty_shards(ranks, make, b, sq, sk):
    check(ranks, grids((2, 1), (1, 2), (2, 2)), make.dense(b, sq, sk, 2, 1, 32, words="causal+sink+dlse"))


@pytest.mark.parametrize(("rooms", "after"), [([], 0), ([0], 0), ([], 8)], ids=str)
def test_empty_packs(ranks, make, rooms, after):
    check(ranks, grids((2, 1), (1, 2)), make.packed(rooms, rooms, 2, 1, 32, words="causal", after=after))


def test_unfused_blocks(ranks, make):
    check(ranks, grids((1, 4), (2, 2)), make.dense(2, 40, 56, 2, 2, 16, words=ALL_SCORES, backend="unfused"))
    rooms = [24, 0, 40]
    check(
        ranks,
        grids((1, 4), (2, 2)),
        make.packed(rooms, rooms, 2, 1, 16, None, f"seqlens+{ALL_SCORES}", backend="unfused"),
    )


@pytest.mark.parametrize("words", ["causal", "window", "window+seqlens"])
def test_deterministic(ranks, make, words):
    problem = make.dense(1, 1200, 1200, 1, 1, 16, words=f"{words}+deterministic")
    check(ranks, grids((1, 2)), problem)
    grid = Grid(1, 2, "zigzag")
    assert not differing(run(ranks, grid, problem), run(ranks, grid, problem))


@on_gpu
@pytest.mark.parametrize("words", ["causal", "window+deterministic", "causal+alibi+seqlens"])
def test_more_tiles_than_sms(ranks, make, words):
    check(ranks, grids((1, 2)), make.dense(2, 2400, 2400, 16, 8, 128, words=words))
    rooms = [1600, 8, 2400]
    check(ranks, grids((1, 2), (2, 1)), make.packed(rooms, rooms, 8, 8, 64, words=words))


def test_scores_far_apart_between_ranks(ranks, make):
    """Logits of -120 on the first rank's keys and 0 or 120 on the second's."""
    problem = make.dense(1, 64, 64, 1, 1, 64)
    problem["q"].zero_()[..., 0] = 1
    problem["k"].zero_()[..., 0] = -960
    problem["k"][:, 32:, :, 0] *= -(torch.arange(32, device=make.device) % 2).view(32, 1)
    check(ranks, [Grid(1, 2)], problem)


@pytest.mark.parametrize("grid", [Grid(2, 1, "zigzag"), Grid(1, 2), Grid(1, 4, "zigzag")], ids=str)
@pytest.mark.parametrize(("words", "d"), [("causal", 128), ("window+sink", 64), ("causal+alibi", 64)])
def test_fp8(ranks, make, grid, words, d):
    """Pieces of whole 64-row blocks are rounded as on one device."""
    problem = make.dense(1, 512, 512, 2, 1, d, words=words)
    check_fp8(problem, run(ranks, grid, problem, fp8=True))


def test_fp8_at_logits_of_1000(ranks, make):
    """Which FP8 tensor cores would get wrong."""
    problem = make.dense(1, 256, 256, 2, 1, 64, words="causal")
    problem["q"][..., 3] = problem["k"][..., 3] = 90
    actual = run(ranks, Grid(1, 2, "zigzag"), problem, fp8=True)
    attention_cases.expected_of(with_rounded_inputs(problem)).assert_met_by(actual)


@pytest.mark.parametrize("grid", [Grid(2, 1, "zigzag"), Grid(1, 2, "zigzag")], ids=str)
def test_packed_fp8(ranks, make, grid):
    lengths = make.ints([200, 256])
    problem = make.packed(
        [256] * 2, [256] * 2, 2, 1, 64, words="causal", seqlens_q=lengths, seqlens_k=lengths
    )
    check_fp8(problem, run(ranks, grid, with_same_sequences(problem), fp8=True))


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_one_rank_is_the_plain_call(make, layout):
    problem = make.dense(2, 33, 45, 4, 2, 64, words=f"dropout+deterministic+{ALL_SCORES}")
    alone = attention_cases.run(problem | {"layout": layout, "qkv_format": "sbhd"}, attend)
    assert not differing(alone, attention_cases.run(problem))


def test_ulysses_drops_what_one_device_does(ranks, make):
    check(ranks, grids((2, 1), (4, 1)), make.dense(2, 40, 40, 4, 2, 32, words="causal+dropout"))
    check(ranks, grids((2, 1), (4, 1)), make.packed([16, 40], [24, 8], 4, 2, 32, words="dropout"))


@pytest.mark.parametrize("grid", grids((1, 2), (2, 2), (1, 4)), ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_in_a_ring(ranks, make, grid, causal):
    """With v the identity, the output shows the mask. The same seeds must give it in both passes."""
    length = 128
    problem = make.dense(1, length, length, 2, 2, length, words="dropout", causal=causal, dropout_p=0.5)
    identity = torch.eye(length).to(problem["v"])[None, :, None].repeat(1, 1, 2, 1)
    shown = run(ranks, grid, problem | {"q": torch.zeros_like(problem["q"]), "v": identity})["out"]
    kept = shown.transpose(1, 2) != 0
    visible = torch.ones_like(kept).tril(0 if causal else length)
    assert abs(kept.sum() / visible.sum() - 0.5) < 0.02
    tiles = kept.unfold(2, 16, 16).unfold(3, 16, 16).flatten(0, 3).flatten(1)
    tiles = tiles[tiles.any(1)]
    assert len(tiles.cpu().unique(dim=0)) == len(tiles), "a part of the mask repeats"

    q, k, v = leaves = [problem[name].double().requires_grad_() for name in "qkv"]
    scores = torch.einsum("bihd,bjhd->bhij", q, k).masked_fill(~visible, -math.inf) / math.sqrt(length)
    out = torch.einsum("bhij,bjhd->bihd", 2 * kept * scores.softmax(-1), v)
    exact = [out, *torch.autograd.grad(out, leaves, problem["dout"].double())]
    actual = run(ranks, grid, problem)
    for name, t in zip(["out", "dq", "dk", "dv"], exact, strict=True):
        assert (actual[name] - t).abs().max() < 0.02 * t.abs().max(), name


@pytest.mark.parametrize("seed", range(24))
def test_random_problems(ranks, device, seed):
    rng = random.Random(seed)
    grid = Grid(*rng.choice([(1, 2), (1, 4), (1, 4), (2, 2)]), rng.choice(["contiguous", "zigzag"]))
    make = Maker(device, rng.choice([BF16, FP16, FP32]))
    words = "+".join(["plain", *rng.sample(["causal", "alibi", "sink", "softcap", "seqlens", "dlse"], 2)])
    window = {"window_size": (rng.choice([-1, 0, 5, 90]), rng.choice([-1, 0, 70]))}
    rooms_q = [8 * rng.randrange(25) for _ in range(3)]
    rooms_k = rng.choice([rooms_q, [8 * rng.randrange(25) for _ in range(3)]])
    if rng.random() < 0.5:
        problem = make.dense(2, sum(rooms_q), sum(rooms_k), 2, 1, 16, None, words, **window)
    else:
        problem = make.packed(rooms_q, rooms_k, 2, 1, 16, None, words, **window)
    if rooms_q == rooms_k and "seqlens" not in words:
        problem = with_same_sequences(problem)
    has_gpu_kernels = device == "cuda" or "TURBOFAN_EMULATOR_LIBRARY" in os.environ
    if has_gpu_kernels and make.dtype != FP32 and seed % 2:
        problem["backend"] = "portable"
    check(ranks, [grid], problem)
