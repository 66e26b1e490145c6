"""The buffers in which the distributed optimizer's state is stored, where they are not this run's.

They are those that Megatron would make with a parameter for each expert. Under `fp8_param`, Transformer
Engine's FP8 weights also have buffers of their own.
"""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.megatron_stacks import BUFFER_LAYOUT
from ._settings import setting_of
from ._stacks import Piece, unstacked


class Place(NamedTuple):
    """Of a piece: its elements in its parameter, and where they are stored, before some padding."""

    start: int
    size: int
    buffer: int
    bucket: int
    offset: int
    padding: int


class StoredBuffer(NamedTuple):
    source: int  # the number of this run's buffer that has its parameters
    is_quantized: bool
    sizes: list[int]  # of its buckets
    padded_sizes: list[int]

    def renamed(self, dtype: Any) -> Any:
        """Megatron's key for its dtype, given the source's."""
        return re.sub(r"b?float\d+", "uint8", dtype, count=1) if self.is_quantized else dtype


class StoredLayout(NamedTuple):
    buffers: list[StoredBuffer]
    places: dict[Tensor, list[Place]]  # by parameter
    is_own: bool  # whether this run has the same


def stored_layout(optimizer: Any, has_fp8_weights: bool | None = None) -> StoredLayout:
    """By default, `has_fp8_weights` is the model's `fp8_param`."""
    chunks = optimizer.model_chunks
    quantized = {
        layer.weight
        for chunk in chunks
        if (setting_of(chunk.config, "fp8_param") if has_fp8_weights is None else has_fp8_weights)
        for layer in chunk.modules()
        if getattr(layer, "engine_quantizes", False)
    }
    groups: dict[tuple[int, bool], list[Piece]] = defaultdict(list)
    for source, buffer in enumerate(optimizer.buffers):
        for piece in unstacked(buffer.params):
            groups[source, piece.parameter in quantized].append(piece)
    if quantized:  # Buffers come in the order of their first parameters.
        order = {own: n for n, own in enumerate(own for chunk in chunks for own in chunk.parameters())}
        groups = dict(sorted(groups.items(), key=lambda group: order[group[1][0].parameter]))

    is_own = not quantized and not any(piece.layer for pieces in groups.values() for piece in pieces)
    stored = StoredLayout([], defaultdict(list), is_own)
    for number, ((source, is_quantized), pieces) in enumerate(groups.items()):
        buffer = optimizer.buffers[source]
        parts = [
            torch.empty(piece.size, device="meta") if piece.layer else piece.parameter for piece in pieces
        ]
        if is_own:
            layout, sizes = buffer, [bucket.numel_unpadded for bucket in buffer.buckets]
        else:
            (chunk,) = (each for each in chunks if buffer in each.buffers + each.expert_parallel_buffers)
            ranks = buffer.data_parallel_group.size()
            layout = BUFFER_LAYOUT.get()(parts, chunk.bucket_size, ranks, buffer.ddp_config)
            sizes = layout.per_bucket_numel_unpadded
        padded_sizes, limits = [end - start for start, end in layout.bucket_indices], list(sizes)
        stored.buffers.append(StoredBuffer(source, is_quantized, sizes, padded_sizes))
        for part, piece in zip(parts, pieces, strict=True):  # from the buffer's end to its start
            start, _, bucket = layout.param_index_map[part]
            offset = start - layout.bucket_indices[bucket][0]
            padding, limits[bucket] = limits[bucket] - offset - piece.size, offset
            stored.places[piece.parameter].append(
                Place(piece.start, piece.size, number, bucket, offset, padding)
            )
    return stored
