"""`bias` and its gradient: broadcasts, dtypes, strides, and values that hide a key."""

import itertools
import math

import pytest
import torch

from tests.attention.cases import (
    BF16,
    FP16,
    FP32,
    attend,
    both_halves,
    check,
    differing,
    expected_of,
    inputs_of,
    off_by_one,
    run,
    tuned_dims,
)
from tests.support.watcher import Watcher


@pytest.mark.parametrize(
    ("dtype", "d", "wide", "words"),
    [(BF16, 128, False, "plain"), (FP16, 64, True, "causal+seqlens+dlse")],
    ids=str,
)
@pytest.mark.parametrize("shape", list(itertools.product((1, 2), (1, 4), (1, 133), (1, 136))), ids=str)
def test_broadcasts(make, shape, d, wide, words):
    """A sink keeps the gradient of a bias that is constant along the keys from being 0."""
    bias = make.normal(*shape, dtype=FP32 if wide else None)
    check(make.dense(2, 133, 136, 4, 2, d, words=f"{words}+sink", bias=bias))


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("words", ["plain", "causal+seqlens"])
def test_a_bias_for_each_key_over_many_tiles(make, words, heads, d):
    check(make.dense(2, 400, 264, 4, 1, d, words=words, bias=make.normal(2, heads, 1, 264)))


@pytest.mark.parametrize("batch", [6, 9, 11, 16])
@pytest.mark.parametrize("words", ["plain", "causal+seqlens", "causal+deterministic"])
@pytest.mark.parametrize("frozen", [[], ["bias"]], ids=["trained", "frozen"])
def test_many_sequences_share_a_bias(make, frozen, words, batch):
    """A GPU takes up to eight of them abreast."""
    check(make.dense(batch, 140, 264, 2, 1, 64, words=words, bias=make.normal(2, 140, 264), frozen=frozen))


@pytest.mark.parametrize("shape", [(), (43,), (37, 43), (2, 1, 43)], ids=str)
def test_fewer_dimensions(make, shape):
    check(make.dense(3, 37, 43, 2, 1, 64, words="sink", bias=make.normal(*shape)))


@pytest.mark.parametrize("shape", [(1, 1, 70, 72), (2, 2, 1, 72), (2, 1, 70, 1), (1, 1, 1, 1)], ids=str)
def test_an_expanded_bias_gets_a_whole_gradient(make, shape):
    check(make.dense(2, 70, 72, 2, 1, 64, bias=make.normal(*shape).expand(2, 2, 70, 72)))


@both_halves
@tuned_dims
@pytest.mark.parametrize("kind", ["aligned", "aligned slice", "odd rows", "wide"])
def test_with_and_without_its_gradient_on_every_kernel(make, kind, d, dv):
    sq, sk = 200, 264 if kind == "aligned" else 261
    bias = make.normal(
        1, 2, sq, 272 if kind == "aligned slice" else sk, dtype=FP32 if kind == "wide" else None
    )
    bias[..., sk:] = math.nan
    problem = make.dense(1, sq, sk, 2, 2, d, dv, bias=bias[..., :sk])
    expected = expected_of(problem)
    with Watcher():
        trained, frozen = run(problem), run(problem | {"frozen": ["bias"]})
    expected.assert_met_by(trained)
    expected.assert_met_by(frozen, without=["dbias"])


@pytest.mark.parametrize("before_scale", [False, True])
@pytest.mark.parametrize(
    "kind", ["transposed", "heads innermost", "offset", "every other", "other half", "overlapping"]
)
def test_strides_and_dtypes(make, kind, before_scale):
    bias = make.normal(2, 2, 136, 144).mul_(8 if before_scale else 1)
    bias = {
        "transposed": bias.mT.contiguous().mT,
        "heads innermost": bias.contiguous(memory_format=torch.channels_last),
        "offset": off_by_one(bias),
        "every other": bias.repeat_interleave(2, dim=3)[..., ::2],
        "other half": bias.to(FP16),
        "overlapping": bias.as_strided(bias.shape, (0, 8, 8, 1)),
    }[kind]
    check(make.dense(2, 136, 144, 2, 1, 64, bias=bias, bias_before_scale=before_scale))


@pytest.mark.parametrize("words", ["scaled_bias", "scaled_bias+softcap", "bias+softcap"])
@pytest.mark.parametrize("scale", [0.05, 0.25])
def test_order_of_scale_cap_and_bias(make, words, scale):
    check(make.dense(2, 130, 140, 2, 1, 64, words=words, softmax_scale=scale))


@pytest.mark.parametrize("before_scale", [False, True])
@pytest.mark.parametrize(
    ("dtype", "wide", "value"),
    [
        (BF16, False, -math.inf),
        (BF16, False, -1e9),
        (BF16, False, torch.finfo(BF16).min),
        (FP16, False, -math.inf),
        (FP16, False, torch.finfo(FP16).min),
        (FP16, True, -1e9),
        (BF16, True, torch.finfo(FP32).min),
    ],
    ids=str,
)
def test_a_very_negative_bias_is_a_mask(make, wide, value, before_scale):
    mask = make.coins(150, 264)
    mask[40:50], mask[:, :128], mask[:, 200] = False, False, False
    bias = make.normal(150, 264, dtype=FP32 if wide else None).masked_fill_(~mask, value)
    results = check(make.dense(1, 150, 264, 2, 1, 64, bias=bias, bias_before_scale=before_scale))
    assert results["lse"][..., 40:50].isneginf().all()


@both_halves
@pytest.mark.parametrize("value", [-1e4, 1e4])
def test_a_large_bias_on_a_whole_row_hides_nothing(make, value):
    problem = make.dense(1, 70, 136, 2, 1, 64)
    shifted = run(problem | {"bias": torch.full((70, 136), value, dtype=make.dtype, device=make.device)})
    # fp32 holds such scores to about 1e-3.
    for name, t in run(problem).items():
        if name != "lse":
            torch.testing.assert_close(shifted[name], t, atol=1e-2, rtol=1e-2)


def test_nan_in_the_bias_is_not_hidden(make):
    problem = make.dense(1, 70, 136, 1, 1, 64, words="bias")
    problem["bias"][0, 0, 7, 130] = math.nan
    assert attend(**inputs_of(problem)).isnan().any(3).flatten().nonzero().tolist() == [[7]]


@pytest.mark.parametrize("frozen", [[], ["bias"]], ids=["trained", "frozen"])
def test_bias_and_mask_are_neither_expanded_nor_changed(make, frozen):
    given = {"bias": make.normal(1, 1, 1, 1000), "mask": make.coins(2, 1, 1, 1000)}
    before = {name: t.clone() for name, t in given.items()}
    problem = make.dense(2, 300, 1000, 1, 1, 8, frozen=frozen, **given)
    with Watcher() as watcher:
        run(problem)
    assert max(shape.numel() for shape in watcher.allocations if len(shape) > 1) < 300 * 1000
    assert (1, 1, 1, 1000) not in watcher.allocations or not frozen
    assert not differing(given, before)
