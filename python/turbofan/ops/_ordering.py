"""Makes compilers run the operators that communicate, and in the same order on every rank."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._compat.torch import LOWERINGS, keep_if_unused
from ._dispatch import operator, overload
from ._recomputation import run_once

_yet_to_order: list[Any] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keep_in_order() -> None:
    """Makes Inductor treat the operators as collectives, whose order it keeps.

    It orders other operators by their sizes, which differ between ranks. Its lowerings are slow to import,
    so this waits until a call is traced.
    """
    LOWERINGS.require()
    collective, boxed, make_fallback, as_traced, lowerings = LOWERINGS.get_all()

    def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
        results = collective(op, *args, **kwargs)
        return [None if result is None else boxed(result) for result in results]

    while _yet_to_order:
        op = _yet_to_order.pop()
        make_fallback(op, as_traced, warn=False)
        lowerings[op] = functools.partial(lower, op)


def keep_order_if_compiling() -> None:
    if torch.compiler.is_compiling():
        _keep_in_order()


def communicating_operator(name: str) -> Callable[..., Any]:
    """An operator that compilers must run even if its results are empty or unused, or other ranks hang.

    Nor may they repeat it to save memory, since each rank decides that alone.
    """
    op = overload(name)
    keep_if_unused(op)
    run_once(name, unless_checkpointed=True)
    if name.startswith("_"):  # the public ones are taken apart into these
        _yet_to_order.append(op)
    return operator(name)
