"""Keeps an optimizer's state from being loaded into other parameters than it was saved for.

The distributed optimizer's default format is flat buffers of the parameters, in the model's order. A norm
inside a linear layer, or experts inside one module, change that order and not the weights' keys. Plain
state dicts and files of an optimizer go by position too, and there the names of the weights tell the order.
"""

import copy
import functools
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedObject
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import Function
from ._extra_state import stands_in_for_engines
from ._main_weights import Witness, are_in_place, witnesses_of
from ._stacks import stored_parameters

# Beside the parameter groups, where Megatron ignores it, so that a checkpoint has no new key.
_RECORD = "parameter_order"
_READER = "reader"  # beside the data, so not saved
_BUCKET_SIZES = ".per_bucket_numel_unpadded"
# Every spec has this one. Without a record, it is bytes only if Transformer Engine saved it.
_TELLING_STATE = "linear_proj._extra_state"
# Under Transformer Engine's names: a part of the names that each moves, and a sign that it is set.
_MOVING_SETTINGS = {
    "moe_grouped_gemm": (".experts.", r"\.experts\.linear_fc1\."),
    "moe_single_grouped_weight": (".experts.", r"\.experts\.linear_fc1\.weight$"),
    "moe_single_grouped_bias": (".experts.", r"\.experts\.linear_fc1\.bias$"),
    "mla_down_proj_fusion": ("_down_proj.", r"\.linear_qkv_down_proj\."),
}


class _Reader(NamedTuple):
    """What the model knows of its own order, for state that has no record."""

    is_engines: bool  # Its layers are Transformer Engine's own.
    has_engines_names: bool
    settings: dict[str, bool]
    witnesses: list[Witness]


def recording_the_order(sharded_state_dict: Function) -> Function:
    @functools.wraps(sharded_state_dict)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        state = sharded_state_dict(optimizer, *args, **kwargs)
        if isinstance(groups := state.get("optimizer"), ShardedObject):  # only in the formats by position
            groups.data[_RECORD] = [
                name
                for chunk in optimizer.model_chunks
                for name, piece in stored_parameters(chunk).items()
                if piece.parameter.requires_grad
            ]
            vars(groups)[_READER] = _reader_of(optimizer, groups.data[_RECORD])
        return state

    return wrapper


def _reader_of(optimizer: Any, names: list[str]) -> _Reader:
    chunks = optimizer.model_chunks
    linears = [layer for chunk in chunks for name, layer in chunk.named_modules() if ".linear_" in name]
    if any("transformer_engine" in type(layer).__module__ for layer in linears):
        return _Reader(True, True, {}, [])
    has_engines_names = any(map(stands_in_for_engines, chunks))
    settings = {
        setting: any(re.search(sign, name) for name in names)
        for setting, (part, sign) in _MOVING_SETTINGS.items()
        if has_engines_names and _has(names, part)
    }
    return _Reader(False, has_engines_names, settings, witnesses_of(optimizer))


def check_order(load: Function, folder: str, wanted: list[ShardedBase], stored: list[ShardedBase]) -> None:
    """Before anything is loaded, since that writes into the model and the optimizer."""
    records = {shard.key: shard for shard in wanted if isinstance(shard.data, dict) and _RECORD in shard.data}
    if not records:
        return
    sizes = {shard.key: shard for shard in wanted if shard.key.endswith(_BUCKET_SIZES)}
    asked = records | sizes
    samples = {shard.key: copy.copy(asked[shard.key]) for shard in stored if shard.key in asked}
    if telling := [shard for shard in stored if shard.key.endswith(_TELLING_STATE)]:
        samples[_TELLING_STATE] = telling[0]

    def read(shards: dict[str, Any]) -> Any:
        return load(dict(shards), folder, validate_access_integrity=False)

    saved, unrecorded = read(samples), {}
    for key in records.keys() & samples.keys():
        names, reader = records[key].data[_RECORD], vars(records[key]).get(_READER)
        if _RECORD in saved[key]:
            if _without_wrappers(saved[key][_RECORD]) != _without_wrappers(names):
                _refuse_order(folder)
        elif reader is not None:
            is_other_spec = telling and _is_engines(saved[_TELLING_STATE]) != reader.has_engines_names
            if is_other_spec and _has(names, ".linear_proj.", ".layer_norm_", ".linear_fc1.weight0"):
                _refuse_order(folder)
            if not reader.is_engines:
                unrecorded[key] = reader
    for key in sizes.keys() & samples.keys():
        _check_buckets(folder, saved[key], sizes[key].data)
    for key, reader in unrecorded.items():
        in_place = are_in_place(reader.witnesses, key.removesuffix("optimizer"), read, wanted, stored)
        if in_place is None:
            lacks_spec = not telling and _has(records[key].data[_RECORD], ".linear_proj.")
            in_place = _arguments_agree(saved.get("args"), reader, lacks_spec)
        if not in_place:
            _refuse_order(folder)


