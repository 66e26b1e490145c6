"""linear_cross_entropy on each of its routes, which small budgets reach with small tensors."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import turbofan
from tests.loss import reference as loss_reference
from tests.loss.cases import (
    DTYPES,
    EVERY_OPTION,
    assert_head_matches,
    draw_head,
    draw_target,
    on_operands,
    within,
)
from tests.support import reference

SHAPE, FEATURES, CLASSES = (3, 13), 16, 203
TOKENS = math.prod(SHAPE)
# In bytes for each byte of an element: all logits fit, only dx does, and neither does.
BUDGETS = {"roomy": 1 << 30, "logits": 12000, "dx": 4000, "none": 1000}


def problem(device, dtype):
    return draw_head(device, dtype, SHAPE, FEATURES, CLASSES), draw_target(device, SHAPE, CLASSES)


def head(room, dtype):
    return within(BUDGETS[room] * dtype.itemsize)


@pytest.mark.usefixtures("nan_filled_memory")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("room", BUDGETS)
def test_routes(device, dtype, reduction, room):
    (x, weight, bias), target = problem(device, dtype)
    transposed = x.transpose(0, 1).contiguous().transpose(0, 1)
    options = EVERY_OPTION | {"logit_scale": 0.6}
    assert_head_matches(head(room, dtype), [x, weight], target, reduction=reduction)
    assert_head_matches(head(room, dtype), [transposed, weight, bias], target, reduction=reduction, **options)


@pytest.mark.parametrize("classes", [1, 9, 4099, 24400, 70001, 151936])
def test_widths_of_rows_that_are_overwritten(device, classes):
    """The widest rows do not fit a block's shared memory."""
    tokens = 4 if device == "cpu" else 300
    operands = draw_head(device, torch.bfloat16, (tokens,), 8, classes)
    target = draw_target(device, (tokens,), classes)
    assert_head_matches(turbofan.linear_cross_entropy, operands[:2], target, reduction="none")


@pytest.mark.parametrize(
    ("room", "reduction", "trained", "forward", "backward"),
    [
        ("logits", "none", 2, 1, 2),
        ("logits", "mean", 1, 1, 1),
        ("dx", "mean", 2, 3, 0),
        ("dx", "sum", 1, 2, 0),
        ("dx", "none", 2, 1, 3),
        ("none", "mean", 2, 1, 3),
    ],
)
def test_the_number_of_products(room, reduction, trained, forward, backward):
    (x, weight, _), target = problem("cpu", torch.bfloat16)
    leaves = [t.requires_grad_() for t in (x, weight)[:trained]]
    function = on_operands(head(room, x.dtype), target, reduction=reduction)

    def count(step):
        with FlopCounterMode(display=False) as counter:
            step()
        return counter.get_total_flops() / (2 * TOKENS * FEATURES * CLASSES)

    loss = function(x, weight).sum()
    assert count(lambda: function(x, weight)) == forward
    assert count(lambda: torch.autograd.grad(loss, leaves)) == backward
    assert count(torch.no_grad()(lambda: function(x, weight))) == 1


