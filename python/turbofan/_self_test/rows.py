"""Operators that go row by row: the norms, softmax, RoPE, GLU, the router and the loss."""

from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from .errors import DTYPES, Cases, Operator, error_share

_VECTORS = {"rmsnorm": 1, "layernorm": 2, "scaled_softmax": 0}  # a weight, and then a bias
_ROW_SHAPES = ((300, 128), (70, 4096), (3, 16384), (5, 1001))


def _plain_row_operator(name: str, x: Tensor, *vectors: Tensor) -> Tensor:
    if name == "scaled_softmax":
        return x.softmax(-1)
    norm: Operator = functional.rms_norm if name == "rmsnorm" else functional.layer_norm
    y: Tensor = norm(x, x.shape[1:], *(vector.to(x.dtype) for vector in vectors), 1e-6)
    return y


def _row_operator(device: str, dtype: torch.dtype, shape: tuple[int, int], name: str) -> float:
    inputs = [torch.randn(size, dtype=dtype) for size in (shape, *[shape[1:]] * _VECTORS[name])]
    return error_share(getattr(ops, name), partial(_plain_row_operator, name), inputs, device)


def _added_norm(
    device: str, dtype: torch.dtype, residual_dtype: torch.dtype, shape: tuple[int, int], name: str
) -> float:
    """Both results have a gradient."""

    def ours(*inputs: Tensor) -> Tensor:
        return torch.stack(getattr(ops, f"add_{name}")(*inputs))

    def plain(x: Tensor, residual: Tensor, *vectors: Tensor) -> Tensor:
        total = x + residual
        return torch.stack([_plain_row_operator(name, total, *vectors).to(x.dtype), total])

    inputs = [torch.randn(shape, dtype=each) for each in (dtype, residual_dtype)]
    inputs += [torch.randn(shape[1], dtype=dtype) for _ in range(_VECTORS[name])]
    return error_share(ours, plain, inputs, device)


def _rope(device: str, dtype: torch.dtype, normalizes: bool) -> float:
    angles = torch.randn(37, 48)

    def ours(q: Tensor, k: Tensor, *weights: Tensor) -> Tensor:
        tables = angles.cos().to(device), angles.sin().to(device)
        if normalizes:
            return torch.cat(ops.qk_norm_rope(q, k, weights[0], weights[1], *tables), 2)
        return torch.cat([ops.rope(x, *tables) for x in (q, k)], 2)

    def plain(q: Tensor, k: Tensor, *weights: Tensor) -> Tensor:
        if normalizes:
            q, k = (functional.rms_norm(x, (128,), w, 1e-6) for x, w in zip((q, k), weights, strict=True))
        a, b, rest = torch.split(torch.cat([q, k], 2), [48, 48, 32], -1)
        cos, sin = angles.cos().to(q)[:, None], angles.sin().to(q)[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    shapes = [(2, 37, 4, 128), (2, 37, 2, 128), *[(128,)] * (2 * normalizes)]
    return error_share(ours, plain, [torch.randn(shape, dtype=dtype) for shape in shapes], device)


def _glu(device: str, dtype: torch.dtype, shape: tuple[int, int], activation: str) -> float:
    return error_share(
        partial(ops.glu, activation=activation),
        lambda gate, up: getattr(functional, activation)(gate) * up,
        list(torch.randn(2, *shape, dtype=dtype)),
        device,
    )


def _router(device: str, dtype: torch.dtype, experts: int) -> float:
    """A token's logits differ, so that its experts are certain."""
    logits = (torch.rand(70, experts).argsort() / 32).to(dtype)

    def spread(weights: Tensor, chosen: Tensor) -> Tensor:
        return weights.new_zeros(logits.shape).scatter(1, chosen.long(), weights)

    def plain(x: Tensor) -> Tensor:
        best, chosen = x.topk(4)
        return spread(best.softmax(-1), chosen)

    return error_share(lambda x: spread(*ops.moe_route(x, 4)), plain, [logits], device)


def _loss(device: str, dtype: torch.dtype, classes: int, has_layer: bool) -> float:
    target = torch.randint(classes, (70,))
    target[::9] = -100

    def ours(*inputs: Tensor) -> Tensor:
        loss: Operator = ops.linear_cross_entropy if has_layer else ops.cross_entropy
        return loss(*inputs, target.to(device), reduction="none")  # type: ignore[no-any-return]

    def plain(x: Tensor, weight: Tensor | None = None) -> Tensor:
        logits = x if weight is None else x @ weight.T
        return functional.cross_entropy(logits, target.to(x.device), reduction="none")

    shapes = [(70, 64), (classes, 64)] if has_layer else [(70, classes)]
    return error_share(ours, plain, [torch.randn(shape, dtype=dtype) / 2 for shape in shapes], device)


def cases(device: str) -> Cases:
    for dtype in DTYPES:
        for name, shape in product(_VECTORS, _ROW_SHAPES):
            yield name, f"{dtype}, {shape}", partial(_row_operator, device, dtype, shape, name)
        residuals = dict.fromkeys([dtype, torch.float32])
        for name, residual, shape in product(("rmsnorm", "layernorm"), residuals, _ROW_SHAPES):
            case = partial(_added_norm, device, dtype, residual, shape, name)
            yield f"add_{name}", f"{dtype}, {residual} residual, {shape}", case
        yield "rope", f"{dtype}", partial(_rope, device, dtype, False)
        yield "qk_norm_rope", f"{dtype}", partial(_rope, device, dtype, True)
        for shape, activation in product(_ROW_SHAPES[::3], ("silu", "gelu")):
            yield "glu", f"{dtype}, {shape}, {activation}", partial(_glu, device, dtype, shape, activation)
        for experts in (8, 130):
            yield "moe_route", f"{dtype}, {experts} experts", partial(_router, device, dtype, experts)
        for name, classes in product(("cross_entropy", "linear_cross_entropy"), (1001, 4096)):
            case = partial(_loss, device, dtype, classes, name != "cross_entropy")
            yield name, f"{dtype}, {classes} classes", case
