"""The quantisers, and the linear layers and experts that multiply with or without them."""

from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from .errors import DTYPES, Cases, error_share, noise_share

_RECIPES = ("tensorwise", "rowwise", "blockwise")


def _quantizer(device: str, dtype: torch.dtype, recipe: str) -> float:
    """Every device must give the bits that the CPU gives, and they must come back close to x."""
    x = torch.randn(200, 384, dtype=dtype)

    def results(x: Tensor) -> list[Tensor]:
        if recipe == "mxfp4":
            parts = ops.quantize_mxfp4(x, with_transpose=True)
            return [*parts, ops.dequantize_mxfp4(parts[0], parts[1], dtype=torch.float32)]
        parts = ops.quantize_fp8(x, recipe, torch.float8_e4m3fn, with_transpose=True)
        return [*parts, ops.dequantize_fp8(parts[0], parts[1], recipe)]

    actual = [t.cpu() for t in results(x.to(device))]
    for pair in zip(actual, results(x), strict=True):
        if not torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in pair)):
            return torch.inf
    noise = (actual[-1] - x.float()).norm() / x.float().norm()
    return float(noise) / (0.15 if recipe == "mxfp4" else 0.04)


def _linear(device: str, recipe: str) -> float:
    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in ((200, 384), (272, 384), (272,))]
    if recipe == "mxfp4":
        return noise_share(ops.mxfp4_linear, functional.linear, inputs, device, 0.3)
    return noise_share(partial(ops.fp8_linear, recipe=recipe), functional.linear, inputs, device, 0.08)


def _grouped(device: str, dtype: torch.dtype, recipe: str | None) -> float:
    sizes = [130, 0, 7, 63]

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.grouped_linear(x, weight, torch.tensor(sizes, device=device), bias, recipe=recipe)

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([*map(functional.linear, torch.split(x, sizes), weight, bias)])

    inputs = [torch.randn(shape, dtype=dtype) for shape in ((200, 256), (4, 144, 256), (4, 144))]
    return (
        noise_share(ours, plain, inputs, device, 0.08) if recipe else error_share(ours, plain, inputs, device)
    )


def _experts(device: str, dtype: torch.dtype, recipe: str | None) -> float:
    experts = torch.rand(150, 3).argsort()[:, :2]

    def ours(x: Tensor, *others: Tensor) -> Tensor:
        return ops.moe_experts(x, experts.to(device), *others, recipe=recipe)

    def plain(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = (x @ gate_up.mT).chunk(2, -1)
        shares = weights.new_zeros(150, 3).scatter(1, experts.to(x.device), weights)
        return (((functional.silu(gate) * up) @ down.mT) * shares.T[..., None]).sum(0)

    shapes = (150, 128), (150, 2), (3, 256, 128), (3, 128, 128)
    inputs = [torch.randn(shape, dtype=dtype) / (8 if len(shape) == 3 else 1) for shape in shapes]
    return (
        noise_share(ours, plain, inputs, device, 0.14) if recipe else error_share(ours, plain, inputs, device)
    )


def cases(device: str) -> Cases:
    for recipe in (*_RECIPES, "mxfp4"):
        for dtype in DTYPES:
            yield "quantisers", f"{dtype}, {recipe}", partial(_quantizer, device, dtype, recipe)
        yield "low-precision linear layers", recipe, partial(_linear, device, recipe)
    for dtype, scaling in [*product(DTYPES, [None]), *product([torch.bfloat16], _RECIPES)]:
        name = f"{dtype}, {scaling or 'unquantised'}"
        yield "grouped_linear", name, partial(_grouped, device, dtype, scaling)
        yield "moe_experts", name, partial(_experts, device, dtype, scaling)
