"""This family's rows of tests/promises/table.py."""

from tests.glu import reference
from tests.promises.calls import Operator
from tests.promises.parts import activations, by_formula

ROWS = [
    Operator(
        "glu",
        lambda make, b, s: {"gate": activations(make, b, s, 72), "up": make.normal(b, s, 72)},
        by_formula(reference.glu),
        trains=("gate", "up"),
        optional=lambda make, given: {"limit": 1.5},
        others=lambda make, given: {"activation": "gelu"},
    ),
]
