"""Cross-entropy, alone and fused with the output layer."""

__all__ = ["cross_entropy", "linear_cross_entropy"]

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from .._checks import number
from .._dispatch import call, operator
from .._group import group_arguments
from .._ordering import communicating_operator

_cross_entropy: Callable[..., Tensor] = operator("cross_entropy")
_linear_cross_entropy: Callable[..., Tensor] = operator("linear_cross_entropy")
for _helper in ("_cross_entropy_fwd", "_linear_loss_fwd", "_linear_loss_bwd"):
    communicating_operator(_helper)


def keywords(group: ProcessGroup | None, **numbers: float) -> dict[str, Any]:
    """The group and the numbers, as the operators take them."""
    name, rank, size = group_arguments("group", group)
    checked = {keyword: number(keyword, value) for keyword, value in numbers.items()}
    return {"group_name": name, "rank": rank, "world_size": size, **checked}


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    z_loss: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` in fp32, with the classes as the last dimension.

    Args:
        target: int64 or int32 `logits.shape[:-1]`. A class out of range raises on the CPU, and on a GPU
            makes its token's loss NaN.
        reduction: "mean" over the tokens that are not ignored, which is 0 if all are; "sum"; or "none".
        softcap: Logits first become `softcap * tanh(logits / softcap)`; 0 is off.
        z_loss: Each token's loss gains `z_loss * logsumexp(logits) ** 2`.
        group: Its ranks hold the classes in their order, in shares of any size. All pass the same target,
            get the same loss, and must give it the same gradient.
    """
    options = keywords(
        group, ignore_index=ignore_index, label_smoothing=label_smoothing, softcap=softcap, z_loss=z_loss
    )
    return call(_cross_entropy, logits, target, reduction=reduction, **options)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    z_loss: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """`cross_entropy(logit_scale * linear(x, weight, bias), target, ...)`, with at most 3 GiB of logits.

    With `group`, each rank has its rows of weight and bias, and the same x, whose whole gradient it gets.
    """
    options = keywords(
        group,
        logit_scale=logit_scale,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        z_loss=z_loss,
    )
    return call(_linear_cross_entropy, x, weight, target, bias, reduction=reduction, **options)
