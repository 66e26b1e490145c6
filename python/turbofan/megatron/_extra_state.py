"""The `_extra_state` of modules that stand in for Transformer Engine's, in a form that it loads.

It asks for one in each norm, attention and linear layer, and takes any that is not empty for a pickle. So
an amax history follows a pickled None, where unpickling stops. That library then starts its own afresh.
"""

import pickle
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

# Megatron's --ckpt-drop-redundant-extra-state keeps what has the last word. The floats start aligned.
_HEADER = pickle.dumps(None, protocol=2) + b"Turbofan's amax_history_fwd:"


def packed(history: Tensor | None) -> Tensor:
    if history is None:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    header = torch.tensor(list(_HEADER), dtype=torch.uint8, device="cpu")
    return torch.cat([header, history.flatten().view(torch.uint8)])


def is_packed(state: object) -> bool:
    is_bytes = isinstance(state, Tensor) and state.dtype == torch.uint8 and not state.is_meta
    return is_bytes and bytes(state[: len(_HEADER)].tolist()) == _HEADER  # type: ignore[index]


def unpacked(state: Any) -> Any:
    """The history's three rows, or those of several layers in turn. Any other state is left as it is."""
    return state[len(_HEADER) :].clone().view(torch.float32).view(3, -1) if is_packed(state) else state


class SavesEnginesState(Module):
    """Goes ahead of a module that has no state of its own."""

    def get_extra_state(self) -> Tensor:
        return packed(None)


def stand_in_for_engines(layer: Any, is_quantized: bool) -> None:
    """For a linear layer. `is_quantized` says whether that library would run it in FP8."""
    layer.engine_quantizes = is_quantized
    layer.register_state_dict_post_hook(_pack_state)


def _pack_state(_: Module, state: dict[str, Any], prefix: str, __: object) -> None:
    state[f"{prefix}_extra_state"] = packed(state.get(f"{prefix}_extra_state"))


def stands_in_for_engines(model: Module) -> bool:
    return any(getattr(module, "engine_quantizes", None) is not None for module in model.modules())
