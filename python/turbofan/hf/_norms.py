"""Puts the fused kernels into a model's norms."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._compat.torch import CLASS_NAME
from .._compat.transformers import DEVICE_MAP_HOOK
from ._norm_probe import Formula, Unrecognised, recognise

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Fused(Module):
    """Mixed in ahead of a norm's own class.

    The module stays an instance of that class, by which Trainer exempts it from weight decay, and keeps
    its parameters and hooks.
    """

    _original: type[Module]
    _formula: Formula
    _result_dtypes: dict[object, torch.dtype]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = getattr(self, self._formula.weight_name)
        is_plain = len(args) == 1 and not kwargs
        if not (is_plain and args[0].dtype in _KERNEL_DTYPES and weight.dtype in _KERNEL_DTYPES):
            return self._original.forward(self, *args, **kwargs)
        x: Tensor = args[0]
        dtype = self._result_dtype(x, weight)
        if dtype == x.dtype:
            return self._formula.apply(self, x)
        return self._formula.apply(self, x.float()).to(dtype)

    def _result_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        """Classes differ on mixed dtypes and under autocast, so the original is asked, on a single row."""
        # In a graph this is dead code. torch.jit.trace runs twice, and both runs must do the same.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return self._ask_dtype(x)
        device = x.device.type
        casts = device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (x.dtype, weight.dtype, device, casts)
        if key not in self._result_dtypes:
            self._result_dtypes[key] = self._ask_dtype(x)
        return self._result_dtypes[key]

    def _ask_dtype(self, x: Tensor) -> torch.dtype:
        with torch.no_grad():
            result: Tensor = self._original.forward(self, x.new_ones(1, 1, x.shape[-1]))
        return result.dtype

    @CLASS_NAME.override
    def _printed_name(self) -> str:
        return f"Turbofan{self._original.__name__}"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle cannot find the mixed class by its name."""
        return _blank, (self._original,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _fused_class(original: type) -> type[_Fused]:
    # transformers initialises and shards modules by their class's name.
    return type(original.__name__, (_Fused, original), {"_original": original, "__module__": __name__})


def _blank(original: type) -> _Fused:
    return object.__new__(_fused_class(original))


def _fuse(module: Module) -> None:
    state = vars(module)
    # accelerate's hooks take over `forward`, and call the one that they found there.
    hook, found_forward = DEVICE_MAP_HOOK.names
    hooked = hook in state and getattr(state.get(found_forward), "__func__", None) is type(module).forward
    if "forward" in state and not hooked:
        raise Unrecognised("something else has replaced its forward")
    state.update(_formula=recognise(module), _result_dtypes={})
    original: type = type(module)
    module.__class__ = _fused_class(original)
    if hooked:
        state[found_forward] = _Fused.forward.__get__(module)


def _is_called_a_norm(module: Module) -> bool:
    """A block such as `PreLayerNormAttention` is not one."""
    if any(True for _ in module.children()):
        return type(module).__name__.lower().endswith("norm")
    return any("norm" in base.__name__.lower() for base in type(module).__mro__)


def replace_norms(model: Module) -> dict[str, str]:
    """Makes every LayerNorm and RMSNorm in `model` run on the fused kernels, in place.

    A module is recognised by what it computes on test inputs, whatever its class. It keeps its parameters,
    their names, its hooks and the dtype of its result, so checkpoints and optimisers are unaffected.

    Returns:
        The norms that were left as they are, as a dict from each one's name to its class and the reason.
        If there are any, one warning sums them up.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    left = {}
    for name, module in model.named_modules():
        if isinstance(module, _Fused) or type(module).__module__.startswith("turbofan."):
            continue
        try:
            _fuse(module)
        except Unrecognised as reason:
            if _is_called_a_norm(module):
                left[name] = f"{type(module).__name__}: {reason}"
    if left:
        reasons = "; ".join(dict.fromkeys(left.values()))
        warnings.warn(f"turbofan left {len(left)} of the model's norms as they are. {reasons}", stacklevel=2)
    return left
