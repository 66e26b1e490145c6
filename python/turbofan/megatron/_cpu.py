"""Lets Megatron, which assumes a GPU, run on the CPU."""

import functools
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._compat import Function
from .._compat import megatron as rows
from .._compat import megatron_layer as dispatch_rows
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
    rows.IS_CAPTURING.replace(lambda: False, undo)
    # Random numbers come from torch's CPU generator, which Megatron's recompute saves by itself.
    rows.FORK_GENERATOR.replace(lambda *args, **kwargs: nullcontext(), undo)
    rows.GENERATOR_STATE.replace(lambda *args, **kwargs: None, undo)
    rows.ENGINES_ROUTER_GEMM.replace(None, undo)
    rows.ENGINES_RECOMPUTE.wrap(without_engines_fp8_state, undo)
    rows.ANGLES_OF_RANK.replace(_angles_of_this_rank, undo)
    rows.YARNS_ANGLES_OF_RANK.replace(_angles_of_this_rank, undo)
    rows.CACHED_ANGLES.replace(_uncached_rotary_angles, undo)
    rows.OPTIMIZERS_DEVICE.wrap(_with_the_cpu_for_cuda, undo)
    dispatch_rows.DISPATCHERS_DEVICE.wrap(_with_indices_on_the_cpu, undo)
    dispatch_rows.DISPATCHERS_STREAM.replace(torch.cpu.current_stream(), undo)
    dispatch_rows.DISPATCHERS_WAIT.replace(_without_a_copy, undo)
    dispatch_rows.UNEVEN_GATHER.wrap(_also_of_unequal_shares, undo)
    return undo


def _cpu_for_cuda(value: object) -> object:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class CpuForCuda(TorchFunctionMode):
    """Runs code that names the device "cuda" outright, such as Megatron's schedules and launcher."""

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:  # how the optimizer tells dtypes apart
            return f"torch.cuda.{function(*args).rpartition('.')[2]}"
        if function is torch.Tensor.to:
            args = map(_cpu_for_cuda, args)
        kwargs = {
            name: _cpu_for_cuda(value) for name, value in (kwargs or {}).items() if name != "pin_memory"
        }
        return function(*args, **kwargs)


def _with_the_cpu_for_cuda(method: Function) -> Function:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with CpuForCuda():
            return method(*args, **kwargs)

    return wrapper


def _with_indices_on_the_cpu(init: Function) -> Function:
    @functools.wraps(init)
    def wrapper(dispatcher: Any, *args: Any, **kwargs: Any) -> None:
        _with_the_cpu_for_cuda(init)(dispatcher, *args, **kwargs)
        dispatcher.permute_idx_device = "cpu"

    return wrapper


def _without_a_copy(dispatcher: Any, point: str, tokens_per_expert: object = None) -> object:
    if isinstance(dispatcher.input_splits, torch.Tensor):
        dispatcher.input_splits = dispatcher.input_splits.tolist()
        dispatcher.output_splits = dispatcher.output_splits.tolist()
    return tokens_per_expert


def _also_of_unequal_shares(gather: Function) -> Function:
    @functools.wraps(gather)
    def wrapper(
        x: torch.Tensor, group: Any, output_split_sizes: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if output_split_sizes is None:
            return gather(x, group, None, *args, **kwargs)
        whole = x.new_empty(sum(output_split_sizes), *x.shape[1:])
        copies, sizes = torch.cat([x] * group.size()), [len(x)] * group.size()
        torch.distributed.all_to_all_single(whole, copies, output_split_sizes, sizes, group)
        return whole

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
