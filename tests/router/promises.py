"""This family's rows of tests/promises/table.py."""

from tests.promises.calls import Operator
from tests.promises.parts import activations
from tests.router import reference

ROWS = [
    Operator(
        "moe_route",
        # With a smaller scale, no gradient could overflow.
        lambda make, b, s: {"logits": activations(make, b, s, 40), "top_k": 3, "scale": 16.0},
        reference.judge,
        trains=("logits",),
        optional=lambda make, given: {
            "bias": make.normal(40) / 16,
            "groups": 5,
            "top_groups": 2,
            "group_top_k": 2,
        },
        others=lambda make, given: {"score": "sigmoid"},
    ),
]
