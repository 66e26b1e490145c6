"""The benchmarks' shapes, and sizes past 32-bit offsets, beside a torch product for each expert."""

import pytest
import torch

from tests.attention.cases import BF16, Maker, on_gpu
from tests.experts import reference
from tests.experts.cases import RECIPES, grouped, mixture, name_of, results_of

pytestmark = [on_gpu, pytest.mark.large]


class OnDevice(Maker):
    def normal(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)


@pytest.fixture
def make(device):
    return OnDevice(device, BF16)


def assert_each_row_is_near(given, recipe):
    """One wrong tile, or one wrong step of a long sum, moves its rows by more than this allows."""
    dy = {}

    def incoming(y):
        return dy.setdefault(0, torch.randn_like(y))

    expected = results_of(given, getattr(reference, name_of(given)), incoming=incoming)
    found = results_of(given | {"recipe": recipe}, incoming=incoming)
    in_a_row, overall = (0.4, 0.09) if recipe else (0.05, 0.015)
    for key, t in found.items():
        errors, sizes = (u.norm(dim=-1, dtype=torch.float32) for u in (t - expected[key], expected.pop(key)))
        assert (errors <= in_a_row * sizes.clamp(min=sizes.mean())).all(), key
        assert errors.norm() <= overall * sizes.norm(), key
    again = results_of(given | {"recipe": recipe}, incoming=incoming)
    assert all(torch.equal(again[key], t) for key, t in found.items())


def routed(make, tokens, d, n, count, top_k, biases=False):
    experts = torch.rand(tokens, count, device=make.device).topk(top_k).indices
    return mixture(make, experts, count, d, n, biases)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_many_more_tiles_than_sms(make, recipe):
    sizes = torch.randint(0, 700, (60,)).tolist()
    assert_each_row_is_near(grouped(make, sizes, 520, 1288, rest=200), recipe)
    assert_each_row_is_near(routed(make, 5000, 776, 328, 24, 4, biases=True), recipe)


SHAPES = {
    "qwen3": (8192, 2048, 768, 128, 8),
    "qwen3, one rank": (8192, 2048, 768, 16, 8),
    "fine-grained": (24576, 1536, 256, 128, 8),
    "mixtral": (8192, 4096, 14336, 8, 2),
    "gpt-oss": (4096, 2880, 2880, 32, 4, True),
    "weights past 2^31": (2048, 4096, 2048, 130, 2),
    "rows past 2^31": (135000, 2048, 1024, 8, 8),
}


@pytest.mark.huge
@pytest.mark.parametrize("recipe", [None, "blockwise"])
@pytest.mark.parametrize("shape", SHAPES)
def test_layers(make, shape, recipe):
    assert_each_row_is_near(routed(make, *SHAPES[shape]), recipe)
