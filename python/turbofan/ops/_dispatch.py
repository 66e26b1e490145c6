"""Loads the native operators and calls them."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch._inductor.config

from .. import _binding
from ._checks import wrong_type

Result = TypeVar("Result")

library = _binding.load()

# A cached graph holds the private operators and the backward, but its key names only the public ones.
# torch adds these values to every key, so no graph outlives the binding that it was traced with.
torch._inductor.config.unsafe_marked_cacheable_functions |= {
    "turbofan": _binding.binding_name(_binding.NATIVE)
}

_SCHEMA_TYPES = {
    "Tensor": "a tensor",
    "float": "a number",
    "int": "an int of 64 bits",
    "bool": "True or False",
    "str": "a string",
    "List[int]": "a pair of ints",
}


def operator(name: str) -> Callable[..., Any]:
    overload: Callable[..., Any] = getattr(torch.ops.turbofan, name).default
    return overload


def call(op: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """Calls `op`. torch reports an argument of the wrong type as a RuntimeError; here it is a TypeError."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if explained := _wrong_argument(op, args, kwargs, str(error)):
            raise explained from None
        raise


def _wrong_argument(
    op: Any, args: tuple[object, ...], kwargs: dict[str, object], reason: str
) -> TypeError | None:
    """The one that torch refused, or a None that it let through for a tensor and autograd tripped over."""
    types = {argument.name: str(argument.type) for argument in op._schema.arguments}
    refused = re.match(r"turbofan::.* Expected a value of type .* for argument '(\w+)'", reason)
    for name, value in (dict(zip(types, args, strict=False)) | kwargs).items():
        if (refused and refused[1] == name) or (value is None and types.get(name) == "Tensor"):
            optional = re.fullmatch(r"Optional\[(.*)\]", types[name])
            allowed = f"{_SCHEMA_TYPES[optional[1]]}, or None" if optional else _SCHEMA_TYPES[types[name]]
            return wrong_type(name, value, allowed)
    return None
