"""Attention with no option but causal: sizes, head dims and extreme values."""

import math

import pytest
import torch

from tests.attention import reference as attention_reference
from tests.attention.cases import (
    BF16,
    FP16,
    attend,
    both_halves,
    check,
    differing,
    in_fp32_on_cpu,
    inputs_of,
    run,
    tuned_dims,
)

causal_or_not = pytest.mark.parametrize("causal", [False, True])


@both_halves
@causal_or_not
@tuned_dims
@pytest.mark.parametrize(
    ("sq", "sk"),
    [
        *((length, length) for length in (1, 63, 128, 129)),
        *[(63, 65), (193, 129), (1, 257), (257, 1), (65, 385), (384, 192), (513, 129), (193, 385)],
        (63, 1023),
        pytest.param(1023, 1023, marks=pytest.mark.large),
    ],
)
def test_tile_edges(make, sq, sk, d, dv, causal):
    check(make.dense(1, sq, sk, 2, 1 + causal, d, dv, causal=causal))


@pytest.mark.large
@causal_or_not
@tuned_dims
def test_many_tiles_along_each_side(make, d, dv, causal):
    check(make.dense(1, 1023, 1153, 1, 1, d, dv, causal=causal))


@in_fp32_on_cpu
@causal_or_not
@pytest.mark.parametrize(
    ("sq", "sk", "d", "dv"), [(1, 1, 1, 1), (63, 129, 3, 5), (129, 63, 64, 64), (200, 700, 256, 192)]
)
def test_full_precision(make, sq, sk, d, dv, causal):
    check(make.dense(2, sq, sk, 2, 1, d, dv, causal=causal))


@pytest.mark.parametrize(("d", "dv"), [(512, 512), (257, 257), (320, 64), (40, 456)])
@pytest.mark.parametrize(
    "words",
    [
        "plain",
        "causal+deterministic",
        "window+seqlens+sink+dlse",
        "mask+bias+softcap+alibi+dropout+probs+deterministic",
    ],
)
def test_wide_heads(make, words, d, dv):
    check(make.dense(2, 67, 99, 4, 2, d, dv, words))


@both_halves
def test_wide_heads_packed(make):
    check(make.packed([70, 0, 1, 33], [90, 3, 17, 33], 4, 1, 512, None, "causal", 2, 5))


@pytest.mark.parametrize("first", range(1, 257, 32))
def test_every_head_dim(make, first):
    for d in range(first, first + 32):
        check(make.dense(1, 5, 9, 2, 1, d))


@pytest.mark.parametrize("words", ["causal", "bias+dropout+seqlens"])
@pytest.mark.parametrize(
    ("d", "dv"),
    [
        (1, 256),
        (256, 1),
        (8, 8),
        (20, 33),
        (80, 80),
        (96, 64),
        (40, 128),
        (136, 72),
        (160, 160),
        (192, 192),
        (128, 192),
        (200, 128),
        (255, 249),
    ],
)
def test_head_dims_between_the_tuned_ones(make, d, dv, words):
    check(make.dense(2, 130, 150, 2, 1, d, dv, words))


@causal_or_not
@pytest.mark.parametrize(("b", "h", "hk"), [(2, 6, 6), (3, 6, 3), (1, 6, 2), (1, 7, 1), (1, 16, 1)])
def test_grouped_heads(make, b, h, hk, causal):
    check(make.dense(b, 140, 140, h, hk, 64, causal=causal))


@both_halves
@pytest.mark.parametrize("words", ["causal", "bias+dropout"])
@tuned_dims
def test_a_group_with_too_few_key_tiles_to_fill_the_device(make, d, dv, words):
    """The backward then spreads the group's heads over blocks, and sums their dk and dv."""
    check(make.dense(1, 130, 60, 6, 1, d, dv, words))


@pytest.mark.parametrize("uses_out", [False, True])
@pytest.mark.parametrize(("sq", "sk"), [(4, 4), (200, 70)])
def test_gradient_of_lse(make, sq, sk, uses_out):
    problem = make.dense(2, sq, sk, 4, 2, 64, words="causal+dlse")
    check(problem if uses_out else problem | {"dout": None})


def test_a_query_without_keys_ignores_the_gradient_of_its_lse(make):
    problem = make.dense(1, 5, 2, 1, 1, 64, causal=True)
    with_nan, with_zero = (
        run(problem | {"dlse": torch.tensor([[[x, x, x, 1, 2]]], device=make.device)})
        for x in (math.nan, 0.0)
    )
    assert not differing(with_nan, with_zero)


@both_halves
@pytest.mark.parametrize("words", ["causal", "causal+bias+sink"])
@pytest.mark.parametrize("factor", [3, 30])
def test_peaked_softmax(make, factor, words):
    problem = make.dense(1, 200, 500, 2, 2, 64, words=words)
    check(problem | {"q": problem["q"] * factor, "k": problem["k"] * 3})


@pytest.mark.parametrize("dtype", [FP16], ids=str)
@pytest.mark.parametrize("sq", [3, 130])
@pytest.mark.parametrize("slope", [-0.2, -0.02, 0.02, 0.2])
def test_maximum_that_keeps_moving(make, slope, sq):
    problem = make.dense(1, sq, 1000, 1, 1, 64)
    problem["q"][..., 0], problem["k"][0, :, 0, 0] = 8, slope * torch.arange(1000)
    check(problem)


@pytest.mark.parametrize("words", ["plain", "mask"])
@pytest.mark.parametrize(("dtype", "factor"), [(FP16, 1e4), (BF16, 1e4), (BF16, 1e17)], ids=str)
def test_huge_logits_pick_the_best_key(make, factor, words):
    problem = make.dense(1, 150, 300, 2, 2, 64, words=words)
    problem |= {name: problem[name] * factor for name in "qk"}
    results = run(problem)
    best = attention_reference.attention(
        **inputs_of(problem) | {name: problem[name].double() for name in "qkv"}
    )
    torch.testing.assert_close(results["out"], best.to(make.dtype))
    assert all(t.isfinite().all() for t in results.values())


@both_halves
@pytest.mark.parametrize("d", [64, 128])
def test_keys_in_the_middle_that_score_far_above_those_at_both_ends(make, d):
    """Each query gets a rise of its own, from none to past fp32's range."""
    problem = make.dense(1, 96, 700, 2, 1, d)
    problem["q"][..., 0] = torch.logspace(-1, 3.3, 96).view(96, 1)
    problem["k"][..., 0] = 0
    problem["k"][:, 384:512, :, 0] = 0.5
    problem["k"][:, 200, :, 0] = 2
    check(problem)


@pytest.mark.parametrize("words", ["causal", "window+sink", "bias+alibi", "scaled_bias+softcap"])
def test_scale_zero_leaves_the_other_terms(make, words):
    check(make.dense(1, 200, 150, 2, 2, 64, words=words, softmax_scale=0.0))


@pytest.mark.parametrize("words", ["plain", "softcap", "bias+sink"])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_is_not_hidden(make, name, words):
    problem = make.dense(1, 40, 300, 1, 1, 64, words=words)
    problem[name][0, 7, 0, 3] = math.nan
    assert attend(**inputs_of(problem))[0, 7, 0, 3].isnan()


@in_fp32_on_cpu
def test_a_wide_head_in_fp32_against_one_query(make):
    """There torch multiplies by vectors, whose short sums are hard to match where a logit is large."""
    for _ in range(100):
        problem = make.dense(1, 1, 65, 3, 1, 256, words="probs")
        problem["k"][0, 6, 0] = problem["q"][0, 0, 0] / 4
        check(problem)
