"""Attention's FLOPs. As in torch's, each pair of a query and a key in a sequence counts, hidden or not."""

from typing import Any

import torch

from ..._tracing import is_fake
from .._dispatch import Count, counts_flops


def packed_pairs(call: Any, k: torch.Tensor, shards: int) -> Count:
    """Reading the offsets waits for the GPU, as torch's own count does."""
    queries, keys = (
        (offsets.full_tensor() if hasattr(offsets, "full_tensor") else offsets).diff()
        for offsets in (call.offsets_q, call.offsets_k)
    )
    if queries.is_meta or is_fake(queries):  # as if all sequences were equally long
        sequences = torch.sym_max(queries.size(0), 1)  # type: ignore[no-untyped-call]
        return call.q.size(0) * k.size(0) * shards**2 // sequences
    return sum(m * n for m, n in zip(queries.tolist(), keys.tolist(), strict=True))


def scores(call: Any, shards: int) -> Count:
    """One shard's even share, where q and k are one of `shards` along the sequence."""
    q, k = call.q, call.q if call.k is None else call.k
    is_dense = call.offsets_q is None
    pairs = q.size(0) * q.size(1) * k.size(1) * shards**2 if is_dense else packed_pairs(call, k, shards)
    return q.size(-2) * pairs // shards


def head_dims(call: Any) -> tuple[int, int]:
    return call.q.size(-1), (call.q if call.v is None else call.v).size(-1)


@counts_flops("_attn_fwd")
def attention_forward(call: Any, shards: int = 1) -> Count:
    """q k^T, and weights v."""
    d, dv = head_dims(call)
    return 2 * scores(call, shards) * (d + dv)


@counts_flops("_attn_bwd")
def attention_backward(call: Any, shards: int = 1) -> Count:
    """q k^T again, dq and dk; the weights' gradient and dv."""
    d, dv = head_dims(call)
    return 2 * scores(call, shards) * (3 * d + 2 * dv)
