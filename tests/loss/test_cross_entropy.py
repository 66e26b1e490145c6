"""cross_entropy against float64, on rows of every width and alignment."""

import functools
import math

import pytest
import torch

import turbofan
from tests.loss import reference as loss_reference
from tests.loss.cases import DTYPES, EVERY_OPTION, draw_target, reads_targets, upstream
from tests.support import reference

pytestmark = pytest.mark.usefixtures("nan_filled_memory")


def check(logits, target, **options):
    """A single class has a gradient of 1 - 1, for which the upstream one gives the terms' size."""
    dloss = upstream(target, options.get("reduction"))
    functions = turbofan.cross_entropy, loss_reference.cross_entropy
    return reference.assert_matches(
        *(functools.partial(function, target=target, **options) for function in functions),
        [logits],
        [dloss],
        [0.0, reference.largest(dloss) * (logits.shape[-1] == 1)],
    )


def draw_logits(device, dtype, *shape):
    return (3 * torch.randn(shape)).to(device, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [1, 2, 7, 8, 13, 520, 1031, 4099, 50257])
def test_widths(device, dtype, classes):
    """Dense rows of an odd width start at every alignment."""
    logits, target = draw_logits(device, dtype, 9, classes), draw_target(device, (9,), classes)
    check(logits, target, reduction="none")
    check(logits, target, reduction="none", **EVERY_OPTION)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [16128, 32000, 50257, 128256, 151936, 262144, 1_000_003])
@pytest.mark.parametrize("device", ["cuda"])
def test_real_vocabularies(device, classes):
    logits, target = draw_logits(device, torch.bfloat16, 70, classes), draw_target(device, (70,), classes)
    check(logits, target)
    check(logits, target, reduction="none", **EVERY_OPTION)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_slices_whose_gradient_has_another_alignment(device, dtype):
    padded = draw_logits(device, dtype, 3, 5, 2112)
    check(padded[:, :-1, 3:2104], draw_target(device, (3, 4), 2101), reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("option", [{}, {"label_smoothing": 1.0}, {"softcap": 1e6}, {"z_loss": 0.1}], ids=str)
def test_options_and_reductions(device, reduction, option):
    logits, target = draw_logits(device, torch.float32, 3, 400, 11), draw_target(device, (3, 400), 11)
    if reduction == "none":
        logits, target = logits[:, :7], target[:, :7]
    check(logits, target.int(), reduction=reduction, **option)


@pytest.mark.parametrize("ignored", [-1, 0, 4, 2**40])
def test_any_ignore_index(device, ignored):
    target = torch.tensor([1, ignored, 3, ignored], device=device)
    check(draw_logits(device, torch.bfloat16, 4, 5), target, ignore_index=ignored)


def test_one_token_without_dimensions(device):
    check(draw_logits(device, torch.bfloat16, 19), torch.tensor(3, device=device), reduction="none")


def test_large_and_hidden_logits(device):
    logits, target = draw_logits(device, torch.float32, 6, 700), torch.full((6,), 650, device=device)
    check(logits + torch.tensor([[-1e30], [-1e4], [0], [88], [1e4], [1e30]], device=device), target)
    check(logits + 1e4, target, reduction="none", label_smoothing=0.3)
    check(logits.sort().values * 20, target, reduction="none")
    logits[:, :600] = -math.inf
    assert not check(logits, target)[1][:, :600].any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_ignored_tokens_give_zeros_whatever_they_hold(device, reduction, tokens):
    logits = torch.full((tokens, 21), math.nan, device=device, requires_grad=True)
    target = torch.full((tokens,), -100, device=device)
    loss = turbofan.cross_entropy(logits, target, reduction=reduction, **EVERY_OPTION)
    loss.backward(torch.full_like(loss, math.inf))
    assert not loss.any()
    assert not logits.grad.any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_logit_spoils_only_its_token(device, value):
    logits = draw_logits(device, torch.bfloat16, 3, 40)
    logits[1, 17] = value
    losses = turbofan.cross_entropy(logits, torch.zeros(3, dtype=torch.long, device=device), reduction="none")
    assert losses.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("wrong", [5, -1, 2**32 + 1, -(2**63)])
def test_a_target_out_of_range(device, wrong):
    logits = draw_logits(device, torch.bfloat16, 3, 5).requires_grad_()
    loss = functools.partial(turbofan.cross_entropy, logits, torch.tensor([1, wrong, 2], device=device))
    if reads_targets(device):
        with pytest.raises(ValueError, match=f"target has the value {wrong}; it must be from 0 to 4"):
            loss()
        return
    assert loss(reduction="none").isnan().tolist() == [False, True, False]
    loss().backward()
    assert logits.grad.isnan().sum(1).tolist() == [0, 5, 0]


def test_a_softcap_that_would_round_to_none_is_refused(device):
    with pytest.raises(ValueError, match="softcap is 1e-50; it must be positive"):
        turbofan.cross_entropy(torch.ones(3, device=device), torch.tensor(0, device=device), softcap=1e-50)


def test_a_second_backward_gives_the_same(device):
    logits = draw_logits(device, torch.bfloat16, 4, 30).requires_grad_()
    loss = turbofan.cross_entropy(logits, draw_target(device, (4,), 30))
    assert torch.equal(*(torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in "ab"))


def test_no_tokens_return_at_once(device):
    logits = torch.empty(0, 2**50, device=device, requires_grad=True)
    loss = turbofan.cross_entropy(logits, torch.empty(0, dtype=torch.long, device=device))
    loss.backward()
    assert loss == 0
