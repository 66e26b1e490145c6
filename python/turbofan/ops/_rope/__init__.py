"""Rotary position embeddings. Both operators compute in fp32 and round once, also under autocast."""

__all__ = ["qk_norm_rope", "rope"]

from collections.abc import Callable

from torch import Tensor

from .._checks import number
from .._dispatch import call, operator

_rope: Callable[..., Tensor] = operator("rope")
_qk_norm_rope: Callable[..., tuple[Tensor, Tensor]] = operator("qk_norm_rope")


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """Turns the first r features of each head: a pair (a, b) becomes `(a cos - b sin, b cos + a sin)`.

    Args:
        x: `[b, s, h, d]`, or packed `[total, h, d]`.
        cos: `[rows, r / 2]` or `[b, s, r / 2]`, in fp32 or x's dtype. It gets no gradient.
        sin: Like cos.
        positions: int32 or int64, `[b, s]` or `[total]`: each token's row, by default 0 to s - 1. One that is
            no row raises on the CPU, and on a GPU makes the token's turned features NaN.
        interleaved: Pairs are (2i, 2i + 1) rather than (i, i + r / 2).
    """
    return call(_rope, x, cos, sin, positions=positions, interleaved=interleaved)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    positions: Tensor | None = None,
    interleaved: bool = False,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rmsnorm` over each head of q and of k, and then `rope`, in one launch.

    q and k may differ in their number of heads. Each weight is `[d]`, or None for no gain.
    """
    return call(
        _qk_norm_rope,
        q,
        k,
        q_weight,
        k_weight,
        cos,
        sin,
        number("eps", eps),
        positions=positions,
        interleaved=interleaved,
        zero_centered=zero_centered,
    )
