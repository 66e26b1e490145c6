"""What the launcher's steps and checkpoints ask of Transformer Engine or Apex, beyond the layers."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._compat import Function
from .._compat import megatron_flags as rows
from ..ops._optim import Scaling, squares_and_zeros
from ._norm import TurboNorm
from ._stacks import StackedLinear
from ._whole_linear import WholeLinear


def _unless_no_weight_is_quantized(quantize: Function) -> Function:
    @functools.wraps(quantize)
    def wrapper(weights: list[Tensor], *args: Any, **kwargs: Any) -> None:
        if weights:
            quantize(weights, *args, **kwargs)

    return wrapper


def _keeping_histories(is_needed: Function) -> Function:
    """It looks for Transformer Engine's names in a tensor of bytes."""

    @functools.wraps(is_needed)
    def wrapper(state: object) -> Any:
        return (isinstance(state, Tensor) and state.is_floating_point()) or is_needed(state)

    return wrapper


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    return squares_and_zeros(tensors, Scaling(), torch.cuda.current_device())[0].reshape(1)


def _widening_by_torch(multiply: Function) -> Function:
    @functools.wraps(multiply)
    def wrapper(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Any:
        if dtype in (None, x.dtype):
            return multiply(x, weight, bias, dtype)
        # No view, since a loss may write into it.
        y = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)
        if x.is_cuda:
            torch.mm(x.flatten(0, -2), weight.t(), out_dtype=dtype, out=y.flatten(0, -2))
        else:
            torch.mm(x.flatten(0, -2).to(dtype), weight.t().to(dtype), out=y.flatten(0, -2))
        return y if bias is None else y.add_(bias)

    return wrapper


def _with_our_modules(kinds: tuple[object, ...]) -> tuple[type, ...]:
    """Those of Transformer Engine's that are absent are mocks. Our other layers extend Megatron's."""
    return (*(kind for kind in kinds if isinstance(kind, type)), TurboNorm, WholeLinear, StackedLinear)


def install() -> None:
    rows.LOGGED_MODULES.wrap(_with_our_modules)
    rows.WEIGHT_QUANTIZERS.wrap(_unless_no_weight_is_quantized)
    rows.NEEDED_EXTRA_STATE.wrap(_keeping_histories)
    rows.PARAMETERS_NORM.replace(_squared_norm)
    rows.WIDER_PRODUCT.wrap(_widening_by_torch)
