"""Tells whether Megatron's metrics observe a tensor, also under torch.compile, which reads no ContextVar."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._compat import Function
from .._compat.megatron_layer import OBSERVED_SCOPE
from .._compat.megatron_loss import OBSERVERS

_is_observing = OBSERVERS.get(lambda kind: True)
_SCOPES_ARE_HIDDEN = bool(OBSERVED_SCOPE.missing or OBSERVERS.missing)
_open_scopes = 0


def is_observed(*kinds: str) -> bool:
    if torch.compiler.is_compiling() and not (_open_scopes or _SCOPES_ARE_HIDDEN):
        return False
    return any(_is_observing(kind) for kind in kinds)


def _counted(scope: Function) -> Function:
    @contextmanager
    @functools.wraps(scope)
    def wrapper(*args: Any, **kwargs: Any) -> Iterator[None]:
        global _open_scopes
        _open_scopes += 1
        try:
            with scope(*args, **kwargs):
                yield
        finally:
            _open_scopes -= 1

    return wrapper


OBSERVED_SCOPE.wrap(_counted)
