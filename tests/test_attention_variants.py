"""One test that reaches every variant of a dtype, for runs that can afford few."""

import itertools

from attention_cases import check, stored_as


def test_sequence_first_tensors_in_every_variant(make):
    """Megatron's layout. A kernel that takes the batch's stride to be the largest fails the backward."""
    for d, words in itertools.product([64, 128, 256], ["causal", "window+sink+mask+bias+alibi+dropout"]):
        problem = make.dense(2, 70, 90, 2, 1, d, words=words)
        check(problem | {name: stored_as(problem[name], "sbhd") for name in ("q", "k", "v", "dout")})
