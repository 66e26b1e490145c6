"""How far an operator is from float64, as a share of what is allowed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Operator = Callable[..., Any]
# Each one's family, what sets it apart there, and a function that gives its worst share.
Cases = Iterator[tuple[str, str, Callable[[], float]]]

HALVES = (torch.bfloat16, torch.float16)
DTYPES = (*HALVES, torch.float32)


def outputs_and_gradients(operator: Operator, inputs: Sequence[Tensor]) -> list[Tensor]:
    """An operator for inference has only the first."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = operator(*leaves)
    if not out.requires_grad:
        return [out.cpu().double()]
    gradient = torch.empty(out.shape).normal_(generator=torch.Generator().manual_seed(1))
    # Multiples of 1/16 are exact in every dtype.
    gradient = torch.empty_like(out).copy_((gradient * 16).round() / 16)
    return [t.detach().cpu().double() for t in (out, *torch.autograd.grad(out, leaves, gradient))]


def error_share(ours: Operator, plain: Operator, inputs: Sequence[Tensor], device: str) -> float:
    """Allows twice the error of `plain` in the inputs' dtype, and a few roundings of the largest value."""
    dtype = inputs[0].dtype
    rounding = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 2)
    results = zip(
        outputs_and_gradients(ours, [x.to(device) for x in inputs]),
        outputs_and_gradients(plain, [x.to(device) for x in inputs]),
        outputs_and_gradients(plain, [x.double() for x in inputs]),
        strict=True,
    )
    shares = [
        (actual - exact).abs().max() / (2 * (unfused - exact).abs().max() + rounding * exact.abs().max())
        for actual, unfused, exact in results
    ]
    return float(torch.stack(shares).max())


def noise_share(
    ours: Operator, plain: Operator, inputs: Sequence[Tensor], device: str, allowed: float
) -> float:
    """For low precision: each result's noise, in norm."""
    results = zip(
        outputs_and_gradients(ours, [x.to(device) for x in inputs]),
        outputs_and_gradients(plain, [x.double() for x in inputs]),
        strict=True,
    )
    return (
        float(torch.stack([(actual - exact).norm() / exact.norm() for actual, exact in results]).max())
        / allowed
    )
