"""Faults that are known from AMD's GPUs, in few cases, for runs that can afford few."""

import itertools

import pytest

from tests.attention.cases import FP16, check, stored_as


def test_sequence_first_tensors_in_every_variant(make):
    """Megatron's layout. A kernel that takes the batch's stride to be the largest fails the backward."""
    for d, words in itertools.product([64, 128, 256, 512], ["causal", "window+sink+mask+bias+alibi+dropout"]):
        problem = make.dense(2, 70, 90, 2, 1, d, words=words)
        check(problem | {name: stored_as(problem[name], "sbhd") for name in ("q", "k", "v", "dout")})


@pytest.mark.parametrize("dtype", [FP16], ids=str)
def test_gradients_of_scores_that_are_subnormal(make):
    """The MI200's 16-bit products take them for 0."""
    problem = make.dense(1, 40, 500, 1, 1, 64)
    check(problem | {"dout": problem["dout"] / 256})
