"""Notes the operators that run, and looks inside Turbofan's at the ATen calls that they make."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE_KEYS = {"cpu": torch.DispatchKey.CPU, "cuda": torch.DispatchKey.CUDA}


class Recorder(TorchDispatchMode):
    """Notes each operator that runs, and the shapes of its results."""

    def __init__(self):
        super().__init__()
        self.calls, self.shapes = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        self.calls.append(func.name())
        self.shapes |= {tuple(t.shape) for t in tree_leaves(results) if isinstance(t, torch.Tensor)}
        return results

    @property
    def ours(self):
        return [name.removeprefix("turbofan::") for name in self.calls if name.startswith("turbofan::")]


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
