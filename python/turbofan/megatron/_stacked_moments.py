"""Stores the optimizers' state of stacked experts as if each expert had its own parameters.

Three formats go by the parameters' positions: the distributed optimizer's buckets, its buffers in a file of
their own, and the plain optimizers' state dicts. Each is converted on its way out and in.
"""

import functools
import re
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import replace
from itertools import accumulate, chain, count
from typing import Any

from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor
from torch import Tensor

from .._compat import Function
from .._compat import megatron_stacks as rows
from ._buffers import Place, StoredBuffer, stored_layout
from ._scattered import Span, scattered
from ._settings import refuse
from ._stacks import join_stack, split_stack, under_own_names, unstacked

_REMEDY = "set moe_grouped_gemm=False in the config, which gives each expert its own parameters"
_KEY = re.compile(r"(.*\.)(gbuf_idx_\d+\.(.*)\.bucket_idx_\d+\.(.*))")
# The formats that go by name begin with one that goes by position, and need it in the model's order.
_is_by_name = ContextVar("is_by_name", default=False)


def _has_stacks(parameters: Any) -> bool:
    return any(piece.layer for piece in unstacked(parameters))


# ---- The distributed optimizer


def _in_stored_buckets(shard: Any, held: Any, places: list[Place], buffers: list[StoredBuffer]) -> Any:
    """`shard` has the range `held` of a parameter. The rank that holds a piece's end stores its padding."""
    if not isinstance(shard, ShardedTensor):
        return shard
    stem, ending, dtype, moment = _KEY.fullmatch(shard.key).groups()  # type: ignore[union-attr]
    spans = []
    for start, size, buffer, bucket, offset, padding in places:
        begin, end = max(start, held.start), min(start + size, held.end)
        ranges: list[tuple[int | None, int, int]] = [(begin - held.start, begin - start, end - begin)]
        if begin < end == start + size:
            ranges.append((None, size, padding))
        key = f"gbuf_idx_{buffer}.{buffers[buffer].renamed(dtype)}.bucket_idx_{bucket}.{moment}"
        shape = (buffers[buffer].sizes[bucket],)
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
        buffers, places, is_own = stored_layout(optimizer)
        if is_own:
            return state
        for name in ("per_bucket_numel", "per_bucket_numel_unpadded"):
            # Under its own name, loading would compare it with the model's. `check_order` compares.
            entry = state.pop(name)
            data = [
                {
                    buffer.renamed(dtype): buffer.sizes if name.endswith("unpadded") else buffer.padded_sizes
                    for dtype in entry.data[buffer.source]
                }
                for buffer in buffers
            ]
            state[f"stored_{name}"] = replace(entry, data=data)

        for number, ranges_by_dtype in enumerate(optimizer.gbuf_ranges):
            (dtype,), (ranges,) = state[number], ranges_by_dtype.values()
            buckets = {}
            for bucket, entries in enumerate(state[number][dtype]):
                own = [entry for entry in entries if not entry["padding"].unwrap()]
                buckets[bucket] = [
                    {
                        moment: _in_stored_buckets(shard, held["param"], places[parameter], buffers)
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
    given = [pair for number in state if isinstance(number, int) for pair in state[number].items()]
    has_fp8_weights = any("uint8" in str(dtype) for dtype, _ in given) if is_loading else None
    buffers, places, is_own = stored_layout(optimizer, has_fp8_weights)
    if is_own:
        return state
    dtypes = [dtype for ranges in optimizer.gbuf_ranges for dtype in ranges]
    own = [(dtype, buffer.numel_unpadded) for dtype, buffer in zip(dtypes, optimizer.buffers, strict=True)]
    stored = [(buffer.renamed(dtypes[buffer.source]), sum(buffer.sizes)) for buffer in buffers]
    before, after = (stored, own) if is_loading else (own, stored)
    found, expected = [moments.get("numel_unpadded") for _, moments in given], [size for _, size in before]
    if found != expected:
        raise ValueError(
            f"The optimizer's state has buffers of {found} elements, where this model stores {expected}. "
            "Resume with the model and the bucket size that saved it."
        )
    kinds = {name: t for name, t in given[0][1].items() if isinstance(t, Tensor)}
    moved = [{name: t.new_zeros(size) for name, t in kinds.items()} for _, size in after]
    for number, buffer in enumerate(optimizer.buffers):
        starts = [0, *accumulate(bucket.numel_unpadded for bucket in buffer.buckets)]
        for parameter, (first, _, bucket) in buffer.param_index_map.items():
            for place in places[parameter]:
                ours = number, starts[bucket] + first - buffer.buckets[bucket].offset + place.start
                theirs = place.buffer, sum(buffers[place.buffer].sizes[: place.bucket]) + place.offset
                (source, begin), (target, to) = (theirs, ours) if is_loading else (ours, theirs)
                for name, t in moved[target].items():
                    t[to : to + place.size] = given[source][1][name][begin : begin + place.size]
    return {name: entry for name, entry in state.items() if not isinstance(name, int)} | {
        number: {dtype: given[0][1] | moved[number] | {"numel_unpadded": size}}
        for number, (dtype, size) in enumerate(after)
    }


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
                nested[key] = under_own_names(chunk, state[key])
        return match(optimizer, nested or under_own_names(chunks[0], state))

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
    experts = {piece.parameter: piece.layer.count for piece in pieces if piece.layer and piece.is_part}
    parts: dict[Tensor, list[Any]] = defaultdict(list)
    if is_loading:
        for piece, value in zip(pieces, values, strict=True):
            parts[piece.parameter].append(value)
        return [_joined(parts[own]) if own in experts else parts[own][0] for own in parameters]
    for own, value in zip(parameters, values, strict=True):
        parts[own] = _split(value, experts[own]) if own in experts else [value]
    return [parts[piece.parameter][piece.expert or 0] for piece in pieces]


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
