"""Linear layers whose matrix products are in FP8 or MXFP4."""

__all__ = ["fp8_linear", "mxfp4_linear"]

from collections.abc import Callable

import torch
from torch import Tensor

from ..._compat.torch import keep_if_unused
from ..._compat.torch_linear import number_of_function
from .._dispatch import call, operator, overload
from .._recomputation import run_once

_fp8_linear: Callable[..., Tensor] = operator("fp8_linear")
_mxfp4_linear: Callable[..., Tensor] = operator("mxfp4_linear")
run_once("_amaxes_in_force", unless_checkpointed=False)  # its history moves on before the backward
keep_if_unused(overload("_record_amaxes"))
torch.library.impl("turbofan::_number_of_function", "CompositeImplicitAutograd", number_of_function)


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str = "tensorwise", format: str = "e4m3"
) -> Tensor:
    """`x @ weight.T + bias`, with that product and both of the backward's in FP8.

    x is `[..., in_features]` and weight `[out_features, in_features]`, of any sizes. They, the bias and the
    results share one dtype: float32, bfloat16 or float16. The backward keeps x only in FP8.

    Args:
        recipe: What shares a scale. "tensorwise": a whole operand. "rowwise": the values that one element
            of a product sums over. "blockwise": 128 of those, and in the weight a 128 x 128 tile.
        format: "e4m3" for all operands, or "hybrid", in which the output's gradient is E5M2.
    """
    return call(_fp8_linear, x, weight, bias, recipe=recipe, format=format)


def mxfp4_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    backward_precision: str = "mxfp4",
    stochastic_rounding: bool = False,
) -> Tensor:
    """`x @ weight.T + bias` in MXFP4, with shapes and dtypes as in `fp8_linear`.

    The weight has a scale for each 32 x 32 tile, and both factors of its gradient go through a 16-point
    Hadamard rotation. The backward keeps x only quantised. A device with no FP4 tensor cores multiplies the
    same values in an ordinary GEMM, and warns once.

    Args:
        backward_precision: "mxfp4", or "fp8" for `fp8_linear`'s tensorwise, hybrid backward.
        stochastic_rounding: Round the output's gradient to MXFP4 stochastically, from torch's generator.
    """
    return call(
        _mxfp4_linear,
        x,
        weight,
        bias,
        backward_precision=backward_precision,
        stochastic_rounding=stochastic_rounding,
    )
