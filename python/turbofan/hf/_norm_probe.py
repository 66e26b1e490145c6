"""Finds out which of our norms a module computes, by running it beside them.

Names do not say: Gemma 3's RMSNorm adds 1 to its weight and Gemma 4's does not, and T5's LayerNorm is an
RMSNorm.
"""

import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .. import ops
from .._compat.torch import PARAMETERS

# A row's size, from where a clamp would show down to where each usual eps does.
_ROW_SCALES = (1e4, 1.0, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)
# For classes that write eps into their forward, or leave it to torch.
_USUAL_EPS = (1e-5, 1e-6, torch.finfo(torch.float32).eps)


class Unrecognised(Exception):
    """Its message is the reason."""


class Formula(NamedTuple):
    subtracts_mean: bool
    zero_centered: bool
    eps: float
    weight_name: str
    bias_name: str | None

    def apply(self, module: Module, x: Tensor) -> Tensor:
        weight = getattr(module, self.weight_name)
        if not self.subtracts_mean:
            return ops.rmsnorm(x, weight, self.eps, zero_centered=self.zero_centered)
        bias = None if self.bias_name is None else getattr(module, self.bias_name)
        return ops.layernorm(x, weight, bias, self.eps, zero_centered=self.zero_centered)


def _check_form(module: Module) -> None:
    shapes = [tuple(parameter.shape) for parameter in module.parameters()]
    if any(True for _ in itertools.chain(module.children(), module.buffers())):
        raise Unrecognised("it has submodules or buffers")
    if not shapes:
        raise Unrecognised("it has no weight")
    if len(shapes) > 2 or len(set(shapes)) > 1 or len(shapes[0]) != 1 or shapes[0][0] < 2:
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
    orders = itertools.permutations([*names, None][:2])
    for eps, (weight, bias), subtracts_mean, zero_centered in itertools.product(
        dict.fromkeys([*own_eps, *_USUAL_EPS]), orders, (False, True), (False, True)
    ):
        if weight is not None and (subtracts_mean or bias is None):
            yield Formula(subtracts_mean, zero_centered, eps, weight, bias)


def _observe(module: Module) -> tuple[Module, list[tuple[Tensor, Tensor]]]:
    """A copy with random fp32 parameters on the CPU, and its inputs and outputs.

    The real parameters could be on any device or none, and their initial ones and zeros would hide a lot.
    """
    if PARAMETERS.missing:
        raise Unrecognised(str(PARAMETERS))
    twin = copy.copy(module)
    vars(twin)[PARAMETERS.names[0]] = {
        name: None if old is None else torch.nn.Parameter(torch.randn(old.shape, dtype=torch.float32))
        for name, old in PARAMETERS.of(module).items()
    }
    width = next(twin.parameters()).shape[0]
    scales = torch.tensor(_ROW_SCALES, dtype=torch.float32)[:, None]
    observations = []
    for twin.training, leading in ((True, (2,)), (False, (2, 3))):
        x = (torch.randn(*leading, len(scales), width, dtype=torch.float32) + 0.5) * scales
        given = x.clone()
        try:
            y = type(module).forward(twin, given)
        except Exception as error:
            raise Unrecognised(f"it fails on an input of shape {list(x.shape)}: {error}") from error
        if not (isinstance(y, Tensor) and y.shape == x.shape and torch.equal(given, x)):
            raise Unrecognised("it does not return one new tensor of its input's shape")
        observations.append((x, y))
    return twin, observations


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Row by row, to well within fp16's precision."""
    return bool(((ours - theirs).abs() <= 1e-4 * theirs.abs().amax(-1, keepdim=True)).all())


def recognise(module: Module) -> Formula:
    """Raises `Unrecognised` unless the module is a LayerNorm or an RMSNorm over the last dimension."""
    _check_form(module)
    with (
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
    ):
        torch.default_generator.manual_seed(0)
        twin, observations = _observe(module)
        for formula in _candidates(module):
            if all(_agree(formula.apply(twin, x), y) for x, y in observations):
                return formula
    raise Unrecognised("its results are not those of a LayerNorm or an RMSNorm over the last dimension")