@pytest.mark.parametrize("room", BUDGETS)
def test_a_second_backward_takes_its_own_gradient(device, room):
    operands, target = problem(device, torch.bfloat16)
    leaves = [t.requires_grad_() for t in operands]
    loss = on_operands(head(room, torch.bfloat16), target)(*leaves)
    first, second = (torch.autograd.grad(factor * loss, leaves, retain_graph=True) for factor in (1, 4))
    assert all(torch.equal(4 * a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("room", BUDGETS)
def test_fp16_gradients_wait_for_the_loss_scale(device, room):
    """Every class but the target has a probability that fp16 cannot hold."""
    x = torch.ones(TOKENS, FEATURES, device=device, dtype=torch.float16)
    weight = x.new_zeros(CLASSES, FEATURES)
    weight[0] = 18 / FEATURES
    loss = head(room, x.dtype)(x, weight.requires_grad_(), x.new_zeros(TOKENS, dtype=torch.long))
    (loss * 2**20).backward()
    expected = torch.full_like(weight[1:], 2**20 * math.exp(-18))
    torch.testing.assert_close(weight.grad[1:], expected, rtol=2e-3, atol=0)


def test_each_token_has_its_own_upstream_gradient(device):
    x, weight = torch.eye(2, device=device), torch.zeros(2, 2, device=device, requires_grad=True)
    losses = turbofan.linear_cross_entropy(
        x, weight, torch.tensor([-100, 1], device=device), reduction="none"
    )
    losses.backward(torch.tensor([0.0, 3.0], device=device))
    assert losses.tolist() == pytest.approx([0, math.log(2)])
    assert weight.grad.tolist() == [[0, 1.5], [0, -1.5]]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("room", BUDGETS)
def test_with_every_label_ignored_all_is_zero(device, reduction, room):
    operands, target = problem(device, torch.bfloat16)
    function = on_operands(head(room, torch.bfloat16), torch.full_like(target, -100), reduction=reduction)
    dloss = torch.full(SHAPE, math.nan, device=device) if reduction == "none" else operands[0].new_ones(())
    assert not any(t.any() for t in reference.results_and_gradients(function, operands, [dloss]))


def test_argmax_is_the_first_of_the_largest(device):
    """The logits are small integers, so there are many ties."""
    x, weight = (torch.randint(-1, 2, shape).to(device, torch.bfloat16) for shape in [(9, 4), (9001, 4)])
    target = torch.zeros(9, dtype=torch.long, device=device)
    for trains in (False, True):
        _, argmax = torch.ops.turbofan._head_loss(
            x.requires_grad_(trains), weight, target, returns_argmax=True
        )
        assert torch.equal(argmax, (x @ weight.T).argmax(1))


def test_no_features_and_no_classes(device):
    target = draw_target(device, (5,), 7)
    x, weight = (torch.ones(shape, device=device, requires_grad=True) for shape in [(5, 0), (7, 0)])
    loss = turbofan.linear_cross_entropy(x, weight, target)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(7))
    x, weight = (torch.ones(shape, device=device, requires_grad=True) for shape in [(5, 3), (0, 3)])
    turbofan.linear_cross_entropy(x, weight, torch.full_like(target, -100)).backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("room", ["dx", "none"])
def test_chunked_routes_compile(device, room):
    operands, target = problem(device, torch.bfloat16)
    function = on_operands(head(room, torch.bfloat16), target)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    dloss = [torch.tensor(0.3, device=device)]
    found = [reference.results_and_gradients(f, operands, dloss) for f in (function, compiled)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize(
    ("tokens", "dtype", "reduction"),
    [
        (8192, torch.bfloat16, "none"),
        (8192, torch.float16, "mean"),
        (40000, torch.bfloat16, "mean"),
        (40000, torch.bfloat16, "none"),
    ],
    ids=str,
)
def test_memory_is_bounded(tokens, dtype, reduction):
    x, weight = (torch.randn(rows, 1024, device="cuda", dtype=dtype) / 4 for rows in (tokens, 151936))
    target = draw_target("cuda", (tokens,), len(weight))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = turbofan.linear_cross_entropy(
        x.requires_grad_(), weight.requires_grad_(), target, reduction=reduction
    )
    loss.backward(torch.full_like(loss, 1024))
    assert torch.cuda.max_memory_allocated() - before <= (3 << 30) + x.nbytes + 3 * weight.nbytes

    last = x[-256:].detach().float().requires_grad_()
    loss_reference.linear_cross_entropy(
        last, weight.detach().float(), target[-256:], reduction="sum"
    ).backward()
    factor = 1024 / (target != -100).sum() if reduction == "mean" else 1024
    assert reference.snr(x.grad[-256:], factor * last.grad) > 35
