"""Stores experts that have their own layers as Transformer Engine's grouped layers would store them."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ._extra_state import is_packed, packed, unpacked

LAYERS = ("linear_fc1", "linear_fc2")


def grouped_name(name: str) -> str:
    """`linear_fc1.weight3` for `local_experts.3.linear_fc1.weight`, after any prefix."""
    return re.sub(r"local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias))$", r"\2\1", name)


class StoredAsGrouped(Module):
    """Goes ahead of `SequentialMLP`. Every first layer comes before any second one."""

    num_local_experts: int

    def _store_as_grouped(self) -> None:
        self.register_state_dict_post_hook(_save_as_grouped)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_load_from_grouped)  # type: ignore[no-untyped-call]

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Module]]:
        """The parameters come in this order too."""
        modules = super().named_modules(*args, **kwargs)
        return iter(sorted(modules, key=lambda pair: LAYERS[1] in pair[0]))

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        entries = super().sharded_state_dict(*args, **kwargs)  # type: ignore[misc]
        return {grouped_name(name): entry for name, entry in entries.items()}


def _states_of(experts: StoredAsGrouped, prefix: str, layer: str) -> list[str]:
    return [f"{prefix}local_experts.{e}.{layer}._extra_state" for e in range(experts.num_local_experts)]


def _save_as_grouped(experts: StoredAsGrouped, state: dict[str, Any], prefix: str, _: object) -> None:
    for layer in LAYERS:
        for name, _ in experts.named_parameters(prefix[:-1]):
            if name.split(".")[-2] == layer:
                state[grouped_name(name)] = state.pop(name)
        own = [state.pop(name) for name in _states_of(experts, prefix, layer)]
        histories = torch.stack([unpacked(each) for each in own]) if all(map(is_packed, own)) else None
        state[f"{prefix}{layer}._extra_state"] = packed(histories)


def _load_from_grouped(experts: StoredAsGrouped, state: dict[str, Any], prefix: str, *rest: object) -> None:
    """A distributed checkpoint gives each expert's history by itself."""
    for name, _ in experts.named_parameters(prefix[:-1]):
        if grouped_name(name) in state:
            state[name] = state.pop(grouped_name(name))
    for layer in LAYERS:
        if is_packed(histories := state.pop(f"{prefix}{layer}._extra_state", None)):
            each = unpacked(histories).view(experts.num_local_experts, 3, -1)
            state.update(zip(_states_of(experts, prefix, layer), each, strict=True))
