"""The private operators under Megatron's router. tests/megatron/test_router.py holds them to Megatron's."""

import pytest
import torch

from tests.attention.cases import BF16, FP16, FP32, Maker
from tests.promises.calls import waves
from tests.router import reference as router_reference
from tests.support import reference
from turbofan.ops._router import balanced_route, gating

TOP_K, COEFFICIENTS = 3, [0.5, 2.0, 1.5, 0.25]


def routed(logits, score, bias, padding, history, dense):
    """The weights, the loss and the loads."""
    choice = (TOP_K, score, False, bias, 1, 1, 1.0, dense, padding, True)
    results = balanced_route(
        logits, *choice, COEFFICIENTS, False, 1, "", 1, "", history, history.new_ones(())
    )
    return results[0], results[3], results[6]


def definition(logits, score, bias, padding, history, dense):
    size, batch = logits.shape[-1], logits.shape[1]
    experts = router_reference.choose(logits, TOP_K, score, bias)
    weights = router_reference.weigh(logits, experts, score)
    if dense:
        weights = torch.zeros_like(logits).scatter(-1, experts, weights.to(logits.dtype))
    wide, kept = logits.to(torch.promote_types(logits.dtype, FP32)), ~padding[..., None]
    scores = router_reference.SCORES[score](wide)
    probabilities = (scores / scores.sum(-1, keepdim=True) * kept).sum(0)
    picks, loads = (
        (torch.zeros_like(wide).scatter(-1, chosen, 1) * kept).sum(0)
        for chosen in (router_reference.best(logits, TOP_K), experts)
    )
    tokens, factor = kept.sum().item(), size / TOP_K
    losses = (
        factor / tokens**2 * (probabilities * picks.sum(0)).sum(),
        factor / (tokens // batch) ** 2 * (probabilities * picks).sum() / batch,
        factor / tokens**2 * (probabilities * (picks.sum(0) + history) / 2).sum(),
        (wide.logsumexp(-1, keepdim=True).square() * kept).sum() / tokens,
    )
    loss = sum(coefficient * loss for coefficient, loss in zip(COEFFICIENTS, losses, strict=True))
    return weights.flatten(0, 1), loss[None], loads.sum(0).long()


@pytest.mark.parametrize(
    ("experts", "batch", "score", "dtype", "dense"),
    [
        (6, 1, "softmax", FP32, False),
        (128, 3, "softmax", BF16, True),
        (130, 2, "sigmoid", FP32, True),
        (40, 17, "sqrtsoftplus", FP16, True),
        (1024, 2, "sigmoid", FP32, False),
    ],
    ids=str,
)
def test_losses_and_loads(device, experts, batch, score, dtype, dense):
    make, length = Maker(device, dtype), 1500 if device == "cuda" else 70 if experts < 200 else 9
    logits, padding = make.normal(length, batch, experts), make.coins(length, batch, chance=0.2)
    bias = None if score == "softmax" else make.normal(experts) / 4
    rest = (score, bias, padding, make.normal(experts, dtype=FP32).abs(), dense)
    weights, loss, loads = routed(logits, *rest)
    assert torch.equal(loads, definition(logits, *rest)[2])
    assert torch.equal(loss, routed(logits, *rest)[1])
    for grads in ([waves(weights), loss.new_full([1], 30)], [None, loss.new_ones(1)], [waves(weights), None]):
        reference.assert_matches(
            lambda t: routed(t, *rest)[:2], lambda t: definition(t, *rest)[:2], [logits], grads
        )


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (3, 2)], ids=str)
def test_without_a_counted_token_the_loss_is_zero(device, shape):
    logits = torch.randn(*shape, 4, device=device, requires_grad=True)
    padding, history = torch.ones(shape, dtype=torch.bool, device=device), logits.new_ones(4)
    _, loss, loads = routed(logits, "softmax", None, padding, history, False)
    assert not any(t.any() for t in (loss, loads, *torch.autograd.grad(loss, logits)))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("tokens", "experts", "features"), [(0, 4, 8), (3, 5, 700), (250, 16, 24)])
def test_gating_is_as_exact_as_fp32_products(device, dtype, tokens, experts, features):
    """Rounding dlogits to 16 bits, or to TF32, would show: its terms cancel."""
    make = Maker(device, dtype)
    inputs = [
        100 + make.normal(tokens, 2, features),
        100 + make.normal(experts, features),
        make.normal(experts),
    ]
    inputs[0][..., ::2] *= -1  # tensor cores cut sums toward zero, which adds up under one sign
    dlogits = make.normal(tokens, 2, experts, dtype=FP32) / 16
    for dim in (1, 2):
        dlogits -= dlogits.mean(dim, keepdim=True)

    def widened(*factors):
        return torch.nn.functional.linear(*(t.to(torch.promote_types(t.dtype, FP32)) for t in factors))

    reference.assert_matches(gating, widened, inputs, [dlogits], [100.0**2 * features, 0, 0, 1])


def test_both_operators_can_be_compiled(fresh_compiler):
    make = Maker("cpu", BF16)
    inputs = [make.normal(5, 2, 8), make.normal(6, 8), make.normal(6)]
    rest = ("sigmoid", make.normal(6), make.coins(5, 2, chance=0.2), torch.ones(6), False)

    def step(*factors):
        return routed(gating(*factors), *rest)[:2]

    grads = [waves(t) for t in step(*inputs)]
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    found, expected = (reference.results_and_gradients(f, inputs, grads) for f in (compiled, step))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
