"""This family's rows of tests/promises/table.py."""

import torch
import torch.distributed as dist

from tests.loss import reference as loss_reference
from tests.promises.calls import Operator, Promise
from tests.promises.parts import ONE_STRIDE, activations, by_formula, exempt, trained_in, world_size
from tests.support import reference

CLASSES, FEATURES = 43, 24  # on each rank
OPERANDS = ("x", "weight", "bias")


def targets(make, b, s):
    """The first token of each sequence but the first is ignored."""
    target = torch.randint(CLASSES * world_size(), (b, s))
    target[1:, :1] = -100
    group = {"group": dist.group.WORLD} if world_size() > 1 else {}
    return {"target": target.to(make.device), "reduction": "none"} | group


def judge_linear(given, found, incoming):
    """With equal rows of weight or x, a gradient is a sum that cancels."""
    options = {name: value for name, value in given.items() if name not in (*OPERANDS, "target")}
    inputs, dloss = [given[name] for name in OPERANDS], incoming(found[0])

    def definition(x, weight, bias):
        return loss_reference.linear_cross_entropy(x, weight, given["target"], bias, **options)

    exact, unfused = (
        reference.results_and_gradients(definition, inputs, [dloss], dtype) for dtype in (torch.float64, None)
    )
    sizes = loss_reference.term_sizes(*inputs[:2], given["target"], inputs[2], dloss, **options)
    expected = dict(zip((0, *OPERANDS), zip(exact, unfused, sizes, strict=True), strict=True))
    for key in (0, *trained_in(found)):
        assert found[key].dtype == expected[key][1].dtype, key
        reference.assert_accurate(str(key), found[key], *expected[key])


def linear_arguments(make, b, s):
    weight, bias = make.normal(CLASSES, FEATURES) / 16, make.normal(CLASSES)
    return {"x": activations(make, b, s, FEATURES), "weight": weight, "bias": bias} | targets(make, b, s)


SHARED = {
    "optional": lambda make, given: {"label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.125},
    "others": lambda make, given: {"reduction": "mean", "group": None},
    "ranks": 2,
}

ROWS = [
    Operator(
        "cross_entropy",
        # Without a z-loss no gradient is larger than the incoming one, so none could overflow.
        lambda make, b, s: {"logits": activations(make, b, s, CLASSES), "z_loss": 1.0} | targets(make, b, s),
        by_formula(loss_reference.cross_entropy),
        trains=("logits",),
        **SHARED,
    ),
    Operator(
        "linear_cross_entropy",
        linear_arguments,
        judge_linear,
        trains=OPERANDS,
        casts=OPERANDS,
        exempt=exempt(ONE_STRIDE, Promise.TRANSPOSES),
        **SHARED,
    ),
]
