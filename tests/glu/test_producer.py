"""A gated linear unit that quantises its result gives the bits of the quantiser on that result."""

import math

import pytest
import torch

from tests.glu.cases import as_for_a_gemm, produce
from tests.glu.reference import ACTIVATIONS
from tests.quantize.cases import BF16, E2M1, FP16, FP32, layout, varied
from tests.quantize.reference import RECIPES
from tests.support.watcher import Watcher

OPS = torch.ops.turbofan
NO_COPIES = layout(0, "tensorwise", (), (), False)
# Whole tiles, ragged rows, halves that end inside a tile, and rows that are not whole packets.
SHAPES = [(256, 128), (131, 256), (70, 136), (5, 13)]


def inputs(device, backward, rows, n, dtype=BF16):
    h = varied((rows, 2 * n), device, FP32).clamp(-30, 30).to(dtype)
    return h, torch.randn(rows, n).to(device, dtype) if backward else None


def assert_same_bits(found, expected):
    """Any NaN is as good as another."""
    for actual, wanted in zip(found, expected, strict=True):
        if wanted is None or wanted.element_size() > 1:
            torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True, check_stride=True)
        else:
            assert torch.equal(actual.view(torch.uint8), wanted.view(torch.uint8))


def check(h, dy, wanted, amax=None, seed=None, values=False, **options):
    with Watcher():
        plain, dbias, *_ = produce(h, dy, NO_COPIES, **options)
        found = produce(h, dy, wanted, amax=amax, seed=seed, values=values, **options)
    copies = OPS._quantize(plain.flatten(0, -2), wanted, amax=amax, seed=seed)
    assert_same_bits(found, [plain if values else None, dbias, *copies])


both_ways = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


@both_ways
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(device, backward, recipe):
    for shape in [*SHAPES, *[(4100, 1408)] * (device == "cuda")]:
        check(*inputs(device, backward, *shape), as_for_a_gemm(recipe, int(backward)))


@both_ways
@pytest.mark.parametrize("amax", [1e4, 2.0, 1e-12, 0.0, math.inf, math.nan])
def test_delayed_scaling_also_saturates_or_does_without(device, backward, amax):
    given = torch.tensor(amax, device=device)
    for shape in [*SHAPES, *[(4100, 1408)] * (device == "cuda")]:
        check(*inputs(device, backward, *shape), as_for_a_gemm("tensorwise"), given)


@both_ways
@pytest.mark.parametrize("seed", range(12))
def test_random_requests(device, backward, seed):
    generator = torch.Generator().manual_seed(2 * seed + backward)

    def one_of(*choices):
        return choices[torch.randint(len(choices), (), generator=generator)]

    recipe = [*RECIPES, "delayed", "delayed"][seed % 6]
    h, dy = inputs(device, backward, *one_of(*SHAPES, *SHAPES[:2]), one_of(BF16, BF16, FP16, FP16, FP32))
    padding = one_of([1, 1], [16, 16], [128, 128], [48, 384])
    copies = one_of((padding, padding), (padding, ()), ((), padding))
    check(
        one_of(h, torch.cat([h, h], 1)[:, : h.shape[1]]),
        dy,
        layout(one_of(0, 1, 2, 3), recipe.replace("delayed", "tensorwise"), *copies, one_of(False, True)),
        torch.tensor(one_of(50.0, 50.0, 0.0), device=device) if recipe == "delayed" else None,
        values=one_of(False, True),
        bias=one_of(None, torch.randn_like(h[0])),
        activation=one_of(*ACTIVATIONS),
        interleaved=one_of(False, True),
    )


@both_ways
@pytest.mark.parametrize("recipe", [*RECIPES, "delayed"])
def test_a_result_that_is_not_finite_spoils_its_scale(device, backward, recipe):
    h, dy = inputs(device, backward, 130, 128)
    h[129, 5], h[129, 133] = 30, math.inf
    amax = torch.tensor(9.0, device=device) if recipe == "delayed" else None
    wanted = as_for_a_gemm(recipe.replace("delayed", "tensorwise"))
    check(h, dy, wanted, amax)
    assert produce(h, dy, wanted, amax=amax)[3].isnan().any()


@both_ways
def test_mxfp4_transposed_inputs_and_empty_ones(device, backward):
    h, dy = inputs(device, backward, 6, 128)
    check(
        h, dy, layout(E2M1, "blockwise", [32, 32], [32, 32], False, False, True), seed=h.new_ones(()).long()
    )
    h, dy = (t if t is None else t.unflatten(0, (2, 3)).transpose(0, 1) for t in (h, dy))
    for recipe in RECIPES:
        check(h, dy, as_for_a_gemm(recipe), bias=h[0, 0])
        for shape in ((0, 128), (3, 0)):
            check(*inputs(device, backward, *shape), as_for_a_gemm(recipe))


@pytest.mark.gpu
@pytest.mark.huge
@both_ways
def test_offsets_past_2_to_the_31(backward):
    h, dy = (t if t is None else t.repeat(4097, 1) for t in inputs("cuda", backward, 128, 4096))
    wanted = as_for_a_gemm("blockwise")
    _, _, data, _, data_t, _, _ = produce(h, dy, wanted)
    _, _, last, _, last_t, _, _ = produce(h[-128:], dy if dy is None else dy[-128:], wanted)
    assert_same_bits([data[-128:], data_t[:, -128:]], [last, last_t])


@pytest.mark.compiled
def test_opcheck(device):
    h, dy = inputs(device, True, 5, 8)
    wanted = [*as_for_a_gemm("blockwise")[:-1], 1]  # as bytes, which torch can compare
    arguments = (h, h[0].clone(), dy, 0, 1.0, None, 0.0, False, wanted, 0, None, None, False, True)
    assert set(torch.library.opcheck(OPS._glu_produce.default, arguments).values()) == {"SUCCESS"}