def _check_buckets(folder: str, *buffers: list[dict[object, list[int]]]) -> None:
    """The stored ones and this run's. Each has its buckets' sizes under its dtype."""
    was_split, is_split = ("uint8" in str([[*buffer] for buffer in each]) for each in buffers)
    if was_split != is_split:
        raise ValueError(
            f"The optimizer's state in {folder} was saved {'with' if was_split else 'without'} "
            "--fp8-param-gather (fp8_param), which gives FP8 weights their own buffers. Resume likewise."
        )
    found, own = ([[*buffer.values()] for buffer in each] for each in buffers)
    if found != own:
        raise ValueError(
            f"The optimizer's state in {folder} is in buckets of {found} elements, where this run stores "
            f"{own}. Resume with the model, the ranks and the bucket size that saved it."
        )


def _arguments_agree(arguments: object, reader: _Reader, with_spec: bool) -> bool:
    """Those that the launcher saved. A precision-aware optimizer may keep only part of a main weight."""
    by_engine = getattr(arguments, "transformer_impl", None) == "transformer_engine"
    if arguments is None:
        return not (reader.settings or with_spec)
    return (not with_spec or by_engine == reader.has_engines_names) and all(
        bool(getattr(arguments, setting, False)) == value for setting, value in reader.settings.items()
    )


def _refuse_order(folder: str) -> None:
    raise NotImplementedError(
        f"The optimizer's state in {folder} goes by the parameters' positions, and this model may have "
        "them in another order. gpt_spec has the local spec's. Transformer Engine's spec, also after "
        f"install(), has one for each choice of {', '.join(_MOVING_SETTINGS)}. Resume with the "
        "spec and the settings that saved it, and change over from a checkpoint in the format "
        "fully_reshardable; or load the weights alone (--no-load-optim)."
    )


def _has(names: list[str], *parts: str) -> bool:
    return any(part in name for name in names for part in parts)


def _without_wrappers(names: list[str]) -> list[list[str]]:
    return [name.split(".")[-2:] for name in names]


def _is_engines(state: object) -> bool:
    return isinstance(state, io.BytesIO) or (isinstance(state, torch.Tensor) and state.dtype == torch.uint8)


# ---- Outside distributed checkpoints

# What each parameter has been given since the last step: a weight of another name, or an optimizer's state.
_loaded: Any = WeakIdKeyDictionary()


def note_load(parameters: Iterable[torch.Tensor], part: str) -> None:
    """Refuses the second of those two, whichever it is."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if any(_loaded.get(parameter, part) != part for parameter in trained):
        raise NotImplementedError(
            "The optimizer's state goes by the parameters' positions, and the weights that come with it have "
            "the names, and so the order, of another spec. Resume with the spec that saved them, or load the "
            "weights alone (--no-load-optim)."
        )
    _loaded.update(dict.fromkeys(trained, part))


def forget_loads(parameters: Iterable[torch.Tensor], part: str) -> None:
    for parameter in parameters:
        if _loaded.get(parameter) == part:
            del _loaded[parameter]


def _model_parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    """Among master weights, which do no harm."""
    if hasattr(optimizer, "chained_optimizers"):
        yield from chain.from_iterable(map(_model_parameters, optimizer.chained_optimizers))
        return
    yield from optimizer.get_parameters()
    yield from chain.from_iterable(getattr(optimizer, "float16_groups", ()))
    for chunk in getattr(optimizer, "model_chunks", ()):
        yield from chunk.parameters()


def noting_the_state(load: Function) -> Function:
    @functools.wraps(load)
    def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        note_load(_model_parameters(optimizer), "state")
        return load(optimizer, *args, **kwargs)

    return wrapper


def ending_the_loads(step: Function) -> Function:
    @functools.wraps(step)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _loaded.clear()
        return step(*args, **kwargs)

    return wrapper
