"""Has Turbofan choose its back ends, GEMMs and FP8 types as on another GPU."""

from contextlib import contextmanager
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    is_amd: bool
    capability: int
    cuda: int = 13000
    cudnn: int = 91900


NVIDIA = {"T4": 75, "A100": 80, "L40S": 89, "H100": 90, "B200": 100, "B300": 103, "Rubin": 107}
NVIDIA |= {"Thor": 110, "RTX 5090": 120, "GB10": 121, "unknown": 130}
AMD = {"MI250": 90, "MI300": 94, "MI350": 95, "RX 7900": 110}
GPUS = {name: Gpu(name in AMD, capability) for name, capability in (NVIDIA | AMD).items()}


@contextmanager
def as_if_on(gpu):
    """The real device's kernels run what is chosen. On the CPU, cuDNN fails at every plan."""
    torch.ops.turbofan._begin_stand_in(*gpu)
    try:
        yield
    finally:
        torch.ops.turbofan._end_stand_in()


@contextmanager
def cudnn_calls():
    """A list that ends up with "compile" for each plan that was attempted, and "run" for each launch."""
    calls = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield calls
    names = {f"turbofan::{verb}_cudnn_plan": verb for verb in ("compile", "run")}
    calls += [names[event.name] for event in profile.events() if event.name in names]
