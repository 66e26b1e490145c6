"""Process groups as the operators take them, and finding the group that a caller means."""

from collections.abc import Sequence
from operator import index

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.torch import GROUP_RANKS
from ._dispatch import operator
from ._ordering import keep_order_if_compiling

Group = ProcessGroup | Sequence[int]

has_peer_memory = operator("_has_peer_memory")


def group_arguments(name: str, group: ProcessGroup | None) -> tuple[str, int, int]:
    """`(group_name, rank, world_size)` of the argument called `name`. None is this process alone."""
    if group is None:
        return "", 0, 1
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"{name} is a {type(group).__name__}; it must be a process group that this process is in"
        )
    keep_order_if_compiling()
    return group.group_name, group.rank(), group.size()


def _group_of(ranks: Sequence[int], on_gpu: bool) -> ProcessGroup | None:
    """None for this process alone. Making a group would need every process, so it has to exist."""
    own_rank = dist.get_rank() if dist.is_initialized() else 0
    if list(ranks) == [own_rank]:
        return None
    GROUP_RANKS.require()
    members = GROUP_RANKS.get()
    found = [
        group
        for group, places in members.items()
        if list(places) == list(ranks) and isinstance(group, ProcessGroup)
    ]
    if not found:
        raise ValueError(
            f"group is {tuple(ranks)}, but rank {own_rank} is in no process group of those ranks; "
            "make one with torch.distributed.new_group"
        )

    def merits(group: ProcessGroup) -> tuple[bool, bool]:
        backends = dist.get_backend_config(group)
        suits_device = "nccl" in backends if on_gpu else "cpu" in backends
        return on_gpu and has_peer_memory(group.group_name), suits_device

    return found[0] if len(found) == 1 else max(found, key=merits)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_ranks(on_gpu: bool, *ranks: int) -> tuple[str, int, int]:
    return group_arguments("group", _group_of(ranks, on_gpu))


def _as_ranks(group: object) -> list[int]:
    if not isinstance(group, tuple | list) or not all(isinstance(rank, int) for rank in group):
        raise TypeError(
            f"group is {group!r}; it must be a process group that this process is in, or a tuple of ranks"
        )
    return [index(rank) for rank in group]  # a compiler would otherwise treat them as sizes that vary


def name_group(group: Group, x: Tensor) -> tuple[str, int, int]:
    """`(group_name, rank, world_size)`, for a collective on x."""
    if isinstance(group, ProcessGroup):
        return group_arguments("group", group)
    keep_order_if_compiling()
    named: tuple[str, int, int] = _name_ranks(isinstance(x, Tensor) and x.is_cuda, *_as_ranks(group))
    return named


def find_gpu_group(group: Group) -> ProcessGroup | None:
    """None for this process alone."""
    return group if isinstance(group, ProcessGroup) else _group_of(_as_ranks(group), on_gpu=True)
