"""Gated linear units."""

__all__ = ["glu"]

from collections.abc import Callable

from torch import Tensor

from .._checks import number
from .._dispatch import call, operator

_glu: Callable[..., Tensor] = operator("glu")
_packed_glu: Callable[..., Tensor] = operator("_packed_glu")


def glu(
    gate: Tensor,
    up: Tensor,
    activation: str = "silu",
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """`act(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`, in fp32, rounded once to their dtype.

    The halves of one tensor, or its even and odd columns, are read in place.

    Args:
        activation: "silu", which is `g * sigmoid(alpha * g)`, "gelu" or "gelu_tanh".
        limit: Positive. A value past it gets no gradient.
    """
    return call(
        _glu,
        gate,
        up,
        activation,
        alpha=number("alpha", alpha),
        limit=number("limit", limit),
        offset=number("offset", offset),
    )


def packed_glu(
    h: Tensor,
    bias: Tensor | None = None,
    activation: str = "silu",
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """For modules: `glu` of the halves of `h + bias`, whose gradient comes in one piece.

    If `interleaved`, the gate is the even columns.
    """
    return call(_packed_glu, h, bias, activation, alpha, limit, offset, interleaved)
