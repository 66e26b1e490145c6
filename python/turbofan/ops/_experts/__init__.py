"""Linear layers with a weight for each group of rows, and the experts of a mixture."""

__all__ = ["grouped_linear", "moe_experts"]

from collections.abc import Callable

from torch import Tensor

from .._checks import number
from .._dispatch import call, operator

_grouped_linear: Callable[..., Tensor] = operator("grouped_linear")
_moe_experts: Callable[..., Tensor] = operator("moe_experts")


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    group_sizes: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str | None = None,
    format: str = "e4m3",
) -> Tensor:
    """`x @ weight[g].T + bias[g]` for the rows of each group g. Rows after the last group give 0.

    x is `[rows, k]`, sorted by group, weight `[E, n, k]` and bias `[E, n]`. A weight that is a transposed
    view is read in place.

    Args:
        group_sizes: int32 or int64 `[E]`, on x's device. The host does not read it.
        recipe: One of `fp8_linear`'s, for all three products in FP8. No scale spans two groups.
        format: As in `fp8_linear`.
    """
    return call(_grouped_linear, x, weight, group_sizes, bias, recipe=recipe, format=format)


def moe_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    recipe: str | None = None,
    format: str = "e4m3",
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """`y[t]` is the sum over j of `weights[t, j]` times expert `experts[t, j]`'s gated MLP of `x[t]`.

    x is `[T, d]`, gate_up `[E, 2 * n, d]` with the gate's rows first, and down `[E, d, n]`. Their biases are
    `[E, 2 * n]` and `[E, d]`. No token is dropped. The backward keeps x, the pre-activations and the routing.
    `recipe` and `format` are `grouped_linear`'s, and the options after them `glu`'s.

    Args:
        experts: int32 or int64 `[T, top_k]`. An index outside 0 to E - 1 is no route.
        weights: `[T, top_k]`, in fp32, bf16 or fp16, whatever x has.
    """
    return call(
        _moe_experts,
        *(x, experts, weights, gate_up, down, gate_up_bias, down_bias),
        recipe=recipe,
        format=format,
        activation=activation,
        alpha=number("alpha", alpha),
        limit=number("limit", limit),
        offset=number("offset", offset),
    )
