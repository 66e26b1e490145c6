"""Gated linear units on DTensors. Any dimension may be sharded, but for the last of a packed tensor."""

from ..._dtensor import composites, shards
from ..._dtensor.plan import Arguments, Rule, Work, over_rows


def elementwise(inputs: str, results: int) -> Rule:
    def rule(arguments: Arguments) -> list[Work]:
        labels = tuple(f"dim {dim}" for dim in range(arguments["gate"].dim()))
        return [Work(dict.fromkeys(inputs.split(), labels), [labels] * results)]

    return rule


def packed(arguments: Arguments) -> list[Work]:
    """Only linear layers ask for the five quantised results, and they take no DTensors."""
    work = over_rows(arguments, "h dy", "bias", "x vector")
    return [Work(work.inputs, [*work.results, *[()] * 5])]


shards("glu", elementwise("gate up", 1))
shards("_glu_bwd", elementwise("gate up dy", 2))
shards("_glu_produce", packed)
composites("_packed_glu")
