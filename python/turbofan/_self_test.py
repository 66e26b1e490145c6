"""`python -m turbofan --check`: the kernels on one device against plain PyTorch in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import ops

# A case gives its worst error, as a share of what is allowed.
Case = Callable[[], float]
Operator = Callable[..., Any]

_VECTORS = {"rmsnorm": 1, "layernorm": 2, "scaled_softmax": 0}  # a weight, and then a bias
_ROW_SHAPES = ((300, 128), (70, 4096), (3, 16384), (5, 1001))


def _outputs_and_gradients(operator: Operator, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = operator(*leaves)
    gradient = torch.empty(out.shape).normal_(generator=torch.Generator().manual_seed(1))
    # Multiples of 1/16 are exact in every dtype.
    gradient = torch.empty_like(out).copy_((gradient * 16).round() / 16)
    return [t.detach().cpu().double() for t in (out, *torch.autograd.grad(out, leaves, gradient))]


def _error_share(ours: Operator, plain: Operator, inputs: Sequence[Tensor], device: str) -> float:
    """Allows twice the error of `plain` in the inputs' dtype, and a few roundings of the largest value."""
    dtype = inputs[0].dtype
    rounding = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 2)
    results = zip(
        _outputs_and_gradients(ours, [x.to(device) for x in inputs]),
        _outputs_and_gradients(plain, [x.to(device) for x in inputs]),
        _outputs_and_gradients(plain, [x.double() for x in inputs]),
        strict=True,
    )
    shares = [
        (actual - exact).abs().max() / (2 * (unfused - exact).abs().max() + rounding * exact.abs().max())
        for actual, unfused, exact in results
    ]
    return float(torch.stack(shares).max())


def _plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    mask: Tensor | None = None,
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if bias is None else scores + bias
    ahead = torch.arange(-k.shape[1], 0) - torch.arange(-q.shape[1], 0)[:, None]
    left, right = (side if side >= 0 else k.shape[1] for side in window_size)
    shown = (ahead >= -left) & (ahead <= right) & (True if mask is None else mask)
    weights = scores.masked_fill(~shown.to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def _attention(device: str, dtype: torch.dtype, dim: int, form: str) -> float:
    sq, sk = 150, 275
    inputs = [torch.randn(2, s, h, dim, dtype=dtype) for s, h in ((sq, 2), (sk, 1), (sk, 1))]
    options: dict[str, Any] = {"window_size": (-1, -1) if form == "plain" else (140, 0)}
    if form == "sequence first":
        inputs = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs]
    if form == "options":
        inputs.append(torch.randn(1, 2, sq, sk, dtype=dtype))
        options |= {"softcap": 20.0, "mask": torch.rand(sq, sk) < 0.8}

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        given: Any = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in options.items()}
        if form != "packed":
            return ops.flash_attn_func(q, k, v, bias=bias, deterministic=form == "options", **given)
        cu_q, cu_k = (torch.tensor([0, s, 2 * s], dtype=torch.int32, device=device) for s in (sq, sk))
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out: Any = ops.flash_attn_varlen_func(*packed, cu_q, cu_k, sq, sk, **given)
        return out.view(q.shape)

    return _error_share(ours, partial(_plain_attention, **options), inputs, device)


def _plain_row_operator(name: str, x: Tensor, *vectors: Tensor) -> Tensor:
    if name == "scaled_softmax":
        return x.softmax(-1)
    norm: Operator = functional.rms_norm if name == "rmsnorm" else functional.layer_norm
    y: Tensor = norm(x, x.shape[1:], *(vector.to(x.dtype) for vector in vectors), 1e-6)
    return y


def _row_operator(device: str, dtype: torch.dtype, shape: tuple[int, int], name: str) -> float:
    inputs = [torch.randn(size, dtype=dtype) for size in (shape, *[shape[1:]] * _VECTORS[name])]
    return _error_share(getattr(ops, name), partial(_plain_row_operator, name), inputs, device)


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
    return _error_share(ours, plain, inputs, device)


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


def cases(device: str) -> Iterator[tuple[str, str, Case]]:
    """Each one's family, what sets it apart there, and the case. Sizes end inside a tile."""
    for dtype in (torch.bfloat16, torch.float16):
        for dim in (64, 128, 256, 512):
            for form in ("plain", "sequence first", "packed", "options"):
                yield (
                    "attention",
                    f"{dtype}, head dim {dim}, {form}",
                    partial(_attention, device, dtype, dim, form),
                )
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for name, shape in product(_VECTORS, _ROW_SHAPES):
            yield name, f"{dtype}, {shape}", partial(_row_operator, device, dtype, shape, name)
        residuals = dict.fromkeys([dtype, torch.float32])
        for name, residual, shape in product(("rmsnorm", "layernorm"), residuals, _ROW_SHAPES):
            case = partial(_added_norm, device, dtype, residual, shape, name)
            yield f"add_{name}", f"{dtype}, {residual} residual, {shape}", case
        for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp4"):
            yield "quantisers", f"{dtype}, {recipe}", partial(_quantizer, device, dtype, recipe)


def passes(device: str) -> bool:
    """Prints a line for each failure and for each family."""
    outcomes: dict[str, list[bool]] = {}
    for family, name, case in cases(device):
        torch.manual_seed(0)
        try:
            share = case()
            failure = "" if share <= 1 else f"its error is {share:.3g} times what is allowed"
        except (RuntimeError, ValueError) as error:
            failure = f"{type(error).__name__}: {error}"
        if failure:
            print(f"  FAILED {family} ({name}): {failure}", flush=True)
        outcomes.setdefault(family, []).append(not failure)
    for family, passed in outcomes.items():
        print(f"  {family}: {sum(passed)} of {len(passed)} checks passed")
    return all(map(all, outcomes.values()))
