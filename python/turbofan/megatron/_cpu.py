"""Lets Megatron, which assumes a GPU, run on the CPU."""

import functools
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._compat import Function
from .._compat import megatron as rows
from ._context_parallel import ContextGroup
from ._repairs import without_engines_fp8_state


def allow_cpu(*, force: bool = False) -> AbstractContextManager[object]:
    """Patch the places where Megatron asks for a GPU. Call it before building the model.

    Where there is a GPU it does nothing, unless `force` is set. The patches hold for the whole process from
    the call on; used as `with allow_cpu(): ...`, they are undone at the end of the block.
    """
    undo = ExitStack()
    if torch.cuda.is_available() and not force:
        return undo

    rows.CURRENT_DEVICE.replace(lambda: "cpu", undo)
    # Not torch.cpu's own functions: torch.compile fails if it meets one function under two names.
    rows.CURRENT_STREAM.replace(lambda device=None: torch.cpu.current_stream(), undo)
    rows.SYNCHRONIZE.replace(lambda device=None: None, undo)
    # Random numbers come from torch's CPU generator, which Megatron's recompute saves by itself.
    rows.FORK_GENERATOR.replace(lambda *args, **kwargs: nullcontext(), undo)
    rows.GENERATOR_STATE.replace(lambda *args, **kwargs: None, undo)
    rows.ENGINES_ROUTER_GEMM.replace(None, undo)
    rows.ENGINES_RECOMPUTE.wrap(without_engines_fp8_state, undo)
    rows.ANGLES_OF_RANK.replace(_angles_of_this_rank, undo)
    rows.YARNS_ANGLES_OF_RANK.replace(_angles_of_this_rank, undo)
    rows.CACHED_ANGLES.replace(_uncached_rotary_angles, undo)
    rows.OPTIMIZERS_DEVICE.wrap(_with_the_cpu_for_cuda, undo)
    return undo


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.type and len(args) == 1:  # how the optimizer tells dtypes apart
            return f"torch.cuda.{function(*args).rpartition('.')[2]}"
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


def _with_the_cpu_for_cuda(method: Function) -> Function:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _CpuForCuda():
            return method(*args, **kwargs)

    return wrapper


def _uncached_rotary_angles(
    rotary: Any,
    max_seq_len: int,
    offset: int,
    packed_seq: bool,
    cp_group: torch.distributed.ProcessGroup | None,
) -> tuple[torch.Tensor, float]:
    group = rotary.cp_group if cp_group is None else cp_group
    angles, scale = rows.ANGLES.of(rotary)(max_seq_len, offset)
    if group is not None and group.size() > 1 and not packed_seq:
        angles = _angles_of_this_rank(angles, 0, group)
    return angles, scale


def _angles_of_this_rank(
    pos_emb: torch.Tensor, seq_dim: int, cp_group: torch.distributed.ProcessGroup
) -> torch.Tensor:
    spans = ContextGroup(cp_group, None, "zigzag").spans(pos_emb.shape[seq_dim] // cp_group.size())
    return torch.cat([pos_emb.narrow(seq_dim, start, end - start) for start, end in spans], seq_dim)
