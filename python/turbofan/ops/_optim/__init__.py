"""The optimiser's operators on lists of tensors. All are private, and none waits for a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import overload

adamw = overload("_adamw")
_scan, _scale = overload("_scan_gradients"), overload("_scale_gradients")


class Scaling(NamedTuple):
    """Each gradient stands for `grad / loss_scale * min(1, max_norm / (norm + 1e-6))`.

    A field is empty, or has one item for all gradients, or one for each.
    """

    loss_scales: Sequence[Tensor | None] = ()
    norms: Sequence[Tensor | None] = ()
    max_norms: Sequence[float] = ()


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
