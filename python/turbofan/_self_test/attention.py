"""Attention: in 16 bits, in FP8 and over a cache."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from .errors import HALVES, Cases, error_share, noise_share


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

    return error_share(ours, partial(_plain_attention, **options), inputs, device)


def _fp8(device: str, dim: int) -> float:
    inputs = [torch.randn(1, s, 2, dim, dtype=torch.bfloat16) for s in (150, 275, 275)]
    return noise_share(ops.flash_attn_fp8_func, _plain_attention, inputs, device, 0.12)


def _cache(device: str, dtype: torch.dtype, dim: int, queries: int) -> float:
    """The last keys are new, and the others lie in pages of 16, last to first."""
    inputs = [torch.randn(1, s, h, dim, dtype=dtype) for s, h in ((queries, 8), (304, 2), (304, 2))]

    @torch.no_grad()
    def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
        kept = k.shape[1] - queries
        pages = [
            functional.pad(x[0, :kept], (0, 0, 0, 0, 0, queries)).view(-1, 16, *x.shape[2:]).flip(0)
            for x in (k, v)
        ]
        table = torch.arange(len(pages[0]), dtype=torch.int32, device=device).flip(0)[None]
        new = k[:, kept:], v[:, kept:]
        return ops.flash_attn_with_kvcache(
            q, pages[0], pages[1], *new, cache_seqlens=kept, block_table=table, causal=True
        )

    return error_share(ours, torch.no_grad()(partial(_plain_attention, window_size=(-1, 0))), inputs, device)


def cases(device: str) -> Cases:
    forms = ("plain", "sequence first", "packed", "options")
    for dtype, dim, form in product(HALVES, (64, 128, 256, 512), forms):
        yield "attention", f"{dtype}, head dim {dim}, {form}", partial(_attention, device, dtype, dim, form)
    for dim in (64, 128, 256):
        yield "FP8 attention", f"head dim {dim}", partial(_fp8, device, dim)
        for dtype, queries in product(HALVES, (1, 6, 12)):
            case = partial(_cache, device, dtype, dim, queries)
            yield "attention over a cache", f"{dtype}, head dim {dim}, {queries} queries", case
