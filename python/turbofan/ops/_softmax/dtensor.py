"""Softmax on DTensors, which may be sharded along any dimension but the last."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from ..._dtensor import shards
from ..._dtensor.plan import Arguments, Placements, Plan, Work, broadcast, over_rows, rows
from .._dispatch import overload

_of_slice = overload("_causal_softmax_of_slice")


def softmax(arguments: Arguments) -> list[Work]:
    x = rows(arguments["x"])
    return [Work({"x": x} | {name: broadcast(arguments.get(name), x) for name in ("bias", "mask")}, [x])]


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


def call_locally(op: Any, local: Arguments, whole: Arguments, plan: Plan) -> Any:
    """The causal diagonal ends in the last row of the whole, which a later rank may hold."""
    if not local.pop("causal", False):
        return op(**local)
    x = whole["x"]
    return _of_slice(
        **local, later_rows=rows_on_later_ranks(local["x"], x.shape, x.device_mesh, plan.inputs["x"])
    )


shards("scaled_softmax", softmax, {"mask"}, call_locally)
shards("_softmax_bwd", lambda arguments: [over_rows(arguments, "y dy", results="x x")])
