"""Where a module keeps delayed scaling's amaxes, and how they learn that an optimiser has stepped.

The operator reads and moves them: turbofan.h has the layout and the rules.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._compat.torch import CONVERT, FOREACH_ZERO
from ..._tracing import in_backward, is_exporting

LOG_BYTES = 14424  # TFAN_AMAX_LOG_BYTES

_layers: "weakref.WeakSet[KeepsAmaxes]" = weakref.WeakSet()
# A CUDA graph that has captured an optimiser's step writes to these in every replay.
_captured: list[Tensor] = []
_zero_all = FOREACH_ZERO.get(lambda tensors: [t.zero_() for t in tensors])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end_steps(*_: object) -> None:
    """Of every layer, since an optimiser may hold copies of the weights, or leave some out."""
    if in_backward():  # an optimiser for each parameter, run inside the backward
        return
    marks = defaultdict(list)
    with torch.inference_mode():
        for layer in list(_layers):
            history = layer.amax_history
            if type(history) is Tensor and not history.is_meta:
                # Through .data, or a compiled backward that is still to come would refuse the history.
                marks[history.device].append(history.data[2, 0])
        for device, on_device in marks.items():
            _zero_all(on_device)
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                _captured.extend(on_device)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_end_steps)


class KeepsAmaxes(torch.nn.Module):
    """Goes ahead of a layer's other base classes."""

    amax_history: Tensor | None
    amax_log: Tensor | None
    weight: torch.nn.Parameter | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._make_room_for_history(False)

    def _make_room_for_history(self, persistent: bool) -> None:
        self.register_buffer("amax_history", None, persistent=persistent)
        self.amax_log = None  # no buffer, which DistributedDataParallel would replace by rank 0's

    def _start_history(self, length: int, device: torch.device | int) -> None:
        self.amax_history = torch.zeros(3, 1 + length, dtype=torch.float32, device=device)
        self.amax_log = torch.zeros(LOG_BYTES, dtype=torch.uint8, device=device)
        self._watch_steps()

    def _watch_steps(self) -> None:
        CONVERT.require()
        _watch_optimizers()
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self.amax_history is not None:
            self._watch_steps()

    def _history_for(self, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The history and its log, or None for both where no training step would move them."""
        if self.amax_log is None or not (self.training and weight.requires_grad) or is_exporting():
            return None, None
        if self.amax_log.device != weight.device:
            if weight.is_meta:
                return None, None
            self._move_history(weight.device)
        return self.amax_history, self.amax_log

    def _move_history(self, device: torch.device) -> None:
        """Loaders and FSDP place a layer's tensors one by one, and may pass these over."""
        for name in ("amax_history", "amax_log"):
            t = getattr(self, name)
            if t is not None and t.device != device:
                setattr(self, name, torch.zeros_like(t, device=device) if t.is_meta else t.to(device))

    @CONVERT.override
    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KeepsAmaxes":
        """The history follows the layer to a device, but not to a dtype or to uninitialised memory."""
        before = self.amax_history
        CONVERT.of(super())(fn, recurse)
        if self.amax_history is not None:
            device, self.amax_history = self.amax_history.device, before
            self._move_history(device)
        return self

    def _restore_history(self, state: object) -> None:
        """Any other layer's state starts the history afresh, since it came with other weights."""
        if self.amax_history is None or self.amax_log is None:
            return
        state = state.clone() if isinstance(state, Tensor) else None  # it may be the history itself
        self.amax_history.zero_()
        self.amax_log.zero_()
        if self.weight is not None and not self.weight.is_meta:  # assign=True may have moved it
            self._move_history(self.weight.device)
        if state is None or state.is_meta:
            return
        if state.dtype == torch.float32 and state.shape[:-1] == (3,):
            length = min(state.shape[1], self.amax_history.shape[1])
            self.amax_history[:, :length] = state[:, :length]


class AmaxHistory(KeepsAmaxes):
    """The history is saved as the layer's `_extra_state`."""

    def get_extra_state(self) -> Tensor | None:
        history = self.amax_history
        if history is None:
            return None
        return torch.zeros_like(history, device="cpu") if history.is_meta else history.to("cpu", copy=True)

    def set_extra_state(self, state: object) -> None:
        self._restore_history(state)
