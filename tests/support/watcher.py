"""Looks inside Turbofan's operators at the ATen calls that they make."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE_KEYS = {"cpu": torch.DispatchKey.CPU, "cuda": torch.DispatchKey.CUDA}


class Watcher(TorchDispatchMode):
    """Records every call, forward and backward, and fills uninitialised memory with NaNs.

    torch.use_deterministic_algorithms fills it too, but would keep the default backward from running.
    """

    def __init__(self):
        super().__init__()
        self.names, self.turbofan_calls, self.allocations = set(), [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        self.names.add(name)
        if func.namespace == "turbofan":
            self.turbofan_calls.append((func, args, kwargs))
            device = next(t.device for t in args if isinstance(t, torch.Tensor))
            with self:
                return func.redispatch(torch.DispatchKeySet(DEVICE_KEYS[device.type]), *args, **kwargs)
        result = func(*args, **kwargs)
        if "empty" in name:
            result.untyped_storage().fill_(0xFF)
            self.allocations.append(result.shape)
        return result
