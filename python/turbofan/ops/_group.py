"""Process groups as the operators take them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ._dispatch import operator


def group_arguments(name: str, group: ProcessGroup | None) -> tuple[str, int, int]:
    """`(group_name, rank, world_size)` of the argument called `name`. None is this process alone."""
    if group is None:
        return "", 0, 1
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"{name} is a {type(group).__name__}; it must be a process group that this process is in"
        )
    return group.group_name, group.rank(), group.size()


def communicating_operator(name: str) -> Callable[..., Any]:
    """An operator that compilers must run even if its results are empty or unused, or other ranks hang."""
    return torch.fx.node.has_side_effect(operator(name))
