"""Tells whether a fusion may do a module's work without calling it: only if no other code could notice."""

from collections.abc import Mapping
from typing import NamedTuple

from megatron.core.distributed import DistributedDataParallel
from torch.nn import Module

from .._compat.torch import GLOBAL_HOOKS, may_be_hooked

# With overlap_param_gather, its hook on each module waits for that module's weights. Fusions wait themselves.
_WEIGHT_GATHERER = DistributedDataParallel.__module__
_has_global_hooks = GLOBAL_HOOKS.get(lambda: True)


class _Known(NamedTuple):
    steps: tuple[str, ...]
    methods: tuple[tuple[type, str, object], ...]  # as they were at import, in the class and in its bases


_known: dict[type, _Known] = {}


def know(kind: type[Module], *steps: str) -> None:
    """Declares that fusions know what `kind`'s forward does, and the methods `steps`, which that calls."""
    steps = tuple(name for name in steps if hasattr(kind, name))
    methods = tuple(
        (owner, name, None if _is_a_patch(method) else method)
        for owner in kind.__mro__
        for name in ("forward", *steps)
        if (method := getattr(owner, name, None)) not in (None, Module.forward)
    )
    _known[kind] = _Known(steps, methods)


def _is_a_patch(method: object) -> bool:
    """One that came before us. Its `__module__` may be borrowed from what it wraps."""
    return not getattr(method, "__globals__", {}).get("__name__", "").startswith(("megatron.", "turbofan."))


def is_unpatched(module: Module, kind: type[Module]) -> bool:
    """For `kind`'s own forward: whether the methods that it would pass over are still the known ones."""
    steps, methods = _known[kind]
    for owner, name, method in methods:
        if getattr(owner, name) is not method:
            return False
    return all(
        name not in vars(module) and getattr(type(module), name) is getattr(kind, name) for name in steps
    )


def is_plain(module: Module, kind: type[Module]) -> bool:
    """Whether it is a `kind` whose call runs known code, and whose tensors no hook sees, such as FSDP's."""
    return (
        isinstance(module, kind)
        and type(module) in _known
        and "forward" not in vars(module)
        and is_unpatched(module, type(module))
        and not may_be_hooked(module, _WEIGHT_GATHERER)
        and not _has_global_hooks()
    )


def is_unhooked(module: Module) -> bool:
    """Whether no hook sees its tensors, nor those of any module in it."""
    return not (
        _has_global_hooks() or any(may_be_hooked(part, _WEIGHT_GATHERER) for part in module.modules())
    )


def is_training_call(args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    """Whether a layer or its attention gets nothing for inference, cross attention or a later feature."""
    return len(args) <= 2 and all(value is None or name in _OF_TRAINING for name, value in kwargs.items())


_OF_TRAINING = (
    *("hidden_states", "attention_mask", "rotary_pos_emb"),
    *("attention_bias", "packed_seq_params", "padding_mask"),
)
