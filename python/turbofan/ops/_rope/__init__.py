"""Rotary position embeddings. Both operators compute in fp32 and round once, also under autocast."""

__all__ = ["qk_norm_rope", "rope"]

from collections.abc import Callable

from torch import Tensor

from .._checks import number
from .._dispatch import call, operator

_rope: Callable[..., Tensor] = operator("rope")
_qk_norm_rope: Callable[..., tuple[Tensor, Tensor]] = operator("qk_norm_rope")
_megatron_rope: Callable[..., list[Tensor]] = operator("_megatron_rope")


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


def rotate_fused(
    qkv: Tensor,
    group_queries: int,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    interleaved: bool,
    zero_centered: bool,
) -> list[Tensor]:
    """For modules: `qk_norm_rope`'s q and k, and v, of one projection, whose gradient comes in one piece.

    Args:
        qkv: `[b, s, groups, (group_queries + 2) * d]`: in each group the queries, a key and a value.
        cos: `[b or 1, s, r / 2]`, like sin.
        eps: None for no norms.
    """
    # The operator treats its first two dimensions alike, but broadcasts a table only over the second.
    cos, sin = (table.unsqueeze(2).expand(qkv.shape[0], -1, -1, -1) for table in (cos, sin))
    return _megatron_rope(
        *(qkv, cos, sin),
        reads_adjacent=interleaved,
        writes_adjacent=interleaved,
        group_queries=group_queries,
        q_weight=q_weight,
        k_weight=k_weight,
        eps=eps,
        zero_centered=zero_centered,
    )
