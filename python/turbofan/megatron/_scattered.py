"""Entries of a sharded state dict whose one tensor is stored in several places, and loads without a copy."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron.core.utils import to_local_if_dtensor
from torch import Tensor
from torch.distributed.tensor import DTensor


class Span(NamedTuple):
    """Consecutive elements of the tensor, and where they are stored. The shard's key is only its ending."""

    start: int | None  # None for padding, which is stored as zeros
    shard: ShardedTensor


def scattered(stem: str, ending: str, data: Tensor, replica_id: Any, spans: list[Span]) -> Any:
    """Its key is `stem + ending`. Megatron may edit the stem, and put an optimizer's moment for `data`."""
    targets: dict[str, tuple[Tensor, list[Tensor]]] = {}  # by key: the tensor, and a view for each span

    def build(key: str, whole: Tensor, replica_id: Any, flattened_range: None) -> dict[str, Any]:
        flat, views, shards = whole.detach().view(-1), [], []
        for start, shard in spans:
            size = math.prod(shard.local_shape)
            elements = flat.new_zeros(size) if start is None else flat[start : start + size]
            views.append(elements.view(shard.local_shape))
            place = key.removesuffix(ending) + shard.key
            shards.append(replace(shard, key=place, data=views[-1], dtype=flat.dtype, replica_id=replica_id))
        targets[key] = whole, views
        return {key: shards}

    def merge(loaded: dict[str, list[Tensor]]) -> Tensor:
        ((key, parts),) = loaded.items()
        whole, views = targets[key]
        for view, part in zip(views, parts, strict=True):
            view.copy_(part)  # which most ways of loading have done already
        return whole

    return ShardedTensorFactory(stem + ending, data, build, merge, replica_id)


def sharded_stack(stack: Tensor, entries: list[Any], stem: str, ending: str) -> Any:
    """`entries` are those of the experts' own parameters. A gated one is stored as two halves of its rows."""
    local, replica_id = to_local_if_dtensor(stack), entries[0].replica_id
    first = 0  # of the elements that this rank holds
    if is_sharded := isinstance(stack, DTensor):
        mesh = stack.device_mesh
        ranks, rank = mesh.size(mesh.ndim - 1), mesh.get_local_rank(mesh.ndim - 1)
        first = rank * -(-len(stack) // ranks) * math.prod(stack.shape[1:])
        replica_id = (*replica_id[:2], replica_id[2] // ranks)

    spans, start = [], -first
    for entry in entries:
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            axes, (rows, *columns) = shard.prepend_axis_num, shard.local_shape
            width, offset = math.prod(columns), list(shard.global_offset)
            begin, end = max(start, 0), min(start + rows * width, local.numel())
            offset[axes] = (
                offset[axes] + (begin - start) // width if begin < end else shard.global_shape[axes]
            )
            # Layers share a key, so a whole shard keeps the form that an unstacked layer's has.
            ones = (1,) * axes if is_sharded else ()
            held = replace(
                shard,
                key=shard.key.removeprefix(stem),
                data=None,
                local_shape=(*ones, max(end - begin, 0) // width, *columns),
                global_offset=tuple(offset),
                axis_fragmentations=None if is_sharded else shard.axis_fragmentations,
                prepend_axis_num=axes - len(ones),
            )
            spans.append(Span(begin, held))
            start += rows * width
    # Loading drops an entry that has no shard, so a rank that holds nothing has an empty one, past the rows.
    spans = [span for span in spans if all(span.shard.local_shape)] or spans[:1]
    return scattered(stem, ending, local, replica_id, spans)
