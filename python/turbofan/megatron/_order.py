"""Keeps an optimizer's state from being loaded into other parameters than it was saved for.

The distributed optimizer's default format is flat buffers of the parameters, in the model's order. A norm
inside a linear layer, or experts inside one module, change that order and not the weights' keys. Plain
state dicts and files of an optimizer go by position too, and there the names of the weights tell the order.
"""

import copy
import functools
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedObject
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import Function
from ._main_weights import are_in_place, witness_of
from ._stacks import stored_parameters

# Beside the parameter groups, where Megatron ignores it, so that a checkpoint has no new key.
_RECORD = "parameter_order"
_WITNESS = "witness"  # beside the data, so not saved
_GROUPED = ".linear_fc1.weight0"
_BUCKET_SIZES = ".per_bucket_numel_unpadded"
# Every spec has this one: None in Megatron's layers, fp32 in ours, and bytes in Transformer Engine's.
_TELLING_STATE = "linear_proj._extra_state"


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
            vars(groups)[_WITNESS] = witness_of(optimizer)
        return state

    return wrapper


def check_order(load: Function, folder: str, wanted: list[ShardedBase], stored: list[ShardedBase]) -> None:
    """Before anything is loaded, since that writes into the model and the optimizer."""
    records = {shard.key: shard for shard in wanted if isinstance(shard.data, dict) and _RECORD in shard.data}
    if not records:
        return
    sizes = {shard.key: shard for shard in wanted if shard.key.endswith(_BUCKET_SIZES)}
    asked = records | sizes
    samples = {shard.key: copy.copy(asked[shard.key]) for shard in stored if shard.key in asked}
    if telling := _telling_states(stored):
        samples[_TELLING_STATE] = telling[0]

    def read(shards: dict[str, Any]) -> Any:
        return load(dict(shards), folder, validate_access_integrity=False)

    saved = read(samples)
    model_is_engines = any(_is_engines(shard.data) for shard in _telling_states(wanted))
    for key in records.keys() & samples.keys():
        names = records[key].data[_RECORD]
        if _RECORD in saved[key]:
            fits = _without_wrappers(saved[key][_RECORD]) == _without_wrappers(names)
        else:
            fits = _TELLING_STATE not in saved or _has_order_of(
                names, model_is_engines, _is_engines(saved[_TELLING_STATE])
            )
        if not fits:
            _refuse_order(folder)
    for key in sizes.keys() & samples.keys():
        found, own = ([[*buffer.values()] for buffer in t] for t in (saved[key], sizes[key].data))
        if found != own:
            raise ValueError(
                f"The optimizer's state in {folder} is in buckets of {found} elements, where this run stores "
                f"{own}. Resume with the model, the ranks and the bucket size that saved it."
            )
    for key in records.keys() & samples.keys():
        if _RECORD not in saved[key] and (witness := vars(records[key]).get(_WITNESS)):
            in_place = are_in_place(witness, key.removesuffix("optimizer"), read, wanted, stored)
            # The local spec has one way to hold experts, and Transformer Engine has three.
            if in_place is False or (in_place is None and _has(records[key].data[_RECORD], _GROUPED)):
                _refuse_order(folder)


def _refuse_order(folder: str) -> None:
    raise NotImplementedError(
        f"The optimizer's state in {folder} goes by the parameters' positions, and this model may have "
        "them in another order. gpt_spec has the local spec's, and Transformer Engine's spec, also after "
        "install(), has one for each way to group experts. Resume with the spec that saved it, and change "
        "over from a checkpoint in the format fully_reshardable; or load the weights alone (--no-load-optim)."
    )


def _has_order_of(names: list[str], model_is_engines: bool, saved_by_engine: bool) -> bool:
    """For state with no record, which has Transformer Engine's order or the local spec's."""
    if model_is_engines or not _has(names, ".layer_norm_", _GROUPED):
        return saved_by_engine == model_is_engines or not _has(names, ".linear_proj.")
    # That library may have grouped these experts, or joined MLA's down projections.
    return saved_by_engine and not _has(names, ".local_experts.", "_down_proj.")


def _has(names: list[str], *parts: str) -> bool:
    return any(part in name for name in names for part in parts)


def _without_wrappers(names: list[str]) -> list[list[str]]:
    return [name.split(".")[-2:] for name in names]


def _is_engines(state: object) -> bool:
    return isinstance(state, io.BytesIO) or (isinstance(state, torch.Tensor) and state.dtype == torch.uint8)


def _telling_states(shards: list[ShardedBase]) -> list[ShardedObject]:
    return [shard for shard in shards if shard.key.endswith(_TELLING_STATE)]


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
