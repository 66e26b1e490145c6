"""Quantising to FP8 and MXFP4, and back. No result carries a gradient.

x may be fp32, bf16 or fp16. The CPU and a GPU give the same bits.
"""

__all__ = ["dequantize_fp8", "dequantize_mxfp4", "quantize_fp8", "quantize_mxfp4"]

from collections.abc import Callable

import torch
from torch import Tensor

from .._checks import optional_dtype
from .._dispatch import call, operator

_quantize_fp8: Callable[..., list[Tensor]] = operator("quantize_fp8")
_dequantize_fp8: Callable[..., Tensor] = operator("dequantize_fp8")
_quantize_mxfp4: Callable[..., list[Tensor]] = operator("quantize_mxfp4")
_dequantize_mxfp4: Callable[..., Tensor] = operator("dequantize_mxfp4")


def quantize_fp8(
    x: Tensor, recipe: str = "tensorwise", dtype: torch.dtype | None = None, *, with_transpose: bool = False
) -> tuple[Tensor, ...]:
    """Returns `(data, scale)`: in fp32, `scale = max(amax, 1e-10) / fmax` and `data = x / scale`.

    data has x's shape, and is rounded to nearest, ties to even. A NaN or an infinity makes its scale NaN.

    Args:
        recipe: Which elements of x `[..., n]` share an fp32 scale, and the shape of `scale`.
            "tensorwise": all, `[]`. "rowwise": a row, `[..., 1]`. "blockwise": 128 of a row,
            `[..., ceil(n / 128)]`. "blockwise_2d": 128 x 128 of a matrix, `[ceil(m / 128), ceil(n / 128)]`.
        dtype: `float8_e4m3fn`, `float8_e5m2`, `float8_e4m3fnuz` or `float8_e5m2fnuz`. The default is the
            first, or on gfx942 the third.
        with_transpose: For a matrix, also returns the `data` and `scale` of `x.T`, from the same pass.
    """
    return tuple(call(_quantize_fp8, x, recipe, optional_dtype(dtype), with_transpose=with_transpose))


def dequantize_fp8(
    data: Tensor, scale: Tensor, recipe: str = "tensorwise", *, dtype: torch.dtype | None = None
) -> Tensor:
    """`data * scale` in fp32, rounded to `dtype`: fp32 (the default), bf16 or fp16."""
    return call(_dequantize_fp8, data, scale, recipe, dtype=optional_dtype(dtype))


def quantize_mxfp4(
    x: Tensor,
    *,
    tiles: bool = False,
    scale_rule: str = "even",
    hadamard: bool = False,
    stochastic_rounding: bool = False,
    with_transpose: bool = False,
    hadamard_transpose: bool = False,
) -> tuple[Tensor, ...]:
    """Returns `(data, scale)`, both uint8: two E2M1 values to a byte, and an E8M0 scale for each 32.

    The last dimension is padded with zeros to n, a multiple of 32. data is `[..., n / 2]`, with the first
    of each pair in the low half, and scale is `[..., n / 32]`. A NaN or an infinity makes its scale 255.

    Args:
        tiles: For a matrix, each 32 x 32 share a scale, which is repeated for every row.
        scale_rule: The scale is `2 ** (floor(log2(amax)) - 2)`, doubled where amax's significand is 1.75 or
            more ("even"), never ("floor", the OCP rule) or above 1.5 ("ceil", which never saturates).
        hadamard: First multiplies each 16 of a row by the orthonormal Hadamard matrix. Not with tiles.
        stochastic_rounding: Rounds at random and without bias, with a seed from torch's generator.
        with_transpose: For a matrix, also returns the `data` and `scale` of `x.T`, from the same pass.
        hadamard_transpose: As `hadamard`, for that second copy.
    """
    results = call(
        _quantize_mxfp4,
        x,
        tiles=tiles,
        scale_rule=scale_rule,
        hadamard=hadamard,
        stochastic_rounding=stochastic_rounding,
        with_transpose=with_transpose,
        hadamard_transpose=hadamard_transpose,
    )
    return tuple(results)


def dequantize_mxfp4(data: Tensor, scale: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """`data * scale` as `dtype`: bf16 (the default) or fp32, which are exact, or fp16.

    Padding and a Hadamard transform are not undone. data may also be `float4_e2m1fn_x2`, and scale
    `float8_e8m0fnu`.
    """
    return call(_dequantize_mxfp4, data, scale, dtype=optional_dtype(dtype))
