"""What a fusion asks in every call: whether its kernels take the tensors, and whether anyone could notice."""

import torch
from torch import Tensor
from torch.nn import Module

from .._compat.torch import GLOBAL_HOOKS, may_be_hooked
from .probing import Facts, look_up

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_has_global_hooks = GLOBAL_HOOKS.get(lambda: True)


def suits_kernels(t: object) -> bool:
    if not (isinstance(t, Tensor) and t.dtype in _DTYPES and t.layout == torch.strided):
        return False
    return (t.is_cuda or t.is_cpu or t.is_meta) and not t.is_nested


def is_ordinary(t: object) -> bool:
    """Also no subclass, such as a DTensor or a quantised weight."""
    return type(t) in (Tensor, torch.nn.Parameter) and suits_kernels(t)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    return (
        torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    )


def is_unobserved(module: Module) -> bool:
    """Whether a call of the module would run its class's forward and nothing else."""
    return not (may_be_hooked(module, "") or "forward" in vars(module) or _has_global_hooks())


def still_hold(facts: Facts, module: Module) -> bool:
    """Whether the settings are those that were probed, and the submodules among them can be passed over."""
    for path, expected in facts:
        value = look_up(module, path)
        if isinstance(value, Module):
            if type(value) is not expected or not is_unobserved(value):
                return False
        elif value is not expected and value != expected:
            return False
    return True
