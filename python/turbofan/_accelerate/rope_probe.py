"""Finds out which rotation a model's RoPE function computes, and how its tables repeat their columns.

Most models' tables have a column for each feature, where ours have one for each pair. Their functions are
ours only if a pair's two columns are equal, so the modules that make the tables are probed too.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import ops
from .probing import Twin, agree, have_same_gradients, probing, randn
from .report import Unrecognised

# How a model's table holds ours.
_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "once": lambda table: table,
    "twice": lambda table: torch.cat([table, table], -1),
    "in pairs": lambda table: table.repeat_interleave(2, -1),
}


def our_columns(table: Tensor, layout: str) -> Tensor:
    if layout == "once":
        return table
    return table[..., : table.shape[-1] // 2] if layout == "twice" else table[..., ::2]


def has_layout(table: Tensor, layout: str) -> Tensor:
    """One bool, on the table's device."""
    return (_LAYOUTS[layout](our_columns(table, layout)) == table).all()


class Rotation(NamedTuple):
    layout: str
    interleaved: bool
    keeps_dtype: bool  # of q, when the tables are in fp32


@functools.cache
def rotations_of(function: Callable[..., Any]) -> dict[str, Rotation]:
    """For each layout of tables with which `function(q, k, cos, sin)` is ours. q and k are `[b, h, s, d]`."""
    with probing():
        found = {
            layout: Rotation(layout, interleaved, _keeps_dtype(function, layout))
            for layout in _LAYOUTS
            for interleaved in (False, True)
            if _is_ours(function, layout, interleaved)
        }
    return found


def _result(function: Callable[..., Any], *arguments: Tensor) -> Any:
    try:
        return function(*(t.clone() for t in arguments))
    except Exception:  # the model's own code, on inputs that it was not made for
        return None


def _is_ours(function: Callable[..., Any], layout: str, interleaved: bool) -> bool:
    """At every width of heads that it takes, since it may turn only some of their features."""
    cos, sin = randn(2, 5, 4), randn(2, 5, 4)
    tables = _LAYOUTS[layout](cos), _LAYOUTS[layout](sin)
    scales = torch.tensor([1e-4, 1.0, 1e2, 1e4, 1e8], dtype=torch.float32)[:, None]

    def ours(*heads: Tensor) -> Tensor:
        return ops.rope(torch.cat(heads, 1).transpose(1, 2), cos, sin, interleaved=interleaved).transpose(
            1, 2
        )

    taken = []
    for width in (4, 8, 16, 20, 32):
        q, k = randn(2, 6, 5, width) * scales, randn(2, 3, 5, width) * scales
        if (result := _result(function, q, k, *tables)) is None:
            continue
        if width < 8 or not (isinstance(result, tuple | list) and len(result) == 2):
            return False
        if not (agree(ours(q), result[0]) and agree(ours(k), result[1])):
            return False
        taken.append(width)
    if not taken:
        return False
    heads = randn(2, 6, 5, taken[0]), randn(2, 3, 5, taken[0])
    try:
        return have_same_gradients(
            lambda: ours(*heads), lambda: torch.cat(function(*heads, *tables), 1), heads
        )
    except Unrecognised:
        return False


def _keeps_dtype(function: Callable[..., Any], layout: str) -> bool:
    heads, table = randn(2, 3, 5, 8).bfloat16(), _LAYOUTS[layout](randn(2, 5, 4))
    result = _result(function, heads, heads, table, table)
    return result is not None and all(t.dtype == heads.dtype for t in result)


def makes_tables(module: Module) -> bool:
    """By its form: it has buffers and no weights, and takes an example of the states, and positions."""
    if any(True for _ in module.parameters()) or not any(True for _ in module.buffers(recurse=False)):
        return False
    return list(inspect.signature(type(module).forward).parameters)[2:3] == ["position_ids"]


def layouts_made_by(module: Module) -> set[str]:
    """Those that all its tables have: for positions on one axis or several, and for each type of layer."""
    takes_type = "layer_type" in inspect.signature(type(module).forward).parameters
    types = vars(module).get("layer_types") if takes_type else None
    tables: list[Any] = []
    with probing():
        twin = Twin(module).module
        for shape in ((2, 5), (2, 2, 5), (3, 2, 5), (4, 2, 5)):
            for options in [{"layer_type": name} for name in types] if types else [{}]:
                made = _result(
                    functools.partial(twin.forward, **options), randn(2, 5, 8), torch.randint(9, shape)
                )
                if isinstance(made, tuple) and all(isinstance(table, Tensor) for table in made):
                    tables += made
    if not tables:
        return set()
    if any(table.shape[-1] % 2 for table in tables):
        return {"once"}
    return {layout for layout in _LAYOUTS if all(has_layout(table, layout) for table in tables)}
