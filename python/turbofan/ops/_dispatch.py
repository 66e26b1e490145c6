"""Loads the native operators and calls them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _binding

Result = TypeVar("Result")

library = _binding.load()


def operator(name: str) -> Callable[..., Any]:
    overload: Callable[..., Any] = getattr(torch.ops.turbofan, name).default
    return overload


def call(op: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """Calls `op`. torch reports an argument of the wrong type as a RuntimeError; here it is a TypeError."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if reason.startswith("turbofan::") and "Expected a value of type" in reason:
            raise TypeError(reason) from None
        raise


def number(name: str, value: float | None) -> float | None:
    """torch would read a tensor's value here, with a host sync, and drop its gradient."""
    if isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a tensor; it must be a number, and gets no gradient")
    return value
