"""Every element of moe_experts' result and gradients."""

import math

import pytest
import torch

from tests.attention.cases import BF16, FP16, FP32
from tests.experts import reference
from tests.experts.cases import (
    EDGES,
    GPT_OSS,
    RECIPES,
    assert_accurate,
    mixture,
    results_of,
    routes_with,
    transposed,
)
from tests.linear.reference import FP8
from tests.promises.calls import assert_same, waves, with_tensors
from tests.support.gpus import GPUS, as_if_on
from tests.support.reference import snr

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

WIDTHS = [(8, 8), (136, 264), (320, 64), (64, 768), (33, 17)]  # d and n
UNITS = {
    "silu": {},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh", "offset": 0.5},
    "gpt-oss": GPT_OSS,
}


def with_transposed_weights(given):
    return given | {name: transposed(given[name]) for name in ("gate_up", "down")}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("biases", [False, True], ids=["plain", "biases"])
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_experts_around_a_tile(make, widths, biases):
    assert_accurate(mixture(make, routes_with(EDGES, 4), len(EDGES), *widths, biases))


@pytest.mark.large
@pytest.mark.parametrize("dtype", [BF16], ids=str)
def test_wide_experts_gather_in_advance(make):
    assert_accurate(mixture(make, routes_with([3, 0, 5], 2), 3, 8, 8192, True))


@pytest.mark.parametrize("widths", WIDTHS[1:3], ids=str)
def test_transposed_weights_get_transposed_gradients(make, widths):
    given = with_transposed_weights(mixture(make, routes_with(EDGES, 4), len(EDGES), *widths))
    found = assert_accurate(given)
    assert all(found[name].stride() == given[name].stride() for name in ("gate_up", "down"))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("unit", UNITS)
def test_activations(make, unit):
    """The pre-activations are exact in every dtype, so all agree on which are past the limit."""
    given = mixture(make, routes_with([40, 0, 150], 2), 3, 24, 72)
    given |= {name: given[name].sign() / 2 for name in ("x", "gate_up")}
    assert_accurate(given | {"gate_up_bias": given["gate_up_bias"].sign() / 8} | UNITS[unit])


ROUTINGS = {
    "half to one expert": lambda: routes_with([300, *[20] * 15], 2),
    "most experts empty": lambda: routes_with([0] * 5 + [90] + [0] * 9 + [7], 2),
    "one route each": lambda: routes_with([9] * 16, 1),
    "one token": lambda: torch.arange(16).view(1, 16),
    "one expert again and again": lambda: torch.full((30, 5), 3),
    "out of range": lambda: torch.tensor([-1, 16, 2, -(2**40), 2**32 + 1, 15, 2**31])[
        torch.randint(7, (40, 3))
    ],
    "no route": lambda: torch.full((30, 2), -1),
    "top 0": lambda: torch.zeros(30, 0, dtype=torch.int32),
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing(make, routing):
    given = mixture(make, ROUTINGS[routing](), 16, 40, 24)
    found = assert_accurate(given)
    for expert in set(range(16)) - set(given["experts"].flatten().tolist()):
        assert not any(found[name][expert].any() for name in ("gate_up", "down", "gate_up_bias", "down_bias"))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_what_has_no_route_is_not_read(make, recipe):
    given = mixture(make, torch.tensor([[0, -1], [-1, 2], [-1, 3]]), 3, 16, 8) | {"recipe": recipe}
    expected = results_of(given)
    given["weights"][given["experts"] < 0] = math.nan
    given["x"][2] = given["weights"][2] = given["gate_up"][1] = given["down"][1] = math.nan
    given["gate_up_bias"][1] = given["down_bias"][1] = math.nan
    found = results_of(given, incoming=lambda y: waves(y).index_fill(0, make.ints([2]).long(), math.nan))
    assert_same(found, expected, exact=True)
    assert not any(found[key][2].any() for key in (0, "x", "weights"))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize(("tokens", "d", "n"), [(0, 8, 8), (5, 0, 8), (5, 8, 0)])
def test_sums_of_no_terms(make, tokens, d, n, recipe):
    given = mixture(make, torch.ones(tokens, 2, dtype=torch.int32), 2, d, n)
    assert_same(results_of(given | {"recipe": recipe}), assert_accurate(given), exact=True)


def assert_near_fp8_reference(given, recipe):
    """A last bit of one product can move the next one's operand by a step of FP8, or its scale. Even so,
    the results are far nearer to this reference than the 20 to 25 dB of an unquantised one."""
    found = results_of(given | recipe.options)
    expected = reference.fp8_moe_experts(
        recipe, waves(found[0]).cpu(), **with_tensors(torch.Tensor.cpu, given)
    )
    for (key, actual), wanted in zip(found.items(), expected, strict=True):
        assert snr(actual, wanted) > 30, key
        torch.testing.assert_close(actual.cpu().double(), wanted, rtol=0, atol=wanted.abs().max().item() / 8)


@pytest.mark.parametrize("recipe", FP8, ids=str)
@pytest.mark.parametrize("widths", [(136, 264), (33, 17)], ids=str)
def test_fp8_on_each_experts_quantised_operands(make, widths, recipe):
    given = mixture(make, routes_with(EDGES, 4), len(EDGES), *widths)
    given["x"] *= torch.randint(1, 5, (len(given["x"]), 1)).to(given["x"]) / 2
    assert_near_fp8_reference(given, recipe)


@pytest.mark.parametrize("dtype", [FP16], ids=str)
@pytest.mark.parametrize("recipe", FP8[::2] + FP8[-1:], ids=str)
def test_fp8_with_transposed_weights(make, recipe):
    given = with_transposed_weights(mixture(make, routes_with([3, 0, 130], 2), 3, 144, 128))
    assert_near_fp8_reference(given | UNITS["gelu_tanh"], recipe)


@pytest.mark.parametrize("format", ["e4m3", "hybrid"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_is_near_float64(make, recipe, format):
    """Without biases, so that the backward writes only FP8 copies."""
    given = mixture(make, routes_with([140, 0, 70], 2), 3, 256, 128, biases=False)
    exact = results_of(
        with_tensors(lambda t: t.double() if t.is_floating_point() else t, given), reference.moe_experts
    )
    for key, t in results_of(given | {"recipe": recipe, "format": format}).items():
        assert 19 < snr(t, exact[key]) < 30, key


@pytest.mark.parametrize("recipe", RECIPES)
def test_fnuz(recipe, make):
    """Its range is smaller, so the same values round differently."""
    given = mixture(make, routes_with([20, 0, 30], 2), 3, 32, 16) | {"recipe": recipe, "format": "hybrid"}
    expected = results_of(given)
    with as_if_on(GPUS["MI300"]):
        found = results_of(given)
    assert all(snr(t, expected[key]) > 17 for key, t in found.items())
    assert not torch.equal(found[0], expected[0])
