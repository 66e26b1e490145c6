"""Linear layers with the norm, GLU and residual adds between them, as one autograd node.

csrc/torch/linear/chain.h has the stages.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._dispatch import operator

_linear_chain: Callable[..., list[Tensor]] = operator("_linear_chain")
join_stack: Callable[..., Tensor] = operator("_join_stack")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Layer(NamedTuple):
    """`main_grad` and `keeper` are the weight's handle, to add to its main_grad and to keep it quantised."""

    weight: Tensor
    bias: Tensor | None = None
    main_grad: Tensor | None = None
    keeper: Tensor | None = None
    history: Tensor | None = None
    log: Tensor | None = None
    recipe: str = "none"  # or "mxfp4", or fp8_linear's
    variant: str = ""  # fp8_linear's format, or mxfp4_linear's backward_precision
    stochastic_rounding: bool = False
    quantized_wgrad: bool = True
    most_recent: bool = False
    margin: int = 0
    stack: tuple[Sequence[Tensor], int] = ((), 1)  # what `join_stack` made a first layer's weight from


class Norm(NamedTuple):
    """LayerNorm if it has a bias, and else RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    zero_centered: bool


class Glu(NamedTuple):
    """`turbofan.glu`'s options. The gate is the first half."""

    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    offset: float = 0.0


def under_autocast(*tensors: Tensor | None) -> list[Any]:
    device = tensors[0].device.type  # type: ignore[union-attr]
    if device == "meta" or not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [t if t is None or t.dtype not in _DTYPES else t.to(dtype) for t in tensors]


def run_chain(
    x: Tensor,
    layers: Sequence[Layer],
    *,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    glu: Glu | None = None,
    adds_stream: bool = False,
    returns_stream: bool = False,
    group: ProcessGroup | None = None,
    split_tokens: bool = False,
) -> list[Tensor]:
    """One layer, two around `glu`, or those after a projection. `group` splits the rows of the norm's."""
    tensors: list[Tensor | None] = []
    recipes: list[str] = []
    options: list[int] = []
    for weight, bias, main_grad, keeper, history, log, recipe, variant, *numbers, _ in layers:
        tensors += [weight, bias, main_grad, keeper, history, log]
        recipes += [recipe, variant]
        options += [int(number) for number in numbers]
    return _linear_chain(
        *(x, residual, tensors, recipes, options),
        *((None, None, 0.0, False) if norm is None else norm),
        *(Glu() if glu is None else glu),
        *(adds_stream, returns_stream),
        *(("", 1, False) if group is None else (group.group_name, group.size(), split_tokens)),
        *layers[1 if len(layers) == 3 else 0].stack,
    )
