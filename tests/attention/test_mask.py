"""`mask`: empty, full and mixed tiles, broadcasts and strides."""

import itertools
import math

import pytest
import torch

from tests.attention.cases import (
    BF16,
    FP16,
    captured,
    check,
    expected_of,
    off_by_one,
    on_gpu,
    run,
    tuned_dims,
)

# Whole tiles of 64, 128 and 192 rows or columns fit in it.
BLOCK = 384


def blocks(make, rows):
    """A mask of BLOCK x BLOCK squares: "." is empty, "#" full and "?" random."""
    chances = {".": 0, "#": 1, "?": 0.5}
    return torch.cat(
        [torch.cat([make.coins(BLOCK, BLOCK, chance=chances[c]) for c in row], 1) for row in rows]
    )


def pattern(make, name, sq, sk):
    i, j = torch.arange(sq, device=make.device)[:, None], torch.arange(sk, device=make.device)
    return {
        "nothing": (i < 0) & (j < 0),
        "everything": (i >= 0) & (j >= 0),
        "causal": j <= i,
        "anticausal": j > i,
        "documents": (j <= i) & (i // 150 == j // 150),
        "left padding": (i >= 200) & (j >= 200),
        "right padding": (i < 190) & (j < 130),
        "one pair": (i == sq - 1) & (j == 128),
        "all but one pair": (i != 191) | (j != 255),
        "last key": (i >= 0) & (j == sk - 1),
    }[name]


@pytest.mark.parametrize(("dtype", "d"), [(BF16, 64), (FP16, 128)], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "nothing",
        "everything",
        "causal",
        "anticausal",
        "documents",
        "left padding",
        "right padding",
        "one pair",
        "all but one pair",
        "last key",
    ],
)
def test_regular_masks(make, name, d):
    mask = pattern(make, name, 390, 410)
    problem = make.dense(1, 390, 410, 1, 1, d, mask=mask)
    # A large value makes a single pair's weight show.
    problem["v"][0, 255], problem["q"][0, 191] = 30, problem["k"][0, 255]
    check(problem)


@tuned_dims
@pytest.mark.parametrize(
    ("dtype", "rows", "words"),
    [
        (BF16, ["#.?", "?.#"], "plain"),
        (FP16, ["?#", "..", "#."], "sink"),
        (BF16, ["..", "#?"], "deterministic"),
    ],
    ids=["torch.bfloat16-empty column", "torch.float16-empty row", "torch.bfloat16-deterministic"],
)
def test_empty_full_and_mixed_tiles(make, rows, words, d, dv):
    mask = blocks(make, rows)[:-5, :-3]
    check(make.dense(1, *mask.shape, 1, 1, d, dv, words, mask=mask))


@pytest.mark.parametrize("words", ["causal", "window", "seqlens", "bias+dropout"])
def test_full_tiles_still_obey_the_other_options(make, words):
    mask = blocks(make, ["#?", ".#"])[:500, :600]
    check(make.dense(1, 500, 600, 1, 1, 64, words=words, mask=mask))


@pytest.mark.parametrize("words", ["plain", "deterministic"])
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("along", ["keys", "queries"])
def test_more_than_32_tiles_in_a_line(make, along, d, words):
    """With runs of over 32 empty tiles, and tiles that count on both sides of each 32nd."""
    mask = blocks(make, ["?" + "." * 17 + "#?.#...?#"])[:70, :-9]
    mask[:, 2040:2056], mask[:, 8190:8194] = make.coins(70, 16) & (d == 128), True
    mask = mask if along == "keys" else mask.T.contiguous()
    check(make.dense(1, *mask.shape, 1, 1, d, words=words, mask=mask))


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("shape", list(itertools.product((1, 2), (1, 4), (1, 150), (1, 270))), ids=str)
def test_broadcasts(make, shape, expanded):
    """Each batch entry and head has other tiles empty."""
    mask = make.coins(*shape, chance=0.9)
    for number, matrix in enumerate(mask.flatten(0, 1)):
        matrix[(slice(128, None), slice(0), slice(1, None))[number % 3]] = False
        matrix[:, (slice(128, 256), slice(0, 128), slice(0))[number % 3]] = False
    check(make.dense(2, 150, 270, 4, 2, 64, mask=mask.expand(2, 4, 150, 270) if expanded else mask))


@pytest.mark.parametrize("shape", [(), (43,), (37, 43), (2, 1, 43)], ids=str)
def test_fewer_dimensions(make, shape):
    check(make.dense(3, 37, 43, 2, 1, 64, mask=make.coins(*shape, chance=0.7 if shape else 1)))


@pytest.mark.parametrize("kind", ["aligned", "aligned slice", "transposed", "offset", "every other"])
def test_strides(make, kind):
    mask = pattern(make, "documents", 304, 304) | make.coins(304, 304) & pattern(
        make, "left padding", 304, 304
    )
    mask = {
        "aligned": mask,
        "aligned slice": mask[:, :291],
        "transposed": mask.T.contiguous().T,
        "offset": off_by_one(mask),
        "every other": torch.stack([mask, ~mask], -1)[..., 0],
    }[kind]
    check(make.dense(1, *mask.shape, 2, 1, 64, mask=mask))


def test_a_hidden_score_may_be_anything(make):
    problem = make.dense(1, 130, 200, 2, 2, 64, words="mask+wide_bias")
    problem["bias"][:, 0].masked_fill_(~problem["mask"][:, 0], math.inf)
    problem["bias"][:, 1].masked_fill_(~problem["mask"][:, 0], 1e30)
    check(problem)


@pytest.mark.parametrize("sq", [2, 200])
def test_empty_tiles_are_not_read(make, sq):
    """A NaN in a value would reach the output even through a weight of 0."""
    problem = make.dense(1, sq, 5 * BLOCK, 1, 1, 64, mask=blocks(make, ["#...?"])[:sq])
    expected = expected_of(problem)
    problem["k"][:, 2 * BLOCK : 3 * BLOCK], problem["v"][:, 2 * BLOCK : 3 * BLOCK] = math.nan, math.nan
    expected.assert_met_by(run(problem))


@on_gpu
def test_a_graph_replays_with_another_mask(make):
    problem = make.dense(2, 2 * BLOCK, 2 * BLOCK, 2, 1, 128, mask=blocks(make, ["#.", ".#"]))
    graph, results = captured(problem)
    for rows in ([".?", "#."], ["##", ".."]):
        problem["mask"].copy_(blocks(make, rows))
        graph.replay()
        expected_of(problem).assert_met_by(results)
