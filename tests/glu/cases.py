"""Calls of the private operator that quantises a gated linear unit's result."""

import torch

from tests.glu.reference import ACTIVATIONS
from tests.quantize.cases import layout


def produce(
    h, dy, wanted, bias=None, activation="silu", interleaved=False, amax=None, seed=None, values=False
):
    """The values, dbias, and the quantiser's five results."""
    limit, offset = (None, 0.0) if bias is None else (3.0, 1.0)
    formula = ACTIVATIONS.index(activation), 1.0, limit, offset, interleaved
    wants_dbias = dy is not None and bias is not None
    return torch.ops.turbofan._glu_produce(h, bias, dy, *formula, wanted, 0, amax, seed, values, wants_dbias)


def as_for_a_gemm(recipe, format=0):
    padding = [16, 128 if recipe.startswith("block") else 16]
    return layout(format, recipe, padding, padding, True)
