"""Softmax."""

__all__ = ["scaled_softmax"]

from collections.abc import Callable

from torch import Tensor

from .._checks import number
from .._dispatch import call, operator

_scaled_softmax: Callable[..., Tensor] = operator("scaled_softmax")


def scaled_softmax(
    x: Tensor,
    scale: float = 1.0,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`softmax(scale * x + bias)` over the last dimension, in fp32, rounded once to x's dtype.

    Hidden columns get 0, and so does a whole row that has no visible column.

    Args:
        mask: Boolean, broadcast to x's shape; False hides a column.
        bias: Broadcast to x's shape, and differentiable. A value at or below -1e9, or at its dtype's
            minimum, hides its column.
        causal: With x as `[..., sq, sk]`, row i sees column j when `j <= i + sk - sq`.
    """
    return call(_scaled_softmax, x, number("scale", scale), mask=mask, bias=bias, causal=causal)
