"""moe_route, beyond the table of promises."""

import math
import re

import pytest
import torch

import turbofan
from tests.attention.cases import BF16, FP16, FP32, Maker
from tests.dtensor.checks import compare, mesh_of, randn
from tests.promises.calls import run, waves
from tests.router import reference
from tests.router.promises import ROWS
from turbofan.ops._router import MOST_EXPERTS

INF = math.inf


def check(logits, top_k, **options):
    given = {"logits": logits, "top_k": top_k} | options
    found = run(ROWS[0], given)
    reference.judge(given, found, waves)
    return found


def route(device, logits, top_k, bias=None, **options):
    logits, bias = (t and torch.tensor(t, dtype=FP32, device=device) for t in ([logits], bias))
    weights, experts = turbofan.moe_route(logits.requires_grad_(), top_k, bias=bias, **options)
    (dlogits,) = torch.autograd.grad(weights, logits, waves(weights))
    return weights[0].tolist(), experts[0].tolist(), dlogits[0]


@pytest.mark.parametrize(
    ("experts", "top_k", "dtype"),
    [
        *[(1, 1, FP32), (8, 2, BF16), (32, 32, FP16), (33, 5, FP32), (128, 8, BF16), (129, 70, FP32)],
        *[(256, 8, FP16), (257, 1, BF16), (MOST_EXPERTS, 10, FP32), (MOST_EXPERTS, MOST_EXPERTS, BF16)],
    ],
    ids=str,
)
def test_sizes(device, experts, top_k, dtype):
    make, tokens = Maker(device, dtype), 9001 if device == "cuda" else 3 if top_k > 100 else 41
    check(make.normal(tokens, experts), top_k)
    check(make.normal(3, experts), top_k, score="sigmoid", bias=make.normal(experts))


@pytest.mark.parametrize("score", reference.SCORES)
@pytest.mark.parametrize("normalize", [True, False])
def test_scores_biases_and_groups(device, score, normalize):
    make = Maker(device, FP32)
    logits, bias = 3 * make.normal(7, 3, 72), make.normal(72, dtype=BF16) / 32
    for steering in (
        {},
        {"bias": bias},
        {"groups": 6, "top_groups": 2},
        {"bias": bias, "groups": 8, "top_groups": 3, "group_top_k": 9},
        {"bias": bias, "groups": 72, "top_groups": 7},
    ):
        check(logits, 5, score=score, normalize=normalize, scale=2.5, **steering)


@pytest.mark.parametrize("score", reference.SCORES)
def test_ties_go_to_the_lower_index(device, score):
    """An expert that was struck out with -inf would be chosen again where the rest are -inf too."""
    weights, experts, _ = route(device, [0.0, -0.0] * 3, 3, score=score)
    assert (weights, experts) == (pytest.approx([1 / 3] * 3), [0, 1, 2])
    weights, experts, _ = route(device, [0] * 6, 3, [-INF, -INF, 0, -INF, -INF, -INF], score=score)
    assert (weights, experts) == (pytest.approx([1 / 3] * 3), [2, 0, 1])
    assert route(device, [0] * 6, 3, score=score, groups=3, top_groups=2)[1] == [0, 1, 2]
    coarse = Maker(device, BF16).normal(20, 200).round()
    check(coarse, 40, score=score)


def test_a_dropped_group_loses_even_to_a_bias_of_minus_infinity(device):
    bias = [0, 0, 0, -INF, 1, -INF]
    assert route(device, [0] * 6, 3, bias, groups=2, group_top_k=1)[1] == [4, 3, 5]


@pytest.mark.parametrize("score", reference.SCORES)
@pytest.mark.parametrize("normalize", [True, False])
def test_a_logit_of_minus_infinity_has_no_weight_and_no_gradient(device, score, normalize):
    for logits, chosen in (([-INF, 1, -INF, 2], [3, 1, 0]), ([-INF] * 4, [0, 1, 2])):
        weights, experts, dlogits = route(device, logits, 3, score=score, normalize=normalize)
        assert experts == chosen
        assert [weight > 0 for weight in weights] == [logits[expert] > -INF for expert in experts]
        assert weights[-1] == dlogits[0] == dlogits[2] == 0
        assert dlogits.isfinite().all()


def test_a_softmax_is_normalized_over_chosen_scores_that_underflow(device):
    weights, experts, _ = route(device, [0, -500, -500], 2, [-INF, 0, 0])
    assert (weights, experts) == (pytest.approx([0.5, 0.5]), [1, 2])


@pytest.mark.parametrize("score", reference.SCORES)
@pytest.mark.parametrize("steering", [{}, {"groups": 5, "top_groups": 2}], ids=["plain", "groups"])
def test_a_nan_spoils_its_own_token_and_no_index(device, score, steering):
    logits = Maker(device, FP32).normal(4, 35)
    logits[0, 20], logits[1], logits[2, ::2] = -math.nan, math.nan, INF
    weights, experts = turbofan.moe_route(logits, 9, score=score, **steering)
    assert all(len(set(row) & set(range(35))) == 9 for row in experts.tolist())
    assert weights[:2, 0].isnan().all()
    assert torch.equal(weights[3], turbofan.moe_route(logits[3], 9, score=score, **steering)[0])


def test_the_bias_gets_no_gradient():
    bias = torch.zeros(4, requires_grad=True)
    assert not turbofan.moe_route(torch.zeros(2, 4), 2, bias=bias)[0].requires_grad


@pytest.mark.parametrize(
    ("experts", "options", "words"),
    [
        (MOST_EXPERTS + 1, {}, f"experts in logits is 1025; it must be from 1 to {MOST_EXPERTS}"),
        (0, {}, "experts in logits is 0"),
        (8, {"top_k": 0}, "top_k is 0"),
        (8, {"top_k": 9}, "top_k is 9; it must be from 1 to 8"),
        (8, {"groups": 3}, "groups is 3"),
        (8, {"groups": 0, "top_groups": 0, "group_top_k": 0}, "groups is 0"),
        (8, {"top_groups": 2}, "top_groups is 2"),
        (8, {"groups": 8}, "top_k is 2; it must be from 1 to 1, the experts in top_groups groups"),
        (8, {"groups": 2, "group_top_k": 5}, "group_top_k is 5; it must be from 1 to 4"),
    ],
)
def test_limits(experts, options, words):
    for device in ("cpu", "meta"):
        with pytest.raises(ValueError, match=re.escape(words)):
            turbofan.moe_route(torch.zeros(3, experts, device=device), **{"top_k": 2} | options)


def test_no_tokens_in_a_huge_shape(device):
    logits = torch.empty(2**50, 0, 8, device=device, requires_grad=True)
    weights, experts = turbofan.moe_route(logits, 2)
    assert weights.shape == experts.shape == (2**50, 0, 2)
    assert torch.autograd.grad(weights, logits, weights)[0].shape == logits.shape


def shardings(device):
    mesh, logits, bias = mesh_of(device), randn(device, 4, 3, 10), randn(device, 10)

    def routed(logits):
        return turbofan.moe_route(logits, 3, score="sigmoid", bias=bias)

    compare(routed, {"logits": (logits, "01")}, mesh, results="01 01", gradients={"logits": "01"})
    compare(routed, {"logits": (logits, "02")}, mesh, results="0R 0R", collectives=None)


def test_dtensors(ranks, device):
    ranks(4, device).run(shardings, device)
