"""The optimiser's operators on lists of tensors. All are private, and none waits for a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import overload

adamw = overload("_adamw")
_copy_state = overload("_copy_state")
_scan, _scale = overload("_scan_gradients"), overload("_scale_gradients")

_GROUP = 128  # TFAN_STATE_GROUP


class Scaling(NamedTuple):
    """Each gradient stands for `grad / loss_scale * min(1, max_norm / (norm + 1e-6))`.

    A field is empty, or has one item for all gradients, or one for each.
    """

    loss_scales: Sequence[Tensor | None] = ()
    norms: Sequence[Tensor | None] = ()
    max_norms: Sequence[float] = ()


class State(NamedTuple):
    """A moment or a master weight: fp32, bf16, fp16 with scales, or a bf16 parameter's int16 remainders."""

    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def empty(cls, param: Tensor, dtype: torch.dtype) -> "State":
        groups = -(-param.numel() // _GROUP)
        scales = param.new_empty(groups, dtype=torch.float32) if dtype == torch.float16 else None
        return cls(torch.empty_like(param, dtype=dtype), scales)

    def copy_(self, source: "State", param: Tensor) -> "State":
        """Rounds to nearest. The source may be anywhere, and fp16 without scales."""
        values, scales = (t if t is None else t.to(param.device) for t in source)
        if source.values.dtype == torch.float16 and scales is None:
            values = source.values.to(param.device, torch.float32)
        _copy_state(*self, values, scales, param)
        return self


def squares_and_zeros(
    grads: Sequence[Tensor], scaling: Scaling, device: torch.device | int
) -> tuple[Tensor, Tensor]:
    """The sum of squares and the count of zeros. `device` is where they are if there is no gradient."""
    if not grads:
        squares = torch.zeros((), dtype=torch.float32, device=device)
        return squares, squares.long()
    return _scan(grads, *scaling)  # type: ignore[no-any-return]


def scale_in_place(grads: Sequence[Tensor], scaling: Scaling) -> None:
    if grads:
        _scale(grads, *scaling)
        torch.autograd.graph.increment_version(grads)
