"""Runs operators on each rank's shards.

This takes the place of DTensor's own dispatch, which refuses plain tensors (the dropout seed is one), does
not reshard keyword arguments, and hides the type of an error.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .plan import Arguments, Layout, Placements, Plan, as_list, make_plan
from .rules import RULES

# They have no gradient, so a plain tensor can stand for a replicated one.
MAY_BE_PLAIN = {"mask", "slopes", "seed", "offsets_q", "offsets_k", "lengths_q", "lengths_k"}

# Autograd takes these apart into the operators that have rules, except in inference mode.
COMPOSITES = (
    *("flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_kvpacked_func", "flash_attn_fp8_func"),
    *("flash_attn_varlen_func", "_flash_attn_varlen_fp8_func", "attention_backend"),
    *("rmsnorm", "add_rmsnorm", "gemma_rmsnorm", "gemma_add_rmsnorm", "layernorm", "add_layernorm"),
)

remembered_plan = functools.lru_cache(maxsize=1024)(make_plan)


def shared_mesh(arguments: Arguments) -> DeviceMesh:
    first, mesh = next((name, t.device_mesh) for name, t in arguments.items() if isinstance(t, DTensor))
    for name, value in arguments.items():
        if isinstance(value, DTensor):
            if value.device_mesh != mesh:
                raise ValueError(f"{name} is on {value.device_mesh}; it must be on {mesh}, like {first}")
        elif isinstance(value, Tensor) and name not in MAY_BE_PLAIN:
            raise TypeError(f"{name} is a plain tensor; it must be a DTensor, like {first}")
    return mesh


def describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Layout(value.shape, value.stride(), value.dtype, getattr(value, "placements", ()))
    return tuple(value) if isinstance(value, list) else value


def plan_for(op: Any, arguments: Arguments, mesh: DeviceMesh) -> Plan:
    described = tuple((name, describe(value)) for name, value in arguments.items())
    try:
        hash(described)
    except TypeError:  # symbolic sizes
        return make_plan(op, RULES[op._opname], mesh, described)
    return remembered_plan(op, RULES[op._opname], mesh, described)


def shard_of(tensor: Any, mesh: DeviceMesh, placements: Placements) -> Tensor:
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor.detach(), mesh, [Replicate()] * mesh.ndim)
    if tensor.placements != placements:
        tensor = tensor.detach().redistribute(mesh, placements)
    shard: Tensor = tensor.to_local()
    return shard


def rows_on_later_ranks(shard: Tensor, shape: torch.Size, mesh: DeviceMesh, placements: Placements) -> int:
    """Each mesh dimension that shards the rows deals out what the earlier ones left, as torch.chunk does."""
    later, held = 0, shape[-2]
    for placement, ranks, rank in zip(placements, mesh.shape, mesh.get_coordinate() or (), strict=True):
        if placement == Shard(len(shape) - 2):
            chunk = (held + ranks - 1) // ranks
            start, end = (torch.sym_min(i * chunk, held) for i in (rank, rank + 1))  # type: ignore[no-untyped-call]
            later, held = later + held - end, end - start
    if shard.size(-2) != held:
        raise ValueError(f"x has {shard.size(-2)} of its {shape[-2]} rows here; its placements mean {held}")
    return later


def in_memory_order(shard: Tensor, stride: tuple[int, ...]) -> Tensor:
    """A redistributed input can lose its memory order, which DTensor's views count on in the result."""
    dims = list(range(len(stride)))
    order = sorted(dims, key=lambda dim: -stride[dim])
    if order == dims:
        return shard.contiguous()
    if shard.permute(order).is_contiguous():
        return shard
    return shard.permute(order).contiguous().permute([order.index(dim) for dim in dims])


def local_results(op: Any, arguments: Arguments, mesh: DeviceMesh, plan: Plan) -> list[Tensor | None]:
    if mesh.get_coordinate() is None:  # this rank is outside the mesh, and holds nothing
        return [t and torch.empty(0, dtype=t.dtype, device=mesh.device_type) for t in plan.results]
    local = {
        name: shard_of(value, mesh, plan.inputs[name]) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
    if op._opname == "scaled_softmax" and local.pop("causal", False):
        op = torch.ops.turbofan._causal_softmax_of_slice.default
        local["later_rows"] = rows_on_later_ranks(local["x"], arguments["x"].shape, mesh, plan.inputs["x"])
    return [
        None if shard is None or whole is None else in_memory_order(shard, whole.stride)
        for shard, whole in zip(as_list(op(**local)), plan.results, strict=True)
    ]


def run_on_shards(_subclass: type, op: Any, _types: Any, args: Any, kwargs: Any) -> Any:
    arguments = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    mesh = shared_mesh(arguments)
    plan = plan_for(op, arguments, mesh)
    with torch.no_grad():
        results = tuple(
            None
            if shard is None or whole is None
            else DTensor.from_local(shard, mesh, whole.placements, shape=whole.shape, stride=whole.stride)
            for shard, whole in zip(local_results(op, arguments, mesh, plan), plan.results, strict=True)
        )
    return results if len(results) > 1 else next(iter(results), None)


def decompose(_subclass: type, op: Any, _types: Any, args: Any, kwargs: Any) -> Any:
    with torch.overrides.enable_reentrant_dispatch():  # keeps autocast on
        return op.decompose(*args, **kwargs)


def ask_locally(_subclass: type, op: Any, _types: Any, args: Any, _kwargs: Any) -> None:
    with torch.no_grad():
        op(args[0].to_local())


def keep_ranks_cached_graphs_apart() -> None:
    """A graph holds its rank's cut of the mask and the seed, but torch 2.16 tells ranks apart only by their
    device's name. Ranks on the CPU, or that each see one GPU, would load one another's graph."""
    torchs_key = getattr(DTensor, "_stable_hash_for_caching", None)
    if torchs_key is not None:

        def key(tensor: DTensor) -> str:
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            return f"{torchs_key(tensor)}-rank{rank}"

        setattr(DTensor, "_stable_hash_for_caching", key)  # noqa: B010


def register() -> None:
    keep_ranks_cached_graphs_apart()
    handlers = dict.fromkeys(RULES, run_on_shards) | dict.fromkeys(COMPOSITES, decompose)
    for name, handler in (handlers | {"_refuse_custom_function": ask_locally}).items():
        torch.library.register_torch_dispatch(f"turbofan::{name}", DTensor, handler)
