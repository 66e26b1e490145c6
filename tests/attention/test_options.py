"""Each option alone and in company, then windows, softcap, ALiBi, sinks and probs in detail."""

import itertools
import math

import numpy as np
import pytest
import torch

import turbofan
from tests.attention import reference as attention_reference
from tests.attention.cases import (
    BASE_OPTIONS,
    BF16,
    FP16,
    FP32,
    GENERAL_OPTIONS,
    attend,
    both_halves,
    check,
    expected_of,
    in_fp32_on_cpu,
    inputs_of,
    run,
    tuned_dims,
)

OPTIONS = BASE_OPTIONS + GENERAL_OPTIONS
EVERYTHING = "+".join([*OPTIONS, "probs", "dlse"])


@tuned_dims
@pytest.mark.parametrize(
    ("dtype", "sq", "sk"), [(BF16, 193, 257), (FP16, 257, 191), (BF16, 64, 129), (FP16, 128, 128)], ids=str
)
@pytest.mark.parametrize("word", [word for word in OPTIONS if word != "causal"])
def test_each_option_at_tile_edges(make, word, sq, sk, d, dv):
    check(make.dense(1, sq, sk, 2, 1, d, dv, word))


@pytest.mark.parametrize("words", list(map("+".join, itertools.combinations([*OPTIONS, "dlse"], 2))))
def test_each_pair_of_options(make, words):
    check(make.dense(2, 135, 150, 2, 1, 64, words=words))


@both_halves
@tuned_dims
@pytest.mark.parametrize("words", ["+".join([*BASE_OPTIONS, "dlse"]), EVERYTHING], ids=["base", "all"])
def test_options_together(make, words, d, dv):
    check(make.dense(2, 200, 260, 2, 1, d, dv, words))


@in_fp32_on_cpu
@pytest.mark.parametrize("words", [*OPTIONS, "scaled_bias+softcap", EVERYTHING])
def test_options_in_full_precision(make, words):
    check(make.dense(2, 67, 131, 4, 2, 24, 40, words))


@pytest.mark.parametrize("sq", [5, 200])
@pytest.mark.parametrize(
    "words", ["causal", "window+seqlens", "sink", "mask+dropout", "bias", "wide_bias", "alibi"]
)
def test_lse_has_fp32_accuracy(make, words, sq):
    """The promise asks only for that of the inputs' dtype, but partial results are merged by their lse."""
    problem = make.dense(2, sq, 400, 2, 1, 64, words=words) | {"dout": None}
    torch.testing.assert_close(
        run(problem)["lse"].double(), expected_of(problem).exact["lse"], atol=2e-5, rtol=0
    )


@pytest.mark.parametrize(("sq", "sk"), [(390, 390), (130, 450), (450, 130)])
@pytest.mark.parametrize(
    "window",
    [(0, 0), (1, 0), (63, 0), (127, 0), (128, 128), (-1, 70), (70, -1), (0, 192), (2**31, 2**40)],
    ids=str,
)
def test_windows(make, window, sq, sk):
    check(make.dense(1, sq, sk, 1, 1, 64 if sq == sk else 128, window_size=window))


def test_causal_closes_the_right_side_of_a_window(make):
    problem = make.dense(1, 150, 170, 2, 2, 64)
    closed = check(problem | {"window_size": (20, 50), "causal": True})
    assert torch.equal(closed["out"], run(problem | {"window_size": (20, 0)})["out"])


@pytest.mark.parametrize("words", ["plain", "softcap"])
def test_tiles_outside_a_window_are_not_read(make, words):
    """A NaN in a value would reach the output even through a weight of 0."""
    problem = make.dense(1, 100, 1200, 1, 1, 64, words=words, window_size=(100, 0))
    expected = expected_of(problem)
    problem["k"][:, :700], problem["v"][:, :700] = math.nan, math.nan
    expected.assert_met_by(run(problem))


@both_halves
@pytest.mark.parametrize(("softcap", "factor"), [(0.05, 1), (30.0, 1), (30.0, 20), (50.0, 300), (1e4, 1)])
def test_softcap_from_linear_to_saturated(make, softcap, factor):
    problem = make.dense(1, 130, 200, 2, 1, 64, softcap=softcap)
    check(problem | {"q": problem["q"] * factor})


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["shared", "each its own", "strided", "expanded", "negative"])
def test_alibi_slopes(make, kind, causal):
    slopes = 2.0 ** -torch.arange(1, 9, device=make.device).view(2, 4)
    slopes = {
        "shared": slopes[0],
        "each its own": slopes,
        "strided": slopes.view(4, 2).T,
        "expanded": slopes[1, 1].expand(2, 4),
        "negative": -slopes[1],
    }[kind]
    check(make.dense(2, 150, 90, 4, 2, 64, alibi_slopes=slopes, causal=causal))


@pytest.mark.parametrize("sink_dtype", [None, FP32], ids=["same", "wide"])
@pytest.mark.parametrize("words", ["causal+dlse", "causal+seqlens+mask"])
def test_sinks_far_below_and_far_above_the_scores(make, words, sink_dtype):
    sink = torch.tensor([-200, -3, 0, 4, 12, 200], dtype=sink_dtype or make.dtype, device=make.device)
    check(make.dense(2, 140, 100, 6, 2, 64, words=words, sink=sink.repeat_interleave(2)[::2]))


def test_a_sink_of_minus_infinity_is_no_sink(make):
    sink = torch.tensor([-math.inf, 1], device=make.device)
    check(make.dense(1, 140, 100, 2, 1, 64, words="causal+dlse", sink=sink))


@pytest.mark.parametrize("sk", [0, 2])
def test_a_real_query_without_keys_has_its_sink_as_lse(make, sk):
    problem = make.dense(1, 6, sk, 2, 1, 64, words="causal+sink+dlse", seqlens_q=make.ints([5]))
    lse = check(problem)["lse"]
    torch.testing.assert_close(lse[0, :, :3], problem["sink"][:, None].expand(2, 3))
    assert lse[0, :, 5].isneginf().all()


@pytest.mark.parametrize("words", ["plain", *OPTIONS, "scaled_bias"])
def test_probs(make, words):
    check(make.dense(2, 70, 131, 4, 2, 64, words=f"{words}+probs"))


@pytest.mark.parametrize(("lse", "probs"), list(itertools.product([False, True], repeat=2)))
def test_what_is_returned(make, lse, probs):
    inputs = inputs_of(make.dense(2, 3, 5, 4, 2, 64, 32, return_lse=lse, return_attn_probs=probs))
    inputs["q"].requires_grad_()
    actual, expected = attend(**inputs), attention_reference.attention(**inputs)
    assert type(actual) is type(expected)
    if lse or probs:
        assert [(t.shape, t.requires_grad) for t in actual] == [(t.shape, t.requires_grad) for t in expected]


@pytest.mark.parametrize(
    "pair",
    [[9, 2], torch.tensor([9, 2]), (torch.tensor(9), 2), np.array([9, 2]), torch.Size([9, 2])],
    ids=repr,
)
def test_a_window_is_any_pair_of_integers(make, pair):
    inputs = make.normal(3, 2, 30, 2, 32)
    for function in (turbofan.flash_attn_func, turbofan.flash_attn_with_kvcache):
        assert torch.equal(function(*inputs, window_size=pair), function(*inputs, window_size=(9, 2)))
    assert turbofan.attention_backend(*inputs, window_size=pair) == turbofan.attention_backend(*inputs)
