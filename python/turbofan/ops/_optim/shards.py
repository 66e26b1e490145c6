"""The optimiser over DTensors: each rank updates its own shards, and only the norm is exchanged."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import Scaling, squares_and_zeros

# A mesh, and those of its dimensions along which ranks hold different elements.
Split = tuple[Any, tuple[int, ...]]
_WHOLE: Split = (None, ())


def are_plain(tensors: Sequence[Tensor]) -> bool:
    return set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}


def _is_dtensor(t: Tensor) -> bool:
    return hasattr(t, "device_mesh")


def local(tensors: Sequence[Any]) -> Sequence[Tensor]:
    return tensors if are_plain(tensors) else [t.to_local() if _is_dtensor(t) else t for t in tensors]


def placed_like(t: Any, param: Any) -> Any:
    """A gradient may be a partial sum, as that of a norm's weight is under sequence parallelism."""
    if not _is_dtensor(param):
        return t
    if not _is_dtensor(t):
        raise TypeError("a DTensor parameter has a plain gradient or state; it must be a DTensor too")
    return t if t.placements == param.placements else t.redistribute(placements=param.placements)


def local_gradients(params: Sequence[Any]) -> Sequence[Tensor]:
    return [p.grad for p in params] if are_plain(params) else local([placed_like(p.grad, p) for p in params])


def check_placements(param: Any) -> None:
    if _is_dtensor(param) and any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"a parameter is placed as {param.placements}; it must be sharded or replicated")


def _split_of(param: Any) -> Split:
    if not _is_dtensor(param) or param.device_mesh.get_coordinate() is None:
        return _WHOLE
    return param.device_mesh, tuple(i for i, p in enumerate(param.placements) if not p.is_replicate())


def total_norm(
    owned: Sequence[Tensor], params: Sequence[Tensor], grads: Sequence[Tensor], scaling: Scaling
) -> Tensor:
    """Counts each element once, whoever holds it. A plain tensor is taken to be the same on all ranks.

    `params` are those of `owned` that have gradients. The exchanges follow `owned`, on which ranks agree.
    """
    if are_plain(owned):
        return squares_and_zeros(grads, scaling, owned[0].device)[0].sqrt()
    splits = {id(param): _split_of(param) for param in owned}
    shares: dict[Split, list[Tensor]] = {split: [] for split in splits.values()}
    for param, grad in zip(params, grads, strict=True):
        shares[splits[id(param)]].append(grad)
    sums = []
    for (mesh, dims), share in shares.items():
        squares, _ = squares_and_zeros(share, scaling, owned[0].device)
        for dim in dims:
            squares = squares.to(mesh.device_type)  # FSDP may keep the shards on the CPU
            dist.all_reduce(squares, group=mesh.get_group(dim))
        sums.append(squares.to(owned[0].device))
    return sum(sums[1:], sums[0]).sqrt()
