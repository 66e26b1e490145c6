"""Tells from a checkpoint's main weights whether its optimizer has the parameters in the order that we store.

The weights' keys do not: they are the same however a run held its experts or MLA's down projections. But
the main weights lie beside the moments, and are the model's weights before rounding.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedTensor

from .._compat import Function
from ._buffers import Place, stored_layout

_SAMPLE = 4096  # elements of each matrix
_MOST_ERROR = 0.5  # Rounding, even to FP4, is far below it, and other weights are at 1.4.

# Matrices that differ only in their expert: each one's parameter, by its `id`, and where we store it.
Witness = list[tuple[int, Place]]


def witnesses_of(optimizer: Any) -> list[Witness]:
    """Each kind of matrix, in the first layer that has it. They are the same on each replica."""
    places, first_layers = stored_layout(optimizer).places, dict[str, object]()
    kinds: dict[str, Witness] = defaultdict(list)
    for chunk in optimizer.model_chunks:
        for name, weight in chunk.named_parameters():
            if weight in places and weight.dim() > 1 and (layer := re.search(r"layers\.\d+", name)):
                kind, where = re.sub(r"\.\d+\.", ".", name), (chunk, layer[0])
                if first_layers.setdefault(kind, where) == where:
                    kinds[kind] += [(id(weight), place) for place in places[weight]]
    return list(kinds.values())


def are_in_place(
    witnesses: list[Witness], stem: str, read: Function, wanted: list[ShardedBase], stored: list[ShardedBase]
) -> bool | None:
    """None if the checkpoint or the request lacks what would tell. The optimizer's keys begin with `stem`."""
    entries = {id(shard.data): shard for shard in wanted}
    key = re.compile(rf"{re.escape(stem)}gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.param")
    buckets = {
        (int(found[1]), int(found[2])): shard
        for shard in stored
        if (found := key.fullmatch(shard.key)) and shard.dtype.is_floating_point
    }
    telling = [
        witness
        for witness in witnesses
        if all(weight in entries and (place.buffer, place.bucket) in buckets for weight, place in witness)
    ]
    return all(_is_in_place(witness, read, entries, buckets) for witness in telling) if telling else None


def _is_in_place(
    witness: Witness, read: Function, entries: dict[int, Any], buckets: dict[tuple[int, int], Any]
) -> bool:
    size, samples = min(witness[0][1].size, _SAMPLE), {}
    for weight in dict(witness):
        entry = entries[weight]
        samples[f"weight {weight}"] = replace(entry, data=torch.empty_like(entry.data, device="cpu"))
    for number, (_, place) in enumerate(witness):
        whole = buckets[place.buffer, place.bucket]
        sample = torch.empty(size, dtype=whole.dtype, device="cpu")
        samples[f"main {number}"] = ShardedTensor(
            whole.key, sample, whole.dtype, (size,), whole.global_shape, (place.offset,), None
        )
    found = read(samples)
    mains = torch.stack([found[f"main {number}"] for number in range(len(witness))]).float()
    weights = torch.stack(
        [found[f"weight {weight}"].flatten()[place.start :][:size] for weight, place in witness]
    ).float()
    # A buffer runs backwards, but not inside a parameter of all experts, and upcycled experts are alike.
    error, if_reversed = ((mains - each).norm() for each in (weights, weights.flip(0)))
    return not (error > if_reversed or error > _MOST_ERROR * weights.norm())
