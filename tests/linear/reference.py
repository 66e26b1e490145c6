"""A quantised linear layer's three products in float64, from the reference quantisers."""

import os
from dataclasses import dataclass

import torch

import turbofan
from tests.quantize import reference as formats
from tests.quantize.reference import E4M3, E5M2


@dataclass(frozen=True)
class Recipe:
    forward: str
    backward: str
    gradient_dtype: torch.dtype = E4M3

    def __str__(self):
        return "-".join(map(str, self.options.values()))

    @property
    def options(self):
        if self.forward == "mxfp4":
            return {"backward_precision": "mxfp4" if self.backward == "mxfp4" else "fp8"}
        return {"recipe": self.forward, "format": "e4m3" if self.gradient_dtype == E4M3 else "hybrid"}

    def __call__(self, *inputs):
        operator = turbofan.mxfp4_linear if self.forward == "mxfp4" else turbofan.fp8_linear
        return operator(*inputs, **self.options)


FP8 = [Recipe(name, name, dtype) for name in ("tensorwise", "rowwise", "blockwise") for dtype in (E4M3, E5M2)]
MXFP4 = [Recipe("mxfp4", "mxfp4"), Recipe("mxfp4", "tensorwise", E5M2)]
TENSORWISE = FP8[1]


def rounded(x, recipe, *, dtype=E4M3, is_weight=False, rotate=False, seed=None):
    """x's quantised values, with scales along its rows. In MXFP4 the rows keep their padding."""
    if recipe == "mxfp4":
        parts = formats.quantize_mxfp4(x, tiles=is_weight, rotate=rotate, seed=seed, transposed=rotate)
        return formats.dequantize_mxfp4(*parts, torch.float64)
    recipe = "blockwise_2d" if recipe == "blockwise" and is_weight else recipe
    return formats.dequantize_fp8(*formats.quantize_fp8(x, recipe, dtype), recipe, torch.float64)


def products(recipe, x, weight, bias, dy):
    """y, dx, dweight and, with a bias, dbias."""
    rows = x.shape[:-1].numel()
    x2, dy2, back = x.reshape(rows, x.shape[-1]), dy.reshape(rows, dy.shape[-1]), recipe.backward
    y = rounded(x2, recipe.forward) @ rounded(weight, recipe.forward, is_weight=True).T
    dx = rounded(dy2, back, dtype=recipe.gradient_dtype) @ rounded(weight.T, back, is_weight=True).T
    dweight = (
        rounded(dy2.T, back, dtype=recipe.gradient_dtype, rotate=True) @ rounded(x2.T, back, rotate=True).T
    )
    if bias is None:
        return [y.view(dy.shape), dx.view(x.shape), dweight]
    return [y.view(dy.shape) + bias.detach().cpu(), dx.view(x.shape), dweight, dy2.cpu().double().sum(0)]


def assert_same_products(actual, expected):
    """Each element, to its dtype's rounding and that of the sum. FP8 tensor cores sum in about 14 bits."""
    for name, a, e in zip(("y", "dx", "dweight", "dbias"), actual, expected, strict=False):
        assert a.shape == e.shape, name
        summing = 2e-3 if a.is_cuda or "TURBOFAN_EMULATOR_LIBRARY" in os.environ else 1e-5
        largest = e.abs().max().item() if e.numel() else 0
        eps = torch.finfo(a.dtype).eps
        # A bias may be added after the product is rounded.
        tolerance = largest * (summing + (eps / 2 if name == "y" else 0))
        torch.testing.assert_close(
            a.detach().cpu().double(),
            e,
            rtol=eps,
            atol=tolerance,
            msg=lambda why, name=name: f"{name}: {why}",
        )
    assert len(actual) == len(expected)


def operands(device, dtype, rows, features, outputs):
    """x, weight, bias and dy. Rows and columns differ in size, so that a misplaced scale shows."""

    def uneven(height, width):
        return (
            torch.randn(height, width) * torch.rand(height, 1).mul(2).exp2() * torch.rand(width).mul(2).exp2()
        )

    tensors = (
        uneven(rows, features),
        uneven(outputs, features) / 64,
        torch.randn(outputs),
        uneven(rows, outputs),
    )
    return [t.to(device, dtype) for t in tensors]


def run(function, x, weight, bias, dy):
    leaves = [t.detach().requires_grad_() for t in (x, weight, bias) if t is not None]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]
