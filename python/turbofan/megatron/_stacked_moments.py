"""Stores the optimizers' state of stacked experts as if each expert had its own parameters.

Three formats go by the parameters' positions: the distributed optimizer's buckets, its buffers in a file of
their own, and the plain optimizers' state dicts. Each is converted on its way out and in.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from itertools import accumulate, chain, count
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor
from torch import Tensor

from .._compat import Function
from .._compat import megatron_stacks as rows
from ._scattered import Span, scattered
from ._settings import refuse
from ._stacks import join_stack, split_stack, unstacked, with_stacks

_REMEDY = "set moe_grouped_gemm=False in the config, which gives each expert its own parameters"
# The formats that go by name begin with one that goes by position, and need it in the model's order.
_is_by_name = ContextVar("is_by_name", default=False)


def _has_stacks(parameters: Any) -> bool:
    return any(piece.layer for piece in unstacked(parameters))


# ---- The distributed optimizer


class _Place(NamedTuple):
    """Of a piece: its elements in its parameter, and where they are stored, before some padding."""

    start: int
    size: int
    bucket: int
    offset: int
    padding: int


def stored_layouts(optimizer: Any) -> Iterator[tuple[int, Any, Any, dict[Tensor, list[_Place]]]]:
    """For each buffer that has stacks: its number, itself, its layout without them, and the places there."""
    bucket_sizes = {
        buffer: chunk.bucket_size
        for chunk in optimizer.model_chunks
        for buffer in chunk.buffers + chunk.expert_parallel_buffers
    }
    for number, buffer in enumerate(optimizer.buffers):
        if not _has_stacks(buffer.params):
            continue
        pieces = {
            torch.empty(piece.size, device="meta") if piece.layer else piece.parameter: piece
            for piece in unstacked(buffer.params)
        }
        ranks = buffer.data_parallel_group.size()
        layout = rows.BUFFER_LAYOUT.get()(list(pieces), bucket_sizes[buffer], ranks, buffer.ddp_config)
        places, limits = defaultdict(list), list(layout.per_bucket_numel_unpadded)
        for own, piece in pieces.items():  # from the buffer's end to its start
            start, _, bucket = layout.param_index_map[own]
            offset = start - layout.bucket_indices[bucket][0]
            padding, limits[bucket] = limits[bucket] - offset - piece.size, offset
            places[piece.parameter].append(
                _Place(piece.expert * piece.size, piece.size, bucket, offset, padding)
            )
        yield number, buffer, layout, places


def _in_stored_buckets(shard: Any, held: Any, places: list[_Place], sizes: list[int]) -> Any:
    """`shard` has the range `held` of a parameter. The rank that holds a piece's end stores its padding."""
    if not isinstance(shard, ShardedTensor):
        return shard
    stem, ending, moment = re.fullmatch(r"(.*\.)(bucket_idx_\d+\.(.*))", shard.key).groups()  # type: ignore[union-attr]
    spans = []
    for start, size, bucket, offset, padding in places:
        begin, end = max(start, held.start), min(start + size, held.end)
        ranges: list[tuple[int | None, int, int]] = [(begin - held.start, begin - start, end - begin)]
        if begin < end == start + size:
            ranges.append((None, size, padding))
        key, shape = f"bucket_idx_{bucket}.{moment}", (sizes[bucket],)
        spans += [
            Span(first, ShardedTensor(key, None, shard.dtype, (length,), shape, (offset + skipped,), None))
            for first, skipped, length in ranges
            if length > 0
        ]
    return scattered(stem, ending, shard.data, shard.replica_id, spans)


def _with_stored_buckets(describe: Function) -> Function:
    @functools.wraps(describe)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        state = describe(optimizer, *args, **kwargs)
        for number, _, layout, places in stored_layouts(optimizer):
            sizes = layout.per_bucket_numel_unpadded
            padded = [end - start for start, end in layout.bucket_indices]
            for name, stored in (("per_bucket_numel", padded), ("per_bucket_numel_unpadded", sizes)):
                # Under its own name, loading would compare it with the model's. `check_order` compares.
                entry = state.pop(name) if name in state else state[f"stored_{name}"]
                data = [
                    *entry.data[:number],
                    dict.fromkeys(entry.data[number], stored),
                    *entry.data[number + 1 :],
                ]
                state[f"stored_{name}"] = replace(entry, data=data)

            (dtype,), (ranges,) = state[number], optimizer.gbuf_ranges[number].values()
            buckets = {}
            for bucket, entries in enumerate(state[number][dtype]):
                own = [entry for entry in entries if not entry["padding"].unwrap()]
                buckets[bucket] = [
                    {
                        moment: _in_stored_buckets(shard, held["param"], places[parameter], sizes)
                        for moment, shard in entry.items()
                    }
                    for entry, (parameter, held) in zip(own, ranges[bucket]["param_map"].items(), strict=True)
                ] or [{"padding": LocalNonpersistentObject(True)}]
            state[number][dtype] = buckets
        return state

    return wrapper


