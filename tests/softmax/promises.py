"""This family's rows of tests/promises/table.py."""

from tests.promises.calls import Operator
from tests.promises.parts import activations, by_formula
from tests.softmax import reference as softmax_reference

ROWS = [
    Operator(
        "scaled_softmax",
        lambda make, b, s: {"x": activations(make, b, s, s + 3), "scale": 3.0, "causal": True},
        by_formula(softmax_reference.scaled_softmax),
        trains=("x",),
        optional=lambda make, given: {
            "bias": make.normal(*given["x"].shape[1:]),
            "mask": make.coins(given["x"].shape[-1]),
        },
    ),
]
