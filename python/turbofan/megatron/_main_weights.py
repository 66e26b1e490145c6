"""Tells from a checkpoint's main weights whether its optimizer has the experts in the order that we store.

Nothing else there does: the weights' keys are the same however the run held its experts. But the main
weights lie beside the moments, and are the model's weights before rounding.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedTensor

from .._compat import Function
from ._stacked_moments import stored_layouts
from ._stacks import unstacked

_SAMPLE = 4096  # elements of each expert
_MOST_ERROR = 0.5  # Rounding, even to FP4, is far below it, and other weights are at 1.4.


class Witness(NamedTuple):
    """One stack of weights, by its `id`, and where we store its experts. It is the same on each replica."""

    stack: int
    buffer: int
    places: list[tuple[int, int]]  # the bucket, and the offset in it


def witness_of(optimizer: Any) -> Witness | None:
    matrices = (weight for buffer in optimizer.buffers for weight in buffer.params if weight.dim() > 1)
    stack = next((piece.parameter for piece in unstacked(matrices) if piece.layer), None)
    if stack is None:
        return None
    number, places = next(
        (number, each[stack]) for number, _, _, each in stored_layouts(optimizer) if stack in each
    )
    return Witness(id(stack), number, [(place.bucket, place.offset) for place in places])


def are_in_place(
    witness: Witness, stem: str, read: Function, wanted: list[ShardedBase], stored: list[ShardedBase]
) -> bool | None:
    """None if the checkpoint or the request lacks what would tell. The optimizer's keys begin with `stem`."""
    entry = next((shard for shard in wanted if id(shard.data) == witness.stack), None)
    buckets = {
        shard.key.rpartition(".bucket_idx_")[2]: shard
        for shard in stored
        if shard.key.startswith(f"{stem}gbuf_idx_{witness.buffer}.") and shard.dtype.is_floating_point
    }
    if entry is None or any(f"{bucket}.param" not in buckets for bucket, _ in witness.places):
        return None
    size = min(entry.data[0].numel(), _SAMPLE)
    samples = {"weights": replace(entry, data=torch.empty_like(entry.data, device="cpu"))}
    for expert, (bucket, offset) in enumerate(witness.places):
        whole = buckets[f"{bucket}.param"]
        sample = torch.empty(size, dtype=whole.dtype, device="cpu")
        samples[f"main {expert}"] = ShardedTensor(
            whole.key, sample, whole.dtype, (size,), whole.global_shape, (offset,), None
        )
    found = read(samples)
    weights, *mains = (found[name] for name in samples)
    weights, mains = weights.flatten(1)[:, :size].float(), torch.stack(mains).float()
    # A buffer runs backwards, but not inside a parameter of all experts, and upcycled experts are alike.
    error, if_reversed = ((mains - each).norm() for each in (weights, weights.flip(0)))
    return not (error > if_reversed or error > _MOST_ERROR * weights.norm())
