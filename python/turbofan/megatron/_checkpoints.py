"""Loads weights under Transformer Engine's names into models with the local spec's, and the other way.

That library keeps a norm inside the linear layer after it, and a layer's experts in one module, so its
weights have other names. The local spec's keys match them only in a dense layer's distributed checkpoint.
A weight that is not stored under its own name is therefore looked for under its other one.
"""

import copy
import functools
import re
import string
from collections.abc import Collection, Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

from .._compat import Function
from .._compat import megatron as rows
from .._compat.megatron_stacks import UPCYCLED_STATE
from .._compat.torch import LOAD_STATE
from ._extra_state import is_packed
from ._order import (
    check_order,
    ending_the_loads,
    forget_loads,
    note_load,
    noting_the_state,
    recording_the_order,
)
from ._stacks import stacks_in, stored_parameters, unstacked

# A norm on its own, and inside a linear layer. Each is followed by "weight" or "bias".
_NORMS = [
    ("input_layernorm.", "self_attention.linear_qkv.layer_norm_"),
    ("input_layernorm.", "self_attention.linear_qkv_down_proj.layer_norm_"),
    ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    ("self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"),
    ("self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"),
    ("input_layernorm.", "self_attention.in_proj.layer_norm_"),  # of a gated delta net
    ("norm.", "mixer.in_proj.layer_norm_"),  # of a Mamba layer
]
_EXPERTS = r"(linear_fc[12]\.(?:weight|bias))"
# A pattern of names, and the other name of each.
_SYNONYMS = [
    (re.compile(rf"(?<![^.]){re.escape(name)}(weight|bias)$"), rf"{other}\1")
    for pair in _NORMS
    for name, other in (pair, pair[::-1])
] + [
    (re.compile(rf"\.local_experts\.(\d+)\.{_EXPERTS}$"), r".\2\1"),
    (re.compile(rf"\.{_EXPERTS}(\d+)$"), r".local_experts.\2.\1"),
]

# Transformer Engine saves an `_extra_state` for each of its modules. These hold nothing that we use.
_SPARE_STATE = re.compile(r"(norm|core_attention|latent_proj)\._extra_state$")


def _stored_name(name: str, stored: Collection[str]) -> str:
    if name not in stored:
        for pattern, replacement in _SYNONYMS:
            if (other := pattern.sub(replacement, name)) in stored:
                return other
    return name


def _also_by_other_keys(load: Function) -> Function:
    load_metadata, nested_values, map_values = rows.CHECKPOINT_TOOLS.get_all()

    @functools.wraps(load)
    def wrapper(sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
        stored = list(load_metadata(str(checkpoint_dir)).values())
        wanted = [shard for shard in nested_values(sharded_state_dict) if isinstance(shard, ShardedBase)]
        check_order(load, checkpoint_dir, wanted, stored)
        keys = {shard.key for shard in stored}

        def as_stored(shard: Any) -> Any:
            if not isinstance(shard, ShardedBase) or shard.key in keys:
                return shard
            if _SPARE_STATE.search(shard.key) or is_packed(shard.data):
                return LocalNonpersistentObject(None)
            shard = copy.copy(shard)
            shard.key = _stored_name(shard.key, keys)
            return shard

        return load(map_values(as_stored, sharded_state_dict), checkpoint_dir, *args, **kwargs)

    return wrapper


def _not_missing_spare_states(compare: Function) -> Function:
    @functools.wraps(compare)
    def wrapper(*args: Any, **kwargs: Any) -> tuple[set[str], set[str]]:
        not_asked_for, not_stored = compare(*args, **kwargs)
        return {key for key in not_asked_for if not _SPARE_STATE.search(key)}, not_stored

    return wrapper


def _held_otherwise(stacks: dict[str, torch.Tensor], state: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Those that are single here and not in the state dict, or the other way. A distributed checkpoint gives
    each stack whole, but never with an `_extra_state` beside it."""
    for name, stack in stacks.items():
        is_single = not unstacked([stack])[0].is_part
        if f"{name.rpartition('.')[0]}._extra_state" in state and (name in state) != is_single:
            yield stack


def _split_down_projection(own: dict[str, torch.Tensor], state: dict[str, Any], prefix: str) -> None:
    """That of `mla_down_proj_fusion`. Megatron's layer does the reverse."""
    q, kv, joined = (f"{prefix}self_attention.linear_{part}_down_proj." for part in ("q", "kv", "qkv"))
    if f"{q}weight" in own and f"{joined}weight" in state:
        state.pop(f"{joined}_extra_state", None)
        parts = state.pop(f"{joined}weight").tensor_split([len(own[f"{q}weight"])])
        state[f"{q}weight"], state[f"{kv}weight"] = parts


def _also_by_other_names(load: Function) -> Function:
    """For `load_state_dict`, which hands a module its own copy of its part of the state."""

    @functools.wraps(load)
    def wrapper(
        layer: torch.nn.Module, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        pieces = stored_parameters(layer, prefix[:-1], by_expert=True)
        own = {name: piece.parameter for name, piece in pieces.items()}
        stacks = stacks_in(layer, prefix)
        others = {name: other for name in own if (other := _stored_name(name, state)) != name}
        forget_loads((weight for name, weight in (own | stacks).items() if name in state), "renamed weight")
        note_load([*map(own.__getitem__, others), *_held_otherwise(stacks, state)], "renamed weight")
        for name, other in others.items():
            state[name] = state.pop(other)
            its_state = f"{other.rpartition('.')[0]}._extra_state"
            if ".local_experts." in name or _SPARE_STATE.search(its_state):
                state.pop(its_state, None)
            if ".local_experts." in name:
                state[f"{name.rpartition('.')[0]}._extra_state"] = None
        _split_down_projection(own, state, prefix)
        load(layer, state, prefix, *args, **kwargs)

    return wrapper


def _upcycling_to_own_names(convert: Function) -> Function:
    """It adds the dense weights under `SequentialMLP`'s names to the model's own state dict."""

    @functools.wraps(convert)
    def wrapper(moe_model: torch.nn.Module, dense_model: torch.nn.Module) -> Any:
        state = convert(moe_model, dense_model)
        given = {name for name in state if ".local_experts." in name}
        for name in stored_parameters(moe_model, by_expert=True):
            if (other := _stored_name(name, given)) != name:
                state[name] = state.pop(other)
                state.pop(name.rstrip(string.digits), None)  # a single stack
        return state

    return wrapper


class DropsEnginesState(torch.nn.Module):
    """For a module that saves no `_extra_state`, where Transformer Engine's does."""

    @LOAD_STATE.override
    def _load(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)
        LOAD_STATE.of(super())(state_dict, prefix, *args, **kwargs)


def read_engines_checkpoints() -> None:
    rows.LOAD_CHECKPOINT.wrap(_also_by_other_keys)
    rows.OPTIMIZERS_SHARDS.wrap(recording_the_order)
    rows.LOAD_OPTIMIZER.wrap(noting_the_state)
    rows.END_OF_LOADING.wrap(ending_the_loads)
    rows.UNCHECKED_RESUME.replace(rows.LOAD_CHECKPOINT.refuse)
    rows.SPARE_STATES.wrap(_not_missing_spare_states)
    rows.LOAD_LAYER.wrap(_also_by_other_names)
    rows.LOAD_MAMBA_LAYER.wrap(_also_by_other_names)
    UPCYCLED_STATE.wrap(_upcycling_to_own_names)
