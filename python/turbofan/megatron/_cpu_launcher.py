"""Runs Megatron's launcher on a machine with no GPU, if its flags ask for that."""

import functools
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._compat import Function
from .._compat import megatron_cpu as rows
from .._compat.megatron import FORK_GENERATOR
from ._cpu import CpuForCuda, allow_cpu

_BLACKWELL = 10  # for which the launcher asks nothing of CUDA_DEVICE_MAX_CONNECTIONS


def follow_backend() -> None:
    """Where there is no GPU, `--distributed-backend gloo` chooses the CPU, and any other is refused."""
    if not torch.cuda.is_available():
        rows.PARSED_BACKEND.wrap(_choosing_the_cpu)


def _choosing_the_cpu(parse: Function) -> Function:
    @functools.wraps(parse)
    def wrapper(*args: Any, **kwargs: Any) -> Namespace:
        flags: Namespace = parse(*args, **kwargs)
        if flags.distributed_backend != "gloo":
            sys.exit("error: torch finds no GPU. To train on the CPU, pass --distributed-backend gloo.")
        _stand_in_for_a_gpu()
        return flags

    return wrapper


def _nothing(*args: object, **kwargs: object) -> None:
    pass


@functools.cache
def _stand_in_for_a_gpu() -> None:
    allow_cpu()
    ExitStack().enter_context(CpuForCuda())  # for the rest of the process
    # Compiling Megatron's small fused functions would take longer than a trial, and a C++ compiler.
    torch.compiler.set_stance("force_eager")
    rows.CUDA_IS_REQUIRED.wrap(lambda initialize: functools.partial(initialize, allow_no_cuda=True))
    rows.PROPERTIES.replace(lambda device=None: SimpleNamespace(major=_BLACKWELL, minor=0))
    rows.DEVICE_COUNT.replace(lambda: 1)
    rows.DEVICE_CALLS.replace(_nothing)
    rows.SIDE_STREAM.replace(lambda *args, **kwargs: torch.cpu.current_stream())
    rows.ON_STREAM.replace(nullcontext)
    rows.MEMORY_STATISTICS.replace(lambda device=None: defaultdict(int))
    rows.PROFILER_SWITCH.replace(
        lambda: SimpleNamespace(cudaProfilerStart=_nothing, cudaProfilerStop=_nothing)
    )
    generator = _Generator()
    rows.GENERATOR_SEED.replace(generator.manual_seed)
    rows.READ_GENERATOR.replace(generator.get_state)
    rows.WRITE_GENERATOR.replace(generator.set_state)
    FORK_GENERATOR.replace(_fork)


def _philox_state(seed: int, offset: int) -> Tensor:
    """As a GPU's generator has it, so that a checkpoint of either device resumes on the other."""
    return torch.tensor([seed, offset]).view(torch.uint8)


class _Generator:
    """Keeps the state that Megatron gives a GPU's default generator. Draws come from the CPU's."""

    def __init__(self) -> None:
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> None:
        self.state = _philox_state(seed, 0)

    def get_state(self, device: object = None) -> Tensor:
        return self.state

    def set_state(self, state: Tensor, device: object = None) -> None:
        self.state = state


@contextmanager
def _fork(tracker: Any, name: str = "model-parallel-rng") -> Iterator[None]:
    """Seeds the CPU's generator from the named state, which moves on. Without that, tensor- and
    expert-parallel ranks would all draw the same weights and the same dropout."""
    seed, offset = tracker.get_states()[name].view(torch.int64).tolist()
    tracker.set_states(tracker.get_states() | {name: _philox_state(seed, offset + 4)})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((seed, offset)))
        yield
