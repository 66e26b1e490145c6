"""Norms over the last dimension.

All compute in fp32 and round once, to x's dtype, also under autocast. x and the weights may each be
fp32, bf16 or fp16. A weight of None is a gain of 1. `enable_pdl=False` keeps the kernel from starting
while the one ahead of it drains; results do not depend on it.
"""

__all__ = [
    "add_layernorm",
    "add_rmsnorm",
    "dual_rmsnorm",
    "fused_add_rmsnorm",
    "gemma_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "rmsnorm",
]

from collections.abc import Callable

import torch
from torch import Tensor

from .._checks import number, wrong_type
from .._dispatch import call, operator

_rmsnorm: Callable[..., Tensor] = operator("rmsnorm")
_add_rmsnorm: Callable[..., tuple[Tensor, Tensor]] = operator("add_rmsnorm")
_dual_rmsnorm: Callable[..., tuple[Tensor, Tensor]] = operator("dual_rmsnorm")
_layernorm: Callable[..., Tensor] = operator("layernorm")
_add_layernorm: Callable[..., tuple[Tensor, Tensor]] = operator("add_layernorm")
_rmsnorm_out = operator("_rmsnorm_out")
_dual_rmsnorm_out = operator("_dual_rmsnorm_out")
_fused_add_rmsnorm = operator("fused_add_rmsnorm")
_gemma_fused_add_rmsnorm = operator("gemma_fused_add_rmsnorm")


def rmsnorm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    zero_centered: bool = False,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * gain`, where the gain is `weight`, or `1 + weight` if zero-centred.

    With `out`, which may be x itself, the result is written there and `out` is returned. That form
    raises if a gradient is needed.
    """
    if out is None:
        return call(
            _rmsnorm, x, weight, number("eps", eps), zero_centered=zero_centered, enable_pdl=enable_pdl
        )
    call(_rmsnorm_out, x, weight, out, number("eps", eps), zero_centered, enable_pdl)
    return out


def add_rmsnorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rmsnorm(x + residual), x + residual)`.

    The residual has x's dtype or is fp32. The sum is rounded to the residual's dtype before it is
    normalised, as it would be by two separate operators.
    """
    return call(
        _add_rmsnorm,
        x,
        residual,
        weight,
        number("eps", eps),
        zero_centered=zero_centered,
        enable_pdl=enable_pdl,
    )


def dual_rmsnorm(
    x1: Tensor,
    weight1: Tensor | None,
    x2: Tensor,
    weight2: Tensor | None,
    eps1: float = 1e-6,
    eps2: float | None = None,
    *,
    out1: Tensor | None = None,
    out2: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rmsnorm(x1, weight1, eps1), rmsnorm(x2, weight2, eps2))` in one launch; eps2 defaults to eps1.

    x1 and x2 share a dtype and may differ in shape. A given output, which may be its input, is written
    and returned; the call then raises if any gradient is needed.
    """
    if out1 is None and out2 is None:
        return call(
            _dual_rmsnorm,
            x1,
            weight1,
            x2,
            weight2,
            number("eps1", eps1),
            number("eps2", eps2),
            enable_pdl=enable_pdl,
        )
    y1, y2 = _output_for("x1", x1, out1), _output_for("x2", x2, out2)
    call(
        _dual_rmsnorm_out,
        x1,
        weight1,
        x2,
        weight2,
        y1,
        y2,
        number("eps1", eps1),
        number("eps2", eps2),
        enable_pdl,
    )
    return y1, y2


def _output_for(name: str, x: Tensor, given: Tensor | None) -> Tensor:
    if not isinstance(x, Tensor):
        raise wrong_type(name, x, "a tensor")
    return torch.empty_like(x, memory_format=torch.contiguous_format) if given is None else given


def layernorm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * gain + bias`, with the gain as in `rmsnorm`."""
    return call(_layernorm, x, weight, bias, number("eps", eps), zero_centered=zero_centered)


def add_layernorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(layernorm(x + residual), x + residual)`, with the residual and the sum as in `add_rmsnorm`."""
    return call(_add_layernorm, x, residual, weight, bias, number("eps", eps), zero_centered=zero_centered)


def gemma_rmsnorm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm` with the gain `1 + weight`."""
    return rmsnorm(x, weight, eps, out, enable_pdl, zero_centered=True)


def gemma_add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, *, enable_pdl: bool | None = None
) -> tuple[Tensor, Tensor]:
    """`add_rmsnorm` with the gain `1 + weight`."""
    return add_rmsnorm(x, residual, weight, eps, zero_centered=True, enable_pdl=enable_pdl)


def fused_add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`add_rmsnorm` in place: `residual` gets the sum and `x` its norm. Raises if a gradient is needed."""
    call(_fused_add_rmsnorm, x, residual, weight, number("eps", eps), enable_pdl)


def gemma_fused_add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`fused_add_rmsnorm` with the gain `1 + weight`."""
    call(_gemma_fused_add_rmsnorm, x, residual, weight, number("eps", eps), enable_pdl)
