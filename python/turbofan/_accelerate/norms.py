"""Puts the fused kernels into a model's norms."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .mixing import Mixin, check_forward, is_current, mix_in, python_modules
from .norm_probe import Formula, recognise
from .plain import autocast_dtype, still_hold, suits_kernels
from .probing import Facts, Verdicts
from .report import Report


class FusedNorm(Mixin):
    _formula: Formula
    _facts: Facts = ()
    _result_dtypes: dict[object, torch.dtype]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self._takes(args[0]):
            return super().forward(*args, **kwargs)
        x: Tensor = args[0]
        dtype = self._result_dtype(x)
        if dtype == x.dtype:
            return self._formula.apply(self, x)
        return self._formula.apply(self, x.float()).to(dtype)

    def _takes(self, x: Tensor) -> bool:
        weight = self._formula.weight(self)
        return suits_kernels(x) and (weight is None or suits_kernels(weight)) and self._is_as_probed()

    def _is_as_probed(self) -> bool:
        return is_current(self) and still_hold(self._facts, self)

    def _result_dtype(self, x: Tensor, width: int | None = None) -> torch.dtype:
        """Classes differ on mixed dtypes and under autocast, so the original is asked, on a single row."""
        # In a graph this is dead code. torch.jit.trace runs twice, and both runs must do the same.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return self._ask_dtype(x, width)
        weight = self._formula.weight(self)
        key = (x.dtype, None if weight is None else weight.dtype, x.device.type, autocast_dtype(x))
        if key not in self._result_dtypes:
            self._result_dtypes[key] = self._ask_dtype(x, width)
        return self._result_dtypes[key]

    def _ask_dtype(self, x: Tensor, width: int | None) -> torch.dtype:
        with torch.no_grad():
            result: Tensor = super().forward(x.new_ones(1, 1, x.shape[-1] if width is None else width))
        return result.dtype


def is_called_a_norm(module: Module) -> bool:
    """A block such as `PreLayerNormAttention` is not one."""
    if any(True for _ in module.children()):
        return type(module).__name__.lower().endswith("norm")
    return any("norm" in base.__name__.lower() for base in type(module).__mro__)


def _may_be_a_norm(module: Module) -> bool:
    """Other modules without weights are not run, since theirs could be any code."""
    if type(module).__module__.startswith("turbofan."):
        return False
    has_weight = any(True for _ in module.parameters(recurse=False))
    return has_weight or is_called_a_norm(module) or "eps" in vars(module)


def fuse_norms(model: Module, report: Report) -> None:
    recognised = Verdicts(recognise)
    for name, module in python_modules(model).items():
        if isinstance(module, FusedNorm):
            report.add("norm", name, module)
        elif _may_be_a_norm(module):
            with report.attempt("norm", name, module, is_expected=is_called_a_norm(module)):
                check_forward(module)
                formula, facts = recognised(module)
                mix_in(module, FusedNorm, _formula=formula, _facts=facts, _result_dtypes={})
