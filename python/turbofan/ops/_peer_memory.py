"""Memory that the GPUs of a group can all write to, and finding the group that a caller means."""

from collections.abc import Sequence
from operator import index

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ._dispatch import call, operator
from ._group import group_arguments, keep_order_if_compiling

Group = ProcessGroup | Sequence[int]

_buffer_bytes = operator("_peer_buffer_bytes")
_attach = operator("_attach_peer_memory")
_detach = operator("_detach_peer_memory")
_has_peer_memory = operator("_has_peer_memory")


def _group_of(ranks: Sequence[int], on_gpu: bool) -> ProcessGroup | None:
    """None for this process alone. Making a group would need every process, so it has to exist."""
    own_rank = dist.get_rank() if dist.is_initialized() else 0
    if list(ranks) == [own_rank]:
        return None
    members = dist.distributed_c10d._world.pg_group_ranks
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
        return on_gpu and _has_peer_memory(group.group_name), suits_device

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


class PeerMemory:
    """A group's peer memory, which stays in use until `close` is called or a `with` block ends."""

    def __init__(self, buffer: Tensor | None) -> None:
        self._buffer = buffer

    def close(self) -> None:
        """All ranks must close at the same point. Graphs that were captured with the memory are void."""
        if self._buffer is not None:
            _detach(self._buffer)
            torch.cuda.synchronize(self._buffer.device)
            self._buffer = None

    def __enter__(self) -> "PeerMemory":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _from_all_ranks(values: list[int], group: ProcessGroup, device: torch.device) -> list[list[int]]:
    """Also a barrier, for all that each GPU's current stream holds."""
    gathered = torch.empty(group.size() * len(values), dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(gathered, torch.tensor(values, device=device), group)
    return gathered.view(group.size(), -1).T.tolist()


def enable_peer_memory(group: Group, max_bytes: int, *, timeout: float = 600.0) -> PeerMemory:
    """Lets the group's fused collectives run as one kernel, for up to `max_bytes` of all ranks' tokens.

    Every rank calls it, on its current GPU and before any graph is captured. A kernel that has waited
    `timeout` seconds for a rank prints that rank's number and ends with a CUDA error.
    """
    size = call(_buffer_bytes, max_bytes)
    if not 0 < timeout <= 1e9:
        raise ValueError(f"timeout is {timeout}; it must be above 0 and at most 1e9 seconds")
    found = group if isinstance(group, ProcessGroup) else _group_of(_as_ranks(group), on_gpu=True)
    if not torch.cuda.is_available():
        raise RuntimeError("peer memory needs GPUs; without it the process group's own collectives run")
    if found is None or found.size() == 1:
        return PeerMemory(None)
    if _has_peer_memory(found.group_name):
        raise ValueError("group has peer memory already; close that first")

    from torch._C._distributed_c10d import _SymmetricMemory

    device = torch.device("cuda", torch.cuda.current_device())
    own_processors = torch.cuda.get_device_properties(device).multi_processor_count
    limits, processors = _from_all_ranks([max_bytes, own_processors], found, device)
    if len(set(limits)) > 1:
        raise ValueError(f"max_bytes is {limits}, by rank; it must be the same on all")

    # Not from torch's pool of symmetric memory, which would keep the buffer after `close`.
    own = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device).zero_()
    mapping = _SymmetricMemory.rendezvous(own, found.group_name)
    buffers = [mapping.get_buffer(rank, (size,), torch.uint8) for rank in range(found.size())]
    buffers[found.rank()] = own
    _from_all_ranks([0], found, device)  # no rank may write to a buffer that is yet to be zeroed
    _attach(buffers, found.group_name, max_bytes, min(processors), timeout)
    return PeerMemory(own)
