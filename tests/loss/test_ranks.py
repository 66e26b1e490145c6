"""The losses with their classes split over a group, and on DTensors."""

import functools
import math

import pytest
import torch
import torch.distributed as dist

import turbofan
from tests.dtensor.checks import compare, mesh_of, randn
from tests.loss import reference as loss_reference
from tests.loss.cases import (
    EVERY_OPTION,
    draw_head,
    draw_target,
    on_operands,
    reads_targets,
    upstream,
    within,
)
from tests.support import reference
from turbofan.ops._group import group_arguments


def own_classes(shares):
    return slice(sum(shares[: dist.get_rank()]), sum(shares[: dist.get_rank() + 1]))


def group_keywords():
    return dict(zip(("group_name", "rank", "world_size"), group_arguments("", dist.group.WORLD), strict=True))


def assert_own_parts(found, definition, wholes, dloss, cuts):
    """`cuts` has the rank's part of the loss and of each gradient."""
    exact, unfused = (
        reference.results_and_gradients(definition, wholes, [dloss], t) for t in (torch.float64, None)
    )
    for number, (actual, whole, plain, cut) in enumerate(zip(found, exact, unfused, cuts, strict=True)):
        reference.assert_accurate(
            f"result {number}", actual, whole[cut], plain[cut], reference.largest(whole)
        )


def split_logits(device, shares):
    torch.manual_seed(0)
    logits = (3 * torch.randn(2, 9, sum(shares))).to(device, torch.bfloat16)
    target, own = draw_target(device, (2, 9), sum(shares)), own_classes(shares)
    for options in ({"reduction": "mean"}, {"reduction": "none"} | EVERY_OPTION):
        dloss = upstream(target, options["reduction"])
        split = functools.partial(turbofan.cross_entropy, target=target, group=dist.group.WORLD, **options)
        found = reference.results_and_gradients(split, [logits[..., own]], [dloss])
        definition = functools.partial(loss_reference.cross_entropy, target=target, **options)
        assert_own_parts(found, definition, [logits], dloss, [..., (..., own)])


def split_head(device, shares):
    """Under the small budget, ranks with different shares take different routes and chunks."""
    torch.manual_seed(0)
    target, own = draw_target(device, (2, 9), sum(shares)), own_classes(shares)
    options = {"reduction": "none", "logit_scale": 0.7} | EVERY_OPTION
    dloss = upstream(target, "none")
    definition = on_operands(loss_reference.linear_cross_entropy, target, **options)
    for dtype in (torch.bfloat16, torch.float16):
        x, weight, bias = draw_head(device, dtype, (2, 9), 16, sum(shares))
        for budget in (1 << 30, 4000):
            split = on_operands(within(budget), target, **options, **group_keywords())
            found = reference.results_and_gradients(split, [x, weight[own], bias[own]], [dloss])
            assert_own_parts(found, definition, [x, weight, bias], dloss, [..., ..., own, own])

    x, weight = x.round(), weight.sign()
    _, argmax = torch.ops.turbofan._head_loss(x, weight[own], target, returns_argmax=True, **group_keywords())
    assert torch.equal(argmax, (x @ weight.T).argmax(-1) * (target != -100))


@pytest.mark.parametrize("shares", [(40, 40), (3, 301), (0, 17)], ids=str)
@pytest.mark.parametrize("check", [split_logits, split_head])
def test_split_classes(ranks, device, check, shares):
    ranks(2, device).run(check, device, shares)


def smoothing_over_all_classes(device):
    logits = torch.full((2,), math.log(3) * dist.get_rank(), device=device, requires_grad=True)
    target = torch.tensor(0, device=device)
    loss = turbofan.cross_entropy(logits, target, label_smoothing=0.1, group=dist.group.WORLD)
    loss.backward()
    assert loss.item() == pytest.approx(2.0245, abs=1e-4)
    assert logits.grad.tolist() == pytest.approx([[-0.8, 0.1], [0.35, 0.35]][dist.get_rank()])
    if reads_targets(device):
        with pytest.raises(ValueError, match="target has the value 4; it must be from 0 to 3"):
            turbofan.cross_entropy(logits, target + 4, group=dist.group.WORLD)


def test_smoothing_is_over_all_classes(ranks, device):
    ranks(2, device).run(smoothing_over_all_classes, device)


def on_dtensors(device, code, plain_target):
    torch.manual_seed(0)
    mesh, of_tokens = mesh_of(device), code.replace("2", "R")
    target = draw_target(device, (4, 5), 24), None if plain_target else of_tokens
    inputs = {"logits": (randn(device, 4, 5, 24), code), "target": target}
    losses = functools.partial(turbofan.cross_entropy, reduction="none")
    compare(losses, inputs, mesh, results=of_tokens, collectives=0 if code == of_tokens else None)
    compare(turbofan.cross_entropy, inputs, mesh, results="RR", collectives=None)

    inputs = {"x": inputs["logits"], "weight": (randn(device, 24, 24) / 4, "R0"), "target": target}
    inputs["bias"] = randn(device, 24), "RR"
    for head in (
        turbofan.linear_cross_entropy,
        within(4000),
        functools.partial(within(4000), reduction="none"),
    ):
        compare(head, inputs, mesh, collectives=None)


@pytest.mark.parametrize(("code", "plain_target"), [("01", False), ("12", True)])
def test_dtensors(ranks, device, code, plain_target):
    ranks(4, device).run(on_dtensors, device, code, plain_target)
