"""Moves tokens into their experts' order and back, for expert parallelism. Nothing waits for the device."""

__all__: list[str] = []

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .._dispatch import call, operator

_permute: Callable[..., list[Tensor]] = operator("_permute")
_unpermute: Callable[..., Tensor] = operator("_unpermute")
_routes_of_map: Callable[..., tuple[Tensor, Tensor]] = operator("_routes_of_map")
_experts_of_rows: Callable[..., Tensor] = operator("_experts_of_rows")


class Order(NamedTuple):
    """Each route's row and each row's token, or -1."""

    places: Tensor
    tokens: Tensor


def permute(
    x: Tensor, experts: Tensor, weights: Tensor | None, expert_count: int, rows: int | None = None
) -> tuple[Tensor, Tensor | None, Tensor, Order]:
    """A row of x for each route, by expert and then by token; their fp32 weights; each expert's routes.

    An index outside 0 to `expert_count - 1` is no route, and leaves a row of zeros at the end.

    Args:
        x: `[tokens, d]`.
        experts: `[tokens, top_k]`, like the weights.
        rows: Keeps only that many rows, the first. The counts include routes that this drops.
    """
    counts, places, tokens, permuted, *row_weights = call(_permute, x, experts, weights, expert_count, rows)
    return permuted, row_weights[0] if row_weights else None, counts, Order(places, tokens)


def unpermute(permuted: Tensor, order: Order, weights: Tensor | None = None) -> Tensor:
    """The sum of each token's rows, in fp32. `weights` are the rows' own, as `permute` gives them."""
    return call(_unpermute, permuted, order.places, order.tokens, weights)


def routes_of_map(routing_map: Tensor, probs: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The weights and indices of each token's first `top_k` marked experts. Spare slots are no route."""
    return call(_routes_of_map, routing_map, probs, top_k)


def experts_of_rows(counts: Tensor, rows: int) -> Tensor:
    """`[rows, 1]` routes for rows that came from each rank in turn, `counts[rank, expert]` at a time."""
    return call(_experts_of_rows, counts, rows)
