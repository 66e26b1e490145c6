"""This family's rows of tests/promises/table.py."""

import functools
from dataclasses import replace

import torch

from tests.norm import reference as norm_reference
from tests.promises.calls import Operator, Promise
from tests.promises.parts import (
    activations,
    by_formula,
    exempt,
)

IN_PLACE = "They overwrite `x` and `residual`, and raise if a gradient is needed"
SPEED_ONLY = {"enable_pdl": "It only schedules the launch"}


gemma_rmsnorm = functools.partial(norm_reference.rmsnorm, zero_centered=True)
gemma_add_rmsnorm = functools.partial(norm_reference.add_rmsnorm, zero_centered=True)


def dual_rmsnorm(x1, weight1, x2, weight2):
    return norm_reference.rmsnorm(x1, weight1), norm_reference.rmsnorm(x2, weight2)


def norm(name, definition, rows="x", vectors="weight", **options):
    def arguments(make, b, s):
        given = {name: make.normal(b, s, 64) for name in rows.split()} | {"x": activations(make, b, s, 64)}
        return given | {name: make.normal(64) for name in vectors.split()} | options

    return Operator(
        name,
        arguments,
        by_formula(definition),
        trains=(*rows.split(), *vectors.split()),
        others=lambda make, given: {"out": torch.zeros_like(given["x"])},
        hints={} if "layernorm" in name else SPEED_ONLY,
    )


def in_place(name, definition):
    exemptions = exempt(IN_PLACE, Promise.UNTOUCHED, Promise.BACKWARD)
    return replace(
        norm(name, definition, "x residual"), trains=(), writes=("x", "residual"), exempt=exemptions
    )


def dual(make, b, s):
    first = {"x1": activations(make, b, s, 64), "weight1": make.normal(64)}
    return first | {"x2": activations(make, b, s, 24), "weight2": make.normal(24)}


ROWS = [
    norm("rmsnorm", norm_reference.rmsnorm),
    norm("gemma_rmsnorm", gemma_rmsnorm),
    norm("add_rmsnorm", norm_reference.add_rmsnorm, "x residual"),
    norm("gemma_add_rmsnorm", gemma_add_rmsnorm, "x residual"),
    norm("layernorm", norm_reference.layernorm, vectors="weight bias", zero_centered=True),
    norm("add_layernorm", norm_reference.add_layernorm, "x residual", "weight bias"),
    in_place("fused_add_rmsnorm", norm_reference.add_rmsnorm),
    in_place("gemma_fused_add_rmsnorm", gemma_add_rmsnorm),
    Operator(
        "dual_rmsnorm",
        dual,
        by_formula(dual_rmsnorm),
        trains=("x1", "weight1", "x2", "weight2"),
        others=lambda make, given: {f"out{n}": torch.zeros_like(given[f"x{n}"]) for n in (1, 2)},
        hints=SPEED_ONLY,
    ),
]
