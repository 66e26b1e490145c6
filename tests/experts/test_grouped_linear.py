"""Every element of grouped_linear's result and gradients."""

import math

import pytest
import torch

import turbofan
from tests.attention.cases import BF16, FP16, FP32, GPU, Maker, on_gpu
from tests.experts import reference
from tests.experts.cases import EDGES, RECIPES, assert_accurate, grouped, results_of, transposed
from tests.linear.reference import FP8, assert_same_products
from tests.promises.calls import assert_same, waves, with_tensors

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

WIDTHS = [(8, 8), (136, 264), (320, 136), (64, 768), (33, 17), (1, 1)]  # k and n
PRECISIONS = [None, *RECIPES]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_groups_around_a_tile(make, widths, is_transposed):
    given = grouped(make, EDGES, *widths, rest=70)
    if is_transposed:
        given["weight"] = transposed(given["weight"])
    found = assert_accurate(given)
    assert found["weight"].stride() == given["weight"].stride()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    "sizes", [[200], [0, 0, 0, 600, 0], [3] * 70, [0] * 299 + [9]], ids=["one", "skewed", "many", "last"]
)
def test_any_spread_of_rows(make, sizes):
    given = grouped(make, sizes, 40, 24)
    del given["bias"]
    assert_accurate(given | {"group_sizes": given["group_sizes"].long()})


def assert_fp8_products(given, recipe):
    found = results_of(given | recipe.options)
    on_cpu = with_tensors(torch.Tensor.cpu, given)
    expected = reference.fp8_grouped_linear(recipe, **on_cpu, dy=waves(found[0]).cpu())
    assert_same_products([*found.values()], expected)


def unevenly_scaled(given):
    """A scale that is read for another row, column or group then shows."""

    def uneven(t):
        for dim, size in enumerate(t.shape):
            t = t * torch.randint(1, 4, (size, *[1] * (t.dim() - dim - 1))).to(t)
        return t / 4

    return given | {name: uneven(given[name]) for name in ("x", "weight")}


@pytest.mark.parametrize("recipe", FP8, ids=str)
@pytest.mark.parametrize("widths", [(136, 264), (33, 17)], ids=str)
def test_fp8_is_exact_on_each_groups_quantised_operands(make, widths, recipe):
    assert_fp8_products(unevenly_scaled(grouped(make, EDGES, *widths, rest=70)), recipe)


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize("recipe", FP8[::2] + FP8[-1:], ids=str)
def test_fp8_with_a_transposed_weight(make, recipe):
    given = unevenly_scaled(grouped(make, [3, 0, 130], 144, 160))
    assert_fp8_products(given | {"weight": transposed(given["weight"])}, recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_scale_spans_two_groups(make, recipe):
    given = grouped(make, [70, 70], 32, 16) | {"recipe": recipe}
    calm = results_of(given)
    given["x"][70:] *= 2**20
    given["weight"][1] *= 2**20
    loud = results_of(given)
    for key, count in ((0, 70), ("x", 70), ("weight", 1)):
        assert torch.equal(loud[key][:count], calm[key][:count])


@pytest.mark.parametrize("recipe", PRECISIONS)
@pytest.mark.parametrize("sizes", [[2, 0, 3], [0, 0, 0]], ids=str)
def test_empty_groups_and_spare_rows_are_written_and_never_read(make, sizes, recipe):
    x, weight = (torch.ones(shape, dtype=make.dtype, device=make.device) for shape in [(8, 16), (3, 16, 16)])
    x[5:] = math.nan
    given = {"x": x, "weight": weight, "group_sizes": make.ints(sizes), "recipe": recipe}
    found = results_of(given, incoming=lambda y: x)
    rows = torch.zeros_like(x)
    rows[: sum(sizes)] = 16
    assert_same(found, {0: rows, "x": rows, "weight": weight * make.ints(sizes).view(3, 1, 1)}, exact=True)


@pytest.mark.parametrize("recipe", PRECISIONS)
@pytest.mark.parametrize(("rows", "k", "n"), [(0, 8, 8), (5, 0, 8), (5, 8, 0)])
def test_sums_of_no_terms(make, rows, k, n, recipe):
    given = grouped(make, [0, rows], k, n)
    assert_same(results_of(given | {"recipe": recipe}), results_of(given, reference.grouped_linear))


BAD_SIZES = [[4, -1, 2], [4, 4, 1], [2**31 - 1] * 3, [-(2**31), 9, 1]]


@pytest.mark.parametrize("where", ["cpu", GPU])  # not `device`: the emulator's CPU is a GPU
@pytest.mark.parametrize("sizes", BAD_SIZES, ids=str)
def test_bad_sizes_are_named_on_the_cpu_and_when_debugging(where, monkeypatch, sizes):
    make = Maker(where, BF16)
    if where != "cpu":
        monkeypatch.setenv("TURBOFAN_DEBUG", "1")
    with pytest.raises(ValueError, match=r"group_sizes\[\d\]"):
        turbofan.grouped_linear(**grouped(make, [2, 3, 3], 16, 8) | {"group_sizes": make.ints(sizes)})


@on_gpu
@pytest.mark.parametrize("recipe", PRECISIONS)
@pytest.mark.parametrize("sizes", BAD_SIZES, ids=str)
def test_bad_sizes_read_nothing_around_the_tensors(make, sizes, recipe):
    given = grouped(make, [2, 3, 3], 16, 8) | {"group_sizes": make.ints(sizes), "recipe": recipe}
    for name in ("x", "weight"):
        around = torch.full_like(given[name], math.nan)
        given[name] = torch.stack([around, given[name], around])[1]
    assert all(t.isfinite().all() for t in results_of(given).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.empty(0, 8, 8)}, "weight has 0 matrices"),
        ({"weight": torch.empty(65537, 0, 8)}, "it must have from 1 to 65536"),
        ({"x": torch.empty(2**50, 0)}, r"no size may be over 2\^30"),
        ({"format": "hybrid"}, "format is 'hybrid'; it needs a recipe"),
        ({"recipe": "blockwise_2d"}, "recipe is 'blockwise_2d'"),
    ],
)
def test_limits(change, message):
    given = {"x": torch.ones(2, 8), "weight": torch.ones(1, 8, 8), "group_sizes": torch.tensor([2])}
    with pytest.raises(ValueError, match=message):
        turbofan.grouped_linear(**given | change)
