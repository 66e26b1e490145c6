"""Checks of arguments that torch would convert silently, or that a module keeps for later."""

import reprlib
from collections.abc import Sequence
from numbers import Integral, Real
from operator import index
from typing import Any

import torch


def wrong_type(name: str, value: object, allowed: str) -> TypeError:
    shown = "a tensor" if isinstance(value, torch.Tensor) else reprlib.repr(value)
    return TypeError(f"{name} is {shown}; it must be {allowed}")


def number(name: str, value: float | None) -> float | None:
    """torch would take a misplaced flag for 1, and read a tensor with a host sync and drop its gradient."""
    if isinstance(value, (bool, torch.Tensor)):
        raise wrong_type(name, value, "a number")
    return value


def window(pair: Any) -> tuple[int, int]:
    """Any two integers: FlashAttention's callers also pass a list, an array or a tensor."""
    if type(pair) is tuple and len(pair) == 2 and type(pair[0]) is type(pair[1]) is int:
        return pair
    try:
        sides = [index(side) for side in (pair.tolist() if isinstance(pair, torch.Tensor) else pair[:])]
    except TypeError:
        raise wrong_type("window_size", pair, "a pair of ints") from None
    if len(sides) != 2:
        raise ValueError(f"window_size is {sides}; it must be (left, right)")
    return sides[0], sides[1]


def optional_dtype(value: torch.dtype | None) -> torch.dtype | None:
    """torch would take an int for the dtype with that code."""
    if value is not None and not isinstance(value, torch.dtype):
        raise wrong_type("dtype", value, "a torch.dtype or None")
    return value


def check_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def check_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
        raise wrong_type(name, value, "an int")


def check_size(name: str, value: Any) -> None:
    check_int(name, value)
    if value < 0:
        raise ValueError(f"{name} is {value}; it must not be negative")


def check_real(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong_type(name, value, "a number")


def check_eps(name: str, value: float) -> None:
    check_real(name, value)
    torch.ops.turbofan._check_eps(name, float(value))
