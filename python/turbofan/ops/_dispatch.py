"""Loads the native operators, calls them, and registers what torch's tools ask about them."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.utils.flop_counter import register_flop_formula

from .. import _binding
from .._compat.torch import CACHE_KEY, SCHEMA, eager_unless_sound, refused_argument, schema_arguments
from ._checks import wrong_type

Result = TypeVar("Result")
Count = Any  # an int, or a SymInt
Formula = TypeVar("Formula", bound=Callable[..., Count])

library = _binding.load()

# A cached graph holds the private operators and the backward, but its key names only the public ones.
# torch adds these values to every key, so no graph outlives the binding that it was traced with.
CACHE_KEY.wrap(lambda values: values | {"turbofan": _binding.binding_name(_binding.NATIVE)})

_SCHEMA_TYPES = {
    "Tensor": "a tensor",
    "float": "a number",
    "int": "an int of 64 bits",
    "bool": "True or False",
    "str": "a string",
    "List[int]": "a pair of ints",
}


def overload(name: str) -> Any:
    """The operator as graphs and torch's tables hold it."""
    return getattr(torch.ops.turbofan, name).default


def operator(name: str) -> Callable[..., Any]:
    """The operator, to be called."""
    return eager_unless_sound(overload(name))


def by_name(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """A call's arguments, by their names in the schema."""
    return {argument.name: value for argument, value in zip(schema_arguments(op), args, strict=False)} | {
        **kwargs
    }


def call(op: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """Calls `op`. torch reports an argument of the wrong type as a RuntimeError; here it is a TypeError."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if not SCHEMA.missing and (explained := _wrong_argument(op, args, kwargs, str(error))):
            raise explained from None
        raise


def _wrong_argument(
    op: Any, args: tuple[object, ...], kwargs: dict[str, object], reason: str
) -> TypeError | None:
    """The one that torch refused, or a None that it let through for a tensor and autograd tripped over."""
    types = {argument.name: str(argument.type) for argument in schema_arguments(op)}
    refused = refused_argument("turbofan", reason)
    for name, value in by_name(op, args, kwargs).items():
        if name == refused or (value is None and types.get(name) == "Tensor"):
            optional = re.fullmatch(r"Optional\[(.*)\]", types[name])
            allowed = f"{_SCHEMA_TYPES[optional[1]]}, or None" if optional else _SCHEMA_TYPES[types[name]]
            return wrong_type(name, value, allowed)
    return None


def counts_flops(name: str) -> Callable[[Formula], Formula]:
    """Gives FlopCounterMode a formula that takes the operator's arguments as attributes.

    As in torch's own, only matrix products count. The compiler asks too, on fake tensors with symbolic sizes.
    """
    op = overload(name)

    def register(formula: Formula) -> Formula:
        def count(*args: Any, out_val: Any = None, **kwargs: Any) -> Count:
            return formula(SimpleNamespace(**by_name(op, args, kwargs)))

        register_flop_formula(op.overloadpacket, get_raw=True)(count)
        return formula

    return register


def register_families() -> None:
    """Imports each family's `flops.py` and `dtensor.py`. torch's compiler has imported DTensor already."""
    for part in ["flops", "dtensor"] if torch.distributed.is_available() else ["flops"]:
        for file in sorted(Path(__file__).parent.glob(f"*/{part}.py")):
            importlib.import_module(f".{file.parent.name}.{part}", __package__)
