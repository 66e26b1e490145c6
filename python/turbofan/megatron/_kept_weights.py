"""Keeps quantised weights from Megatron's signal of a first microbatch until the gradients are finished, or
an optimizer steps.

A kept copy has the bits of a new one, so dropping it is always safe. A CUDA graph keeps weights if it has
captured the signal too. A layer's graph reads pinned copies, which are renewed in place before a replay. Any
other graph quantises in each replay.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._compat import Function
from .._compat.megatron import may_be_sharded
from .._compat.megatron_linear import FINISHED_GRADIENTS, FIRST_MICROBATCH, GATHERED_PARAMETERS
from .._compat.torch import VERSION
from ..ops._dispatch import overload
from ._handles import Handle, answers, find_handle, make_handle

Copies = tuple[Tensor | None, ...]  # each one's data and scales, and the amax
_NONE: Copies = (None,) * 5
_quantize, _quantize_stack = overload("_quantize_operand"), overload("_quantize_stack")

# The weights that have had the signal. For each layout: where and what the weight was, and its copies.
_store: "weakref.WeakKeyDictionary[Handle, dict[tuple[int, ...], tuple[object, Copies]]]"
_store = weakref.WeakKeyDictionary()
_is_pinning = False
_wait_for = GATHERED_PARAMETERS.get(lambda parameters: None)


class KeepsWeight(torch.nn.Module):
    """A layer that heeds the signal."""

    config: Any
    weight: torch.nn.Parameter | None

    def _start_step(self) -> None:
        weight = self.weight
        is_whole = type(weight) is torch.nn.Parameter and not may_be_sharded(weight)
        is_wanted = self.training and not getattr(self.config, "disable_parameter_transpose_cache", False)
        if weight is not None and is_whole and is_wanted and not VERSION.missing:
            _watch_optimizers()
            handle = make_handle(weight)
            handle.may_be_kept, handle.signal_was_captured = True, _is_captured(weight)
            _store[handle] = {}

    def _keeper_of(self, weight: Tensor) -> Tensor | None:
        """The handle, from the first signal on: a recompute after the step saves what its forward did."""
        handle = find_handle(weight)
        return handle.number if handle is not None and handle.may_be_kept and self.training else None


def _is_captured(t: Tensor) -> bool:
    return t.is_cuda and torch.cuda.is_current_stream_capturing()


def _quantized(weight: Tensor, layout: Sequence[int]) -> Copies:
    weight = weight.detach()
    return _quantize_stack(weight, layout) if weight.dim() == 3 else _quantize(weight, layout, None, None)  # type: ignore[no-any-return]


def _stamp_of(weight: Tensor) -> object:
    return weight.data_ptr(), VERSION.of(weight)


@answers("_kept_weight")
def _copies_of(handle: Handle | None, given: Tensor, layout: Sequence[int], may_keep: bool) -> Copies:
    """`given` may be a copy of the weight, such as autocast's."""
    weight, key = None if handle is None else handle.weight(), tuple(layout)
    if handle is None or weight is None or given.data_ptr() != weight.data_ptr():
        return _NONE
    if _is_pinning:
        if key not in handle.pinned and not _is_captured(given):
            handle.pinned[key] = _quantized(given, layout)
        return handle.pinned.get(key, _NONE)
    if handle not in _store or _is_captured(given) != handle.signal_was_captured:
        return _NONE
    kept, stamp = _store[handle], _stamp_of(weight)
    if key not in kept or kept[key][0] != stamp:
        if not may_keep:
            return _NONE
        kept[key] = stamp, _quantized(given, layout)
    return kept[key][1]


@contextmanager
def pinning() -> Iterator[None]:
    """Graphs that are warmed up and captured inside read copies that `renew_pinned` must keep fresh."""
    global _is_pinning
    _is_pinning = True
    try:
        yield
    finally:
        _is_pinning = False


def renew_pinned(module: torch.nn.Module) -> None:
    """Once in a step that has had the signal, and else in each call."""
    for layer in _keepers_in(module):
        weight: Any = layer.weight
        if (handle := find_handle(weight)) is None:
            continue
        kept = _store.get(handle, {})
        for key, copies in handle.pinned.items():
            if key in kept and kept[key][0] == _stamp_of(weight) and kept[key][1] is copies:
                continue
            _wait_for([weight])
            for pinned, new in zip(copies, _quantized(weight, key), strict=True):
                if pinned is not None and new is not None:
                    pinned.copy_(new)
            kept[key] = _stamp_of(weight), copies


def _keepers_in(module: torch.nn.Module) -> list[KeepsWeight]:
    if "weight_keepers" not in vars(module):
        vars(module)["weight_keepers"] = [part for part in module.modules() if isinstance(part, KeepsWeight)]
    return vars(module)["weight_keepers"]  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _drop_all(*_: object) -> None:
    """Of every model, since an optimizer may hold copies of the weights."""
    _store.clear()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_drop_all)


def _signalling_our_layers(signal: Function) -> Function:
    """Megatron's own signal needs `config.fp8`, which a provider's recipe leaves unset."""

    @functools.wraps(signal)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        for layer in _keepers_in(self):
            layer._start_step()
        return signal(self, *args, **kwargs)

    return wrapper


def _dropping_first(finish: Function) -> Function:
    @functools.wraps(finish)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _drop_all()
        return finish(*args, **kwargs)

    return wrapper


FINISHED_GRADIENTS.wrap(_dropping_first)
FIRST_MICROBATCH.wrap(_signalling_our_layers)
