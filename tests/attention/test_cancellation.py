"""Gradients that are small differences of large terms, because the keys or the values share a part."""

import pytest
import torch

import turbofan
from tests.attention.cases import (
    SHARED_PARTS,
    assert_as_close_as_unfused,
    both_halves,
    check,
    tuned_dims,
    with_shared_parts,
)
from tests.support.watcher import Watcher


@both_halves
@tuned_dims
@pytest.mark.parametrize("kind", SHARED_PARTS)
def test_shared_parts(make, kind, d, dv):
    problem = with_shared_parts(make.dense(1, 200, 300, 2, 1, d, dv), kind)
    assert_as_close_as_unfused(problem, check(problem))


@pytest.mark.parametrize("dv", [3, 24, 40, 100, 400])
@pytest.mark.parametrize("words", ["causal+seqlens", "window+sink+dlse", "bias+softcap", "mask"])
def test_with_options_and_any_head_dim(make, words, dv):
    problem = with_shared_parts(make.dense(2, 150, 290, 2, 2, 64, dv, words))
    assert_as_close_as_unfused(problem, check(problem))


def test_packed(make):
    problem = with_shared_parts(make.packed([130, 0, 70], [200, 5, 300], 2, 1, 64, None, "causal", 3, 9))
    assert_as_close_as_unfused(problem, check(problem))


@pytest.mark.parametrize("dv", [72, 128])
def test_few_queries_with_many_keys(make, dv):
    problem = with_shared_parts(make.dense(1, 20, 2000, 2, 1, 128, dv))
    assert_as_close_as_unfused(problem, check(problem))


@pytest.mark.parametrize("sharpness", [4, 30])
@pytest.mark.parametrize("words", ["plain", "alibi"])
def test_rows_with_few_weights(make, words, sharpness):
    """With slopes, unfused PyTorch's softmax is in fp32."""
    check(
        with_shared_parts(
            make.dense(1, 200, 300, 2, 2, 64, None, words, softmax_scale=sharpness / 8), "constant"
        )
    )


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize("exponent", [-14, -20, -24])
def test_subnormal_outputs(make, exponent):
    problem = make.dense(1, 70, 200, 1, 1, 64)
    problem["v"] *= 2.0**exponent
    problem["dout"] *= 4096
    check(problem)


@pytest.mark.parametrize(("frozen", "extra"), [("", 1), ("q", 1), ("qk", 0), ("qkv", 0)])
def test_only_a_backward_that_sums_rows_pays_for_the_remainder(make, frozen, extra):
    inputs = [make.normal(1, 100, 2, 64).requires_grad_(name not in frozen) for name in "qkv"]
    with Watcher() as watcher:
        turbofan.flash_attn_func(*inputs)
    assert watcher.allocations.count((1, 2, 100, 64)) == extra
