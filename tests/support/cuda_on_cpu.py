"""Runs code that names the device "cuda" outright, such as Megatron's schedules and launcher, on the CPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


def _on_cpu(value):
    names_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if names_cuda else value


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:  # how the optimiser tells dtypes apart
            return function(*args).replace("torch.", "torch.cuda.")
        if function is torch.device:
            return function(*args, **kwargs or {})
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(_on_cpu, args), **kwargs)


@contextmanager
def cuda_on_cpu():
    with _Redirect(), mock.patch("torch.cuda.is_current_stream_capturing", return_value=False):
        yield
