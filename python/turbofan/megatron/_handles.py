"""How an operator finds what belongs to a weight and lasts from one pass to another.

It is given the handle's number, in a tensor on the CPU. Compilers, checkpoints and offloading may save and
copy that freely, and layers of one shape still share a graph. The real kernel then asks Python.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "turbofan_handle"
_numbers = itertools.count()
_handles: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()


class Handle:
    """A weight holds it, so it holds the weight weakly."""

    is_in_ddp = False  # so a hook takes the weight's gradient, and heeds the marks on it
    ddp_config: Any = None  # of a vector whose backward may add to its main_grad
    may_be_kept = False
    signal_was_captured = False

    def __init__(self, weight: Tensor) -> None:
        number = next(_numbers)
        with torch.inference_mode(False):
            self.number = torch.tensor(number, device="cpu")
        self.weight = weakref.ref(weight)
        self.pinned: dict[tuple[int, ...], tuple[Tensor | None, ...]] = {}  # its copies in graphs, by layout
        _handles[number] = self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the weight starts with none."""
        return type(None), ()


def find_handle(weight: Tensor) -> Handle | None:
    """This one can be traced."""
    return getattr(weight, _ATTRIBUTE, None)


def make_handle(weight: Tensor) -> Handle:
    handle = find_handle(weight)
    if handle is None or handle.weight() is not weight:
        handle = vars(weight)[_ATTRIBUTE] = Handle(weight)
    return handle


def answers(name: str) -> Callable[[Callable[..., Any]], None]:
    """Makes a function the kernel of an operator that begins with a number. It gets the handle instead."""

    def register(function: Callable[..., Any]) -> None:
        def kernel(number: Tensor, *args: object) -> Any:
            return function(_handles.get(int(number)), *args)

        torch.library.impl(f"turbofan::{name}", "CompositeImplicitAutograd", kernel)

    return register
