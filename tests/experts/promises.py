"""This family's rows of tests/promises/table.py."""

import torch

from tests.experts import reference
from tests.promises.calls import Operator, Promise
from tests.promises.parts import by_formula, exempt

SCALE = 1 / 8  # of the weights, so that activations stay near 1
ROUNDS = "What passes between its products is rounded to x's dtype, and so must fit too"


def grouped(make, b, s):
    """Only the second group grows with the batch."""
    last = [s // 2, s // 3] if b else [0, 0]
    sizes = make.ints([0, b * s - sum(last), *last])
    return {"x": make.normal(b * s, 72), "weight": SCALE * make.normal(4, 40, 72), "group_sizes": sizes}


def mixture(make, b, s):
    """Of every six routes, one is none."""
    return {
        "x": make.normal(b * s, 72),
        "experts": torch.randint(-1, 5, (b * s, 2), dtype=torch.int32).to(make.device),
        "weights": make.normal(b * s, 2),
        "gate_up": SCALE * make.normal(5, 48, 72),
        "down": SCALE * make.normal(5, 72, 24),
    }


ROWS = [
    Operator(
        "grouped_linear",
        grouped,
        by_formula(reference.grouped_linear),
        trains=("x", "weight"),
        casts=("x", "weight"),
        optional=lambda make, given: {"bias": make.normal(4, 40)},
        others=lambda make, given: {"recipe": "rowwise", "format": "hybrid"},
    ),
    Operator(
        "moe_experts",
        mixture,
        by_formula(reference.moe_experts),
        trains=("x", "weights", "gate_up", "down"),
        casts=("x", "gate_up", "down"),
        exempt=exempt(ROUNDS, Promise.FINITE),
        steps={"weights": 2},  # by expert, and then by token
        optional=lambda make, given: {
            "gate_up_bias": make.normal(5, 48),
            "down_bias": make.normal(5, 72),
            "limit": 1.5,
        },
        others=lambda make, given: {"recipe": "rowwise", "format": "hybrid", "activation": "gelu"},
    ),
]
