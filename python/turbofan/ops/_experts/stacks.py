"""`grouped_linear` and `moe_experts` for modules, whose weights may have handles or be lists."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from .._dispatch import operator
from .._linear.chain import Glu

_run_grouped: Callable[..., Tensor] = operator("_run_grouped")
_run_experts: Callable[..., Tensor] = operator("_run_experts")


class Stack(NamedTuple):
    """One linear layer of every expert. A list of matrices is stacked in each pass, and has no handles.

    `main_grad` and `keeper` are the weight's handle, to add to its main_grad and to keep it quantised.
    """

    weight: Tensor | Sequence[Tensor]
    bias: Tensor | None = None
    main_grad: Tensor | None = None
    keeper: Tensor | None = None


class Precision(NamedTuple):
    recipe: str | None = None  # or fp8_linear's
    format: str = "e4m3"
    quantized_wgrad: bool = True


_SWIGLU, _UNQUANTIZED = Glu(), Precision()


def _arguments_of(stack: Stack) -> tuple[object, ...]:
    weight, *others = stack
    return [weight] if isinstance(weight, Tensor) else list(stack.weight), *others


def run_grouped(x: Tensor, group_sizes: Tensor, stack: Stack, precision: Precision = _UNQUANTIZED) -> Tensor:
    return _run_grouped(x, group_sizes, *_arguments_of(stack), *precision)


def run_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Stack,
    down: Stack,
    glu: Glu = _SWIGLU,
    precision: Precision = _UNQUANTIZED,
) -> Tensor:
    return _run_experts(x, experts, weights, *_arguments_of(gate_up), *_arguments_of(down), *glu, *precision)
