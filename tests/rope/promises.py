"""This family's rows of tests/promises/table.py."""

import torch

from tests.promises.calls import Operator
from tests.promises.parts import activations, by_formula
from tests.rope import reference


def tables(make, s):
    return dict(zip(("cos", "sin"), reference.tables(make, [s + 3], 8), strict=True))


def positions(make, given):
    tokens = next(iter(given.values())).shape[:2]
    return {"positions": torch.randint(len(given["cos"]), tokens, device=make.device)}


def q_and_k(make, b, s):
    heads = {"q": activations(make, b, s, 4, 32), "k": activations(make, b, s, 2, 32)}
    return heads | {"q_weight": make.normal(32), "k_weight": make.normal(32)} | tables(make, s)


ROWS = [
    Operator(
        "rope",
        lambda make, b, s: {"x": activations(make, b, s, 4, 32)} | tables(make, s),
        by_formula(reference.rope),
        trains=("x",),
        optional=positions,
    ),
    Operator(
        "qk_norm_rope",
        q_and_k,
        by_formula(reference.qk_norm_rope),
        trains=("q", "k", "q_weight", "k_weight"),
        optional=positions,
    ),
]
