"""Finds out which gated activation a module computes, and where it finds the gate."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops._glu import packed_glu
from ..ops._linear.chain import Glu
from .probing import Twin, have_same_gradients, randn
from .report import Unrecognised

# A row's size: where the kinds of GELU differ, and up to where any clamp would show.
_ROW_SCALES = (1e-2, 1.0, 3.0, 10.0, 1e2, 1e4, 1e8)
_QUICK_GELU_ALPHA = 1.702


class Gating(NamedTuple):
    """The gate and the other factor are two tensors, or the halves or the alternate columns of one."""

    glu: Glu
    is_gate_first: bool
    is_interleaved: bool

    def sides(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        if len(inputs) == 1:
            h = inputs[0]
            inputs = (h[..., ::2], h[..., 1::2]) if self.is_interleaved else h.chunk(2, -1)
        return (inputs[0], inputs[1]) if self.is_gate_first else (inputs[1], inputs[0])

    def apply(self, inputs: Sequence[Tensor]) -> Tensor:
        activation, alpha, limit, offset = self.glu
        if len(inputs) == 1 and self.is_gate_first:
            return packed_glu(
                inputs[0],
                None,
                activation,
                alpha=alpha,
                limit=limit,
                offset=offset,
                interleaved=self.is_interleaved,
            )
        gate, up = self.sides(inputs)
        if gate.dtype != up.dtype:
            gate, up = gate.float(), up.float()
        return ops.glu(gate, up, activation, alpha=alpha, limit=limit, offset=offset)


def wide_ranging(width: int) -> Tensor:
    """`[2, rows, width]`, with rows of every size."""
    return randn(2, len(_ROW_SCALES), width) * torch.tensor(_ROW_SCALES, dtype=torch.float32)[:, None]


def _candidates(twin: Twin, is_packed: bool) -> Iterator[Gating]:
    values = [
        value for _, value in twin.facts if isinstance(value, int | float) and not isinstance(value, bool)
    ]
    numbers = [float(value) for value in values if 0 < value < math.inf]
    activations = [("silu", 1.0), ("gelu_tanh", 1.0), ("gelu", 1.0)]
    activations += [("silu", alpha) for alpha in dict.fromkeys([*numbers, _QUICK_GELU_ALPHA])]
    for is_gate_first, limit, offset, is_interleaved, (activation, alpha) in itertools.product(
        (True, False), (None, *numbers), (0.0, 1.0), (False, True)[: 1 + is_packed], activations
    ):
        yield Gating(Glu(activation, alpha, limit, offset), is_gate_first, is_interleaved)


def _fits(gating: Gating, inputs: Sequence[Tensor], result: Tensor) -> bool:
    """Element by element. The second term allows for formulas that cancel in the negative tail."""
    gate, up = gating.sides(inputs)
    if gate.shape != result.shape:
        return False
    allowed = 1e-5 * result.abs() + 1e-6 * gate.clamp(-10, 0).abs() * (up.abs() + 1)
    return bool(((gating.apply(inputs) - result).abs() <= allowed).all())


def recognise_gating(twin: Twin, widths: Sequence[int], activate: Callable[..., Tensor]) -> Gating:
    """`activate` runs the twin's code on one or two tensors, of these widths."""
    observations = []
    for _ in twin.modes():
        inputs = [wide_ranging(width) for width in widths]
        observations.append((inputs, activate(*(t.clone() for t in inputs))))
    fitting = (
        c for c in _candidates(twin, len(widths) == 1) if all(_fits(c, *seen) for seen in observations)
    )
    if (gating := next(fitting, None)) is None:
        raise Unrecognised("its activation is none of turbofan.glu's")
    inputs = [randn(2, 3, width) for width in widths]
    if not have_same_gradients(
        lambda: gating.apply(inputs), lambda: activate(*(t.clone() for t in inputs)), inputs
    ):
        raise Unrecognised("its activation's gradients are not those of its formula")
    return gating
