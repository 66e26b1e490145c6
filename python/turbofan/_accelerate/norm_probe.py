"""Finds out which of our norms a module computes, by running it beside them.

Names do not say: Gemma 3's RMSNorm adds 1 to its weight and Gemma 4's does not, and T5's LayerNorm is an
RMSNorm.
"""

import inspect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import ops
from .probing import Facts, Twin, agree, have_same_gradients, probing, randn, running
from .report import Unrecognised

# A row's size, from where a clamp would show down to where each usual eps does.
_ROW_SCALES = (1e4, 1.0, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)
# For classes that write eps into their forward, or leave it to torch.
_USUAL_EPS = (1e-5, 1e-6, torch.finfo(torch.float32).eps)


class Formula(NamedTuple):
    subtracts_mean: bool
    zero_centered: bool
    eps: float
    weight_name: str | None
    bias_name: str | None

    def weight(self, module: Module) -> Tensor | None:
        return None if self.weight_name is None else getattr(module, self.weight_name)

    def bias(self, module: Module) -> Tensor | None:
        return None if self.bias_name is None else getattr(module, self.bias_name)

    def apply(self, module: Module, x: Tensor) -> Tensor:
        weight = self.weight(module)
        if not self.subtracts_mean:
            return ops.rmsnorm(x, weight, self.eps, zero_centered=self.zero_centered)
        return ops.layernorm(x, weight, self.bias(module), self.eps, zero_centered=self.zero_centered)

    def apply_to_sum(self, module: Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of the sum in x's dtype, and the sum."""
        weight = self.weight(module)
        if not self.subtracts_mean:
            return ops.add_rmsnorm(x, residual, weight, self.eps, zero_centered=self.zero_centered)
        bias = self.bias(module)
        return ops.add_layernorm(x, residual, weight, bias, self.eps, zero_centered=self.zero_centered)


def _check_form(module: Module) -> None:
    shapes = [tuple(parameter.shape) for parameter in module.parameters()]
    if any(True for _ in itertools.chain(module.children(), module.buffers())):
        raise Unrecognised("it has submodules or buffers")
    if len(shapes) > 2 or len(set(shapes)) > 1 or any(len(shape) != 1 or shape[0] < 2 for shape in shapes):
        raise Unrecognised(f"its parameters have shapes {shapes}, not those of a row's weight and bias")
    # *args and **kwargs can only be passed on, and the fused forward passes them on too.
    arguments = [
        argument.name
        for argument in list(inspect.signature(type(module).forward).parameters.values())[1:]
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    ]
    if len(arguments) > 1:
        raise Unrecognised(f"its forward also takes {', '.join(arguments[1:])}")


def _candidates(module: Module) -> Iterator[Formula]:
    names: list[str | None] = [name for name, _ in module.named_parameters()]
    own_eps = [value for value in vars(module).values() if isinstance(value, float) and 0 <= value < 1]
    orders = itertools.permutations([*names, None, None][:2])
    for eps, (weight, bias), subtracts_mean, zero_centered in itertools.product(
        dict.fromkeys([*own_eps, *_USUAL_EPS]), orders, (False, True), (False, True)
    ):
        if (weight is not None or not (names or zero_centered)) and (subtracts_mean or bias is None):
            yield Formula(subtracts_mean, zero_centered, eps, weight, bias)


def _observe(twin: Twin, width: int) -> list[tuple[Tensor, Tensor]]:
    """Inputs, and the results."""
    scales = torch.tensor(_ROW_SCALES, dtype=torch.float32)[:, None]
    observations = []
    for norm in twin.modes():
        for leading in ((2,), (2, 3), (), (2, 1, 2)):
            x = (randn(*leading, len(scales), width) + 0.5) * scales
            given = x.clone()
            try:
                with running(f"an input of shape {list(x.shape)}"):
                    y = norm.forward(given)
            except Unrecognised:
                if x.ndim in (3, 4):
                    raise
                continue
            if not (isinstance(y, Tensor) and y.shape == x.shape and torch.equal(given, x)):
                raise Unrecognised("it does not return one new tensor of its input's shape")
            observations.append((x, y))
    return observations


def _holds_in_16_bits(formula: Formula, norm: Module, x: Tensor) -> bool:
    """Some norms take their eps from the dtype. This casts `norm`."""
    norm, x = norm.bfloat16(), x.bfloat16()
    try:
        theirs = norm.forward(x.clone()).float()
    except Exception:  # the model's own code, which will then never get such an input
        return True
    return agree(formula.apply(norm, x).float(), theirs, 2**-4)


def _observe_weightless(twin: Twin, module: Module) -> list[tuple[Tensor, Tensor]]:
    """At each width that it takes, of those that its settings suggest. Twice a width shows up groups."""
    sizes = [value[-1] if isinstance(value, tuple) and value else value for value in vars(module).values()]
    widths = {24, *(size for size in sizes if type(size) is int and 2 <= size <= 2**16)}
    observations, failures = [], []
    for width in sorted({*widths, *(2 * width for width in widths)}):
        try:
            observations += _observe(twin, width)
        except Unrecognised as failure:
            failures.append(failure)
    if not observations:
        raise failures[0]
    return observations


def recognise(module: Module) -> tuple[Formula, Facts]:
    """Raises `Unrecognised` unless the module is a LayerNorm or an RMSNorm over the last dimension."""
    _check_form(module)
    with probing():
        twin, weight = Twin(module), next(module.parameters(), None)
        observations = _observe_weightless(twin, module) if weight is None else _observe(twin, len(weight))
        norm = twin.module
        fitting = (f for f in _candidates(module) if all(agree(f.apply(norm, x), y) for x, y in observations))
        if (formula := next(fitting, None)) is None:
            raise Unrecognised(
                "its results are not those of a LayerNorm or an RMSNorm over the last dimension"
            )
        x = randn(2, 3, observations[0][0].shape[-1])
        inputs = [x, *norm.parameters()]
        if not have_same_gradients(lambda: formula.apply(norm, x), lambda: norm.forward(x), inputs):
            raise Unrecognised("its gradients are not those of its formula")
        if not _holds_in_16_bits(formula, norm, observations[0][0]):
            raise Unrecognised("its formula depends on the dtype")
        return formula, twin.facts
