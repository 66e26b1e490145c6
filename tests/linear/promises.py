"""This family's rows of tests/promises/table.py."""

from tests.linear import reference as linear_reference
from tests.linear.reference import FP8, MXFP4
from tests.promises.calls import Operator, Promise
from tests.promises.parts import ONE_STRIDE, activations, exempt


def judge(recipe):
    def check(given, found, incoming):
        operands = given["x"], given["weight"], given["bias"], incoming(found[0])
        expected = linear_reference.products(recipe, *operands)
        linear_reference.assert_same_products([*found.values()], expected[: len(found)])

    return check


def linear(name, recipe, others, **fields):
    def arguments(make, b, s):
        given = {"x": activations(make, b, s, 200), "weight": make.normal(136, 200), "bias": make.normal(136)}
        return given | recipe.options

    operands = ("x", "weight", "bias")
    fields |= {"trains": operands, "casts": operands, "exempt": exempt(ONE_STRIDE, Promise.TRANSPOSES)}
    return Operator(name, arguments, judge(recipe), others=lambda make, given: others, **fields)


ROWS = [
    linear("fp8_linear", FP8[-1], {"recipe": "rowwise", "format": "e4m3"}),
    linear("mxfp4_linear", MXFP4[0], {"backward_precision": "fp8"}, random={"stochastic_rounding": True}),
]
