"""Megatron's side of adding a weight's gradient to its `main_grad` inside our backward.

DistributedDataParallel's hook wants a gradient all the same. It ignores that of a weight that is marked
`grad_added_to_main_grad`, unless the weight is also marked `zero_out_wgrad`, as a tied one is.
"""

import functools
from typing import Any

import torch
from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import Tensor

from .._compat import Function
from .._compat.megatron import may_be_sharded
from .._compat.megatron_linear import ADDED_MARKS, GRADIENT_BUFFERS
from ._handles import Handle, answers, find_handle, make_handle

_MARKS_ARE_HEEDED = not ADDED_MARKS.missing


def _has_main_grad(weight: Tensor) -> bool:
    """Megatron's FSDP allocates it only in the backward."""
    return _MARKS_ARE_HEEDED and not may_be_sharded(weight) and getattr(weight, "main_grad", None) is not None


def main_grad_handle(weight: Tensor) -> Tensor | None:
    """For the backward to add to the weight's main_grad, or None if it should return the gradient."""
    if not (weight.requires_grad and torch.is_grad_enabled() and _has_main_grad(weight)):
        return None
    handle = find_handle(weight) if torch.compiler.is_compiling() else make_handle(weight)
    if handle is None:
        leave_to_the_hook(weight)
        return None
    return handle.number


def leave_to_the_hook(weight: Tensor) -> None:
    """Has the hook add a returned gradient even if another pass of the step adds its own."""
    if _has_main_grad(weight):
        weight.zero_out_wgrad = True  # type: ignore[attr-defined]


@answers("_claim_main_grad")
def _claim(handle: Handle | None) -> tuple[Tensor, Tensor, bool, bool]:
    """In the backward, since Megatron may clear the mark and move the buffer after the forward."""
    weight: Any = handle and handle.weight()
    if handle is None or getattr(weight, "main_grad", None) is None:
        raise RuntimeError("the weight had a main_grad in the forward pass, and has none in the backward")
    weight.grad_added_to_main_grad = True
    return weight.main_grad, weight, handle.is_in_ddp, getattr(weight, "zero_out_wgrad", False)


def _find(vector: Tensor) -> tuple[Tensor | None, bool]:
    """For a norm's backward: the main_grad to add to, and whether the hook insists on a gradient."""
    handle = find_handle(vector)
    if handle is None or handle.ddp_config is None or handle.weight() is not vector:
        return None, False
    return getattr(vector, "main_grad", None), handle.ddp_config.overlap_grad_reduce


torch.library.impl("turbofan::_find_main_grad", "CompositeImplicitAutograd", _find)


def _giving_out_handles(init: Function) -> Function:
    """A compiled forward cannot make one."""

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        for weight in self.parameters():
            if weight.dim() > 1 and _has_main_grad(weight):
                make_handle(weight).is_in_ddp = True
            elif _has_main_grad(weight):
                is_fused = self.config.gradient_accumulation_fusion
                make_handle(weight).ddp_config = self.ddp_config if is_fused else None
        for module in self.modules():
            # It returns its gradient, and Megatron does not mark the tied copy of a later pipeline stage.
            if isinstance(module, VocabParallelEmbedding) and module.deterministic_mode:
                leave_to_the_hook(module.weight)

    return wrapper


GRADIENT_BUFFERS.wrap(_giving_out_handles)
