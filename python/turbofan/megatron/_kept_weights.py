"""Keeps quantised weights from Megatron's signal of a first microbatch until the gradients are finished, or
an optimizer steps.

A kept copy has the bits of a new one, so dropping it is always safe. A CUDA graph neither fills nor reads the
store: each replay quantises anew.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._compat import Function
from .._compat.megatron import may_be_sharded
from .._compat.megatron_linear import FINISHED_GRADIENTS, FIRST_MICROBATCH
from .._compat.torch import VERSION
from ..ops._dispatch import overload
from ._handles import Handle, answers, find_handle, make_handle

Copies = tuple[Tensor | None, ...]  # each one's data and scales, and the amax
_NONE: Copies = (None,) * 5
_quantize, _quantize_stack = overload("_quantize_operand"), overload("_quantize_stack")

# The weights that have had the signal. For each layout: where and what the weight was, and its copies.
_store: "weakref.WeakKeyDictionary[Handle, dict[tuple[int, ...], tuple[object, Copies]]]"
_store = weakref.WeakKeyDictionary()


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
            handle.may_be_kept = True
            _store[handle] = {}

    def _keeper_of(self, weight: Tensor) -> Tensor | None:
        """The handle, from the first signal on: a recompute after the step's end saves what its forward did.

        Without it, a forward quantises both copies in one pass, which serves a CUDA graph better.
        """
        handle = find_handle(weight)
        if handle is None or not (handle.may_be_kept and self.training):
            return None
        return handle.number if torch.compiler.is_compiling() or not _is_captured(weight) else None


def _is_captured(t: Tensor) -> bool:
    return t.is_cuda and torch.cuda.is_current_stream_capturing()


@answers("_kept_weight")
def _copies_of(handle: Handle | None, given: Tensor, layout: Sequence[int], may_keep: bool) -> Copies:
    """`given` may be a copy of the weight, such as autocast's."""
    weight = None if handle is None else handle.weight()
    if handle is None or weight is None or handle not in _store or _is_captured(given):
        return _NONE
    if given.data_ptr() != weight.data_ptr():
        return _NONE
    kept, key, stamp = _store[handle], tuple(layout), (weight.data_ptr(), VERSION.of(weight))
    if key not in kept or kept[key][0] != stamp:
        if not may_keep:
            return _NONE
        given = given.detach()
        copies = _quantize_stack(given, layout) if given.dim() == 3 else _quantize(given, layout, None, None)
        kept[key] = stamp, copies
    return kept[key][1]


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
        if "_weight_keepers" not in vars(self):
            self._weight_keepers = [layer for layer in self.modules() if isinstance(layer, KeepsWeight)]
        for layer in self._weight_keepers:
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