def _moved_buffers(optimizer: Any, state: dict[Any, Any] | None, is_loading: bool) -> dict[Any, Any] | None:
    """Each buffer is its buckets end to end, without their last padding. Only one rank has them."""
    if state is None or _is_by_name.get():
        return state
    state = dict(state)
    for number, buffer, layout, places in stored_layouts(optimizer):
        own_starts = [0, *accumulate(bucket.numel_unpadded for bucket in buffer.buckets)]
        stored_starts = [0, *accumulate(layout.per_bucket_numel_unpadded)]
        before, after = (
            (stored_starts[-1], own_starts[-1]) if is_loading else (own_starts[-1], stored_starts[-1])
        )
        ((dtype, moments),) = state[number].items()
        if moments.get("numel_unpadded") != before:
            raise ValueError(
                f"The optimizer's state has a buffer of {moments.get('numel_unpadded')} elements, where this "
                f"model stores {before}. Resume with the model and the bucket size that saved it."
            )
        moved = {name: t.new_zeros(after) for name, t in moments.items() if isinstance(t, Tensor)}
        for parameter, (first, _, bucket) in buffer.param_index_map.items():
            for place in places[parameter]:
                own = own_starts[bucket] + first - buffer.buckets[bucket].offset + place.start
                stored = stored_starts[place.bucket] + place.offset
                source, target = (stored, own) if is_loading else (own, stored)
                for name, t in moved.items():
                    t[target : target + place.size] = moments[name][source : source + place.size]
        state[number] = {dtype: moments | moved | {"numel_unpadded": after}}
    return state


def _giving_stored_buffers(gather: Function) -> Function:
    @functools.wraps(gather)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return _moved_buffers(optimizer, gather(optimizer, *args, **kwargs), is_loading=False)

    return wrapper


def _taking_stored_buffers(scatter: Function) -> Function:
    @functools.wraps(scatter)
    def wrapper(optimizer: Any, state_dict: Any, **kwargs: Any) -> Any:
        return scatter(optimizer, _moved_buffers(optimizer, state_dict, is_loading=True), **kwargs)

    return wrapper


def _finding_stacks(match: Function) -> Function:
    """For main weights that are taken from a state dict: one chunk's, or each chunk's under its key."""

    @functools.wraps(match)
    def wrapper(optimizer: Any, state: dict[str, Any]) -> Any:
        chunks, nested = optimizer.model_chunks, {}
        for number, chunk in enumerate(chunks):
            for key in state.keys() & {"model", f"model{number}", f"model_{number}"}:
                nested[key] = with_stacks(chunk, state[key])
        return match(optimizer, nested or with_stacks(chunks[0], state))

    return wrapper


# ---- The plain optimizers. A parameter's value is its main weight, or a dict of its moments and its step.


def _split(value: Any, experts: int) -> list[Any]:
    if isinstance(value, dict):
        parts = {name: _split(entry, experts) for name, entry in value.items()}
        return [{name: parts[name][expert] for name in value} for expert in range(experts)]
    if not isinstance(value, Tensor):
        return [value] * experts
    return split_stack(value.detach(), experts) if value.dim() else [value.clone() for _ in range(experts)]


