"""Choosing each token's experts."""

__all__ = ["moe_route"]

from collections.abc import Callable

from torch import Tensor

from .._checks import number
from .._dispatch import call, operator
from .._ordering import communicating_operator

MOST_EXPERTS = 1024  # TFAN_ROUTE_MAX_EXPERTS

_moe_route: Callable[..., tuple[Tensor, Tensor]] = operator("moe_route")

# For Megatron's router.
gating: Callable[[Tensor, Tensor, Tensor | None], Tensor] = operator("_gating")
balanced_route = communicating_operator("_balanced_route")


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top_k: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` best experts, as fp32 `weights` and int32 `experts`, both `[..., top_k]`.

    The experts are distinct, and the best is first. Ties go to the lower index, and a NaN is the best.

    Args:
        logits: `[..., E]`, for at most 1024 experts. One of -inf has the score 0.
        score: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`, of the logits, in fp32.
        normalize: Divides the chosen scores by their sum, plus 1e-20.
        bias: `[E]`, added to the scores for the choice alone. It has no gradient.
        groups: Splits the experts into this many equal runs, of which only the best `top_groups` are
            chosen from.
        group_top_k: A group is ranked by the sum of this many of its best biased scores: by default
            `top_k // top_groups`, and at least 1.
        scale: Multiplies the weights.
    """
    return call(
        _moe_route,
        logits,
        number("top_k", top_k),
        score=score,
        normalize=normalize,
        bias=bias,
        groups=number("groups", groups),
        top_groups=number("top_groups", top_groups),
        group_top_k=number("group_top_k", group_top_k),
        scale=number("scale", scale),
    )
