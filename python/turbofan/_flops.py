"""Importing this lets FlopCounterMode count attention and the linear layers.

The counts follow torch's for its own attention and `mm`: only matrix products, with every pair of a query
and a key in a sequence, whatever hides it. The compiler asks too, on fake tensors with symbolic sizes.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from .ops._dispatch import operator

Count = Any  # an int, or a SymInt
Formula = TypeVar("Formula", bound=Callable[..., Count])


def counts(name: str) -> Callable[[Formula], Formula]:
    """Registers a formula that takes the operator's arguments as attributes."""
    op: Any = operator(name)
    names = [argument.name for argument in op._schema.arguments]

    def register(formula: Formula) -> Formula:
        def count(*args: Any, out_val: Any = None, **kwargs: Any) -> Count:
            return formula(SimpleNamespace(**dict(zip(names, args, strict=False)), **kwargs))

        register_flop_formula(op.overloadpacket, get_raw=True)(count)
        return formula

    return register


def packed_pairs(call: Any, shards: int) -> Count:
    """Reading the offsets waits for the GPU, as torch's own count does."""
    queries, keys = (
        (offsets.full_tensor() if hasattr(offsets, "full_tensor") else offsets).diff()
        for offsets in (call.offsets_q, call.offsets_k)
    )
    if queries.is_meta or is_fake(queries):  # as if all sequences were equally long
        sequences = torch.sym_max(queries.size(0), 1)  # type: ignore[no-untyped-call]
        return call.q.size(0) * call.k.size(0) * shards**2 // sequences
    return sum(m * n for m, n in zip(queries.tolist(), keys.tolist(), strict=True))


def scores(call: Any, shards: int) -> Count:
    """One shard's even share, where q and k are one of `shards` along the sequence."""
    q, k = call.q, call.q if call.k is None else call.k
    is_dense = call.offsets_q is None
    pairs = q.size(0) * q.size(1) * k.size(1) * shards**2 if is_dense else packed_pairs(call, shards)
    return q.size(-2) * pairs // shards


def head_dims(call: Any) -> tuple[int, int]:
    return call.q.size(-1), (call.q if call.v is None else call.v).size(-1)


@counts("_attn_fwd")
def attention_forward(call: Any, shards: int = 1) -> Count:
    """q k^T, and weights v."""
    d, dv = head_dims(call)
    return 2 * scores(call, shards) * (d + dv)


@counts("_attn_bwd")
def attention_backward(call: Any, shards: int = 1) -> Count:
    """q k^T again, dq and dk; the weights' gradient and dv."""
    d, dv = head_dims(call)
    return 2 * scores(call, shards) * (3 * d + 2 * dv)


@counts("_usp_fwd")
def usp_forward(call: Any) -> Count:
    return attention_forward(call, call.ulysses_size * call.ring_size)


@counts("_usp_bwd")
def usp_backward(call: Any) -> Count:
    """Its q and k are those after the Ulysses exchange, with a share of the heads."""
    return attention_backward(call, call.ring_size)


@counts("_quantized_mm")
def product(call: Any) -> Count:
    return 2 * call.rows * call.columns * call.depth
