"""Memory that the GPUs of a group can all write to."""

__all__ = ["enable_peer_memory"]

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._compat.torch import SYMMETRIC_MEMORY
from .._checks import check_real, number
from .._dispatch import call, operator
from .._group import Group, find_gpu_group, has_peer_memory

_buffer_bytes = operator("_peer_buffer_bytes")
_attach = operator("_attach_peer_memory")
_detach = operator("_detach_peer_memory")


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
    size = call(_buffer_bytes, number("max_bytes", max_bytes))
    check_real("timeout", timeout)
    if not 0 < timeout <= 1e9:
        raise ValueError(f"timeout is {timeout}; it must be above 0 and at most 1e9 seconds")
    found = find_gpu_group(group)
    if not torch.cuda.is_available():
        raise RuntimeError("peer memory needs GPUs; without it the process group's own collectives run")
    if found is None or found.size() == 1:
        return PeerMemory(None)
    SYMMETRIC_MEMORY.require()
    if has_peer_memory(found.group_name):
        raise ValueError("group has peer memory already; close that first")

    device = torch.device("cuda", torch.cuda.current_device())
    own_sms = torch.cuda.get_device_properties(device).multi_processor_count
    limits, sms = _from_all_ranks([max_bytes, own_sms], found, device)
    if len(set(limits)) > 1:
        raise ValueError(f"max_bytes is {limits}, by rank; it must be the same on all")

    # Not from torch's pool of symmetric memory, which would keep the buffer after `close`.
    allocate, rendezvous = SYMMETRIC_MEMORY.get_all()
    own = allocate((size,), (1,), torch.uint8, device).zero_()
    mapping = rendezvous(own, found.group_name)
    buffers = [mapping.get_buffer(rank, (size,), torch.uint8) for rank in range(found.size())]
    buffers[found.rank()] = own
    _from_all_ranks([0], found, device)  # no rank may write to a buffer that is yet to be zeroed
    _attach(buffers, found.group_name, max_bytes, min(sms), timeout)
    return PeerMemory(own)