def _joined(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {name: _joined([value[name] for value in values]) for name in first}
    return (
        join_stack([value.detach() for value in values])
        if isinstance(first, Tensor) and first.dim()
        else first
    )


def _regrouped(parameters: list[Tensor], values: list[Any], is_loading: bool) -> list[Any]:
    """From a value for each parameter to one for each piece, or back."""
    pieces = unstacked(parameters)
    experts = {piece.parameter: piece.layer.count for piece in pieces if piece.layer}
    parts: dict[Tensor, list[Any]] = defaultdict(list)
    if is_loading:
        for piece, value in zip(pieces, values, strict=True):
            parts[piece.parameter].append(value)
        return [_joined(parts[own]) if own in experts else parts[own][0] for own in parameters]
    for own, value in zip(parameters, values, strict=True):
        parts[own] = _split(value, experts[own]) if own in experts else [value]
    return [parts[piece.parameter][piece.expert] for piece in pieces]


def _regrouped_state(optimizer: Any, state: dict[str, Any], is_loading: bool) -> dict[str, Any]:
    if _is_by_name.get() or optimizer.is_stub_optimizer:
        return state
    halves, mains = (getattr(optimizer, name, []) for name in ("float16_groups", "fp32_from_float16_groups"))
    in_model = dict(zip(chain(*mains), chain(*halves), strict=True))
    groups = [[in_model.get(main, main) for main in group["params"]] for group in optimizer.param_groups]
    inner = state.get("optimizer", state)
    if not _has_stacks(chain(*groups)):
        return state
    # A distributed checkpoint gives the stacks themselves, and Megatron refuses any other lengths.
    lengths = [len(group["params"]) for group in inner["param_groups"]]
    if is_loading and lengths != [len(unstacked(group)) for group in groups]:
        return state

    numbers = count()
    steps = {name: step for name, step in inner["state"].items() if isinstance(name, str)}
    regrouped: dict[str, Any] = {"state": steps, "param_groups": []}
    for parameters, group in zip(groups, inner["param_groups"], strict=True):
        values = _regrouped(
            parameters, [inner["state"].get(number) for number in group["params"]], is_loading
        )
        numbered = {next(numbers): value for value in values}
        regrouped["state"] |= {number: value for number, value in numbered.items() if value is not None}
        regrouped["param_groups"].append(group | {"params": list(numbered)})
    if inner is state:
        return regrouped
    weights = zip(halves, state["fp32_from_fp16_params"], strict=True)
    return state | {
        "optimizer": regrouped,
        "fp32_from_fp16_params": [_regrouped(group, values, is_loading) for group, values in weights],
    }


def _giving_stored_states(state_dict: Function) -> Function:
    @functools.wraps(state_dict)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return _regrouped_state(optimizer, state_dict(optimizer, *args, **kwargs), is_loading=False)

    return wrapper


def _taking_stored_states(load: Function) -> Function:
    @functools.wraps(load)
    def wrapper(optimizer: Any, state_dict: dict[str, Any]) -> Any:
        return load(optimizer, _regrouped_state(optimizer, state_dict, is_loading=True))

    return wrapper


# ---- All of them


def _by_name(describe: Function) -> Function:
    @functools.wraps(describe)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        outside = _is_by_name.set(True)
        try:
            return describe(*args, **kwargs)
        finally:
            _is_by_name.reset(outside)

    return wrapper


def _refusing_what_reads_shapes(make_groups: Function) -> Function:
    @functools.wraps(make_groups)
    def wrapper(model_chunks: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        for chunk in model_chunks:
            if not _has_stacks(parameter for parameter in chunk.parameters() if parameter.requires_grad):
                continue
            if config.optimizer not in ("adam", "sgd", "lion"):
                refuse("A stack of experts", "optimizer", config.optimizer, _REMEDY)
            if getattr(getattr(chunk, "ddp_config", None), "use_megatron_fsdp", False):
                refuse("A stack of experts", "use_megatron_fsdp", True, _REMEDY)
        return make_groups(model_chunks, config, *args, **kwargs)

    return wrapper


def store_moments_by_expert() -> None:
    rows.SAVED_BUCKETS.wrap(_with_stored_buckets)
    rows.SAVED_BUFFERS.wrap(_giving_stored_buffers)
    rows.LOADED_BUFFERS.wrap(_taking_stored_buffers)
    rows.RELOADED_WEIGHTS.wrap(_finding_stacks)
    rows.SAVED_STATES.wrap(_giving_stored_states)
    rows.LOADED_STATES.wrap(_taking_stored_states)
    rows.FORMATS_BY_NAME.wrap(_by_name)
    rows.PARAMETER_GROUPS.wrap(_refusing_what_reads_shapes)
