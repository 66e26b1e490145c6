"""What the patches of Megatron share."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from megatron.core import package_info

RELEASE = (package_info.MAJOR, package_info.MINOR)

Function = Callable[..., Any]


def wrap_everywhere(function: Function, wrap: Callable[[Function], Function]) -> None:
    """Puts `wrap(function)` in its place, also in the modules that have already imported it by name."""
    wrapper = wrap(function)
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({name: wrapper for name, value in list(names.items()) if value is function})


def classes_in(spec: object) -> Iterator[type]:
    """Every class that a spec names, at any depth."""
    parts: list[object] = []
    if isinstance(spec, type):
        yield spec
    elif isinstance(spec, partial):
        parts = [spec.func, *spec.keywords.values()]
    elif isinstance(spec, list):
        parts = spec
    elif dataclasses.is_dataclass(spec):
        parts = list(vars(spec).values())
    for part in parts:
        yield from classes_in(part)
