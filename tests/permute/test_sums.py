"""Sums of rows for each token, group and target, and dot products of rows.

The tests do without the `make` fixture, with which the emulator would leave fp32 out.
"""

import math

import pytest
import torch

import turbofan  # noqa: F401
from tests.attention.cases import Maker
from tests.permute import reference
from tests.support.reference import assert_accurate

ops = torch.ops.turbofan
DTYPE_CODES = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}  # c10::ScalarType
pytestmark = [
    pytest.mark.usefixtures("nan_filled_memory"),
    pytest.mark.parametrize("dtype", DTYPE_CODES, ids=str),
]

LAYOUTS = {
    "dense": lambda make, rows, cols: make.normal(rows, cols),
    "padded": lambda make, rows, cols: make.normal(rows, cols + 16)[:, 8:-8],
    "misaligned": lambda make, rows, cols: make.normal(rows, cols + 8)[:, 1:-7],
    "transposed": lambda make, rows, cols: make.normal(cols, rows).t(),
}
WIDTHS = [(0, "dense"), (1, "dense"), (37, "dense"), (1064, "dense"), *((40, layout) for layout in LAYOUTS)]


def assert_rounded_once(actual, definition, *inputs):
    """The unfused result is the one in fp32, whatever the dtype."""
    exact, unfused = (definition(*(t.to(dtype) for t in inputs)) for dtype in (torch.float64, torch.float32))
    assert_accurate("result", actual, exact, unfused)


@pytest.mark.parametrize(("cols", "layout"), WIDTHS)
def test_combine(device, dtype, cols, layout):
    """NaNs stand in the rows that no route names, and in the weights of what is no route."""
    make = Maker(device, dtype)
    for top_k in (0, 1, 2, 3, 8, 11):
        rows, values = LAYOUTS[layout](make, 30, cols), torch.randn(30, device=make.device)
        rows[0] = values[0] = math.nan
        places = torch.randint(1, 34, (13, top_k), device=make.device, dtype=torch.int32)
        places[places > 31] = -1
        weights = torch.randn(places.shape, device=make.device)
        spoilt = weights.where((places >= 0) & (places < 30), math.nan)

        y, route_values = ops._combine(rows, places, spoilt, values)
        assert_rounded_once(y, lambda r, w, places=places: reference.combine(r, places, w), rows, weights)
        assert torch.equal(route_values, reference.rows_at(values, places))
        y, _ = ops._combine(rows, places, None, None)
        assert_rounded_once(y, lambda r, places=places: reference.combine(r, places), rows)


@pytest.mark.parametrize(("cols", "layout"), WIDTHS)
def test_row_dots(device, dtype, cols, layout):
    make = Maker(device, dtype)
    x, rows = make.normal(13, cols), LAYOUTS[layout](make, 6, cols)
    places = torch.randint(-1, 7, (3, 13), device=make.device).t()
    places[0, 0] = 2**32
    dots = ops._row_dots(x, rows, places)
    assert dots.dtype == torch.float32
    assert_rounded_once(dots, lambda x, rows: reference.row_dots(x, rows, places), x, rows)


def assert_sums_groups(make, x, offsets):
    offsets, rows = make.ints(offsets), len(x)
    tokens = torch.randint(-1, 9, (rows,), device=make.device, dtype=torch.int32)
    weights = torch.randn(rows, device=make.device)
    x[offsets[-1] :] = weights[offsets[-1] :] = math.nan
    sums = ops._group_sums(x, offsets, None, None, DTYPE_CODES[make.dtype])
    assert sums.dtype == make.dtype
    assert_rounded_once(sums, lambda x: reference.group_sums(x, offsets), x)
    sums = ops._group_sums(x[:8], offsets, tokens, weights, DTYPE_CODES[torch.float32])
    assert_rounded_once(sums, lambda x, w: reference.group_sums(x, offsets, tokens, w), x[:8], weights)
    assert not sums[offsets.diff() == 0].any()


@pytest.mark.parametrize(("cols", "layout"), WIDTHS)
def test_group_sums(device, dtype, cols, layout):
    make = Maker(device, dtype)
    assert_sums_groups(make, LAYOUTS[layout](make, 530, cols), [0, 0, 127, 128, 128, 256, 259, 520, 520])


@pytest.mark.parametrize("offsets", [[0, 0, 0], [0, 4300], [0] * 70 + [4300] * 9], ids=len)
def test_group_sums_of_skewed_groups(device, dtype, offsets):
    make = Maker(device, dtype)
    assert_sums_groups(make, make.normal(offsets[-1], 8), offsets)


def assert_adds_rows(x, targets, total_dtype):
    """The total is not aligned, and has NaNs where no target is."""
    targets = targets.to(x.device, torch.int32)
    counts = (targets >= 0) & (targets < 50)
    buffer = torch.randn(1 + 50 * x.shape[1], device=x.device).to(total_dtype)
    total = buffer[1:].view(50, x.shape[1])
    is_named = torch.isin(torch.arange(50, device=x.device), targets)
    total[~is_named] = x[~counts] = math.nan
    before, again = total.clone(), total.clone()
    for each in (total, again):
        ops._add_rows(each, targets, x)
    exact = before.double().index_add(0, targets[counts], x[counts].double())
    sizes = before.double().abs().index_add(0, targets[counts], x[counts].double().abs())
    # A target's rows may be added in two parts.
    bound = torch.finfo(total_dtype).eps * sizes + 2**-21 * sizes
    assert ((total - exact).abs() <= bound)[is_named].all()
    assert total[~is_named].isnan().all()
    assert torch.equal(total[is_named], again[is_named])


@pytest.mark.parametrize(("cols", "layout"), WIDTHS)
def test_add_rows(device, dtype, cols, layout):
    make = Maker(device, dtype)
    for count, total_dtype in zip((0, 1, 70, 33, 48), (dtype, dtype, *DTYPE_CODES), strict=True):
        assert_adds_rows(LAYOUTS[layout](make, count, cols), torch.randint(-2, 53, (count,)), total_dtype)


@pytest.mark.parametrize(
    "runs", [[4300], [16, 16, 32, 48, 1, 15, 17, 31, 2], [3, 600, 0, 273, 272, 5]], ids=len
)
def test_add_rows_of_frequent_targets(device, dtype, runs):
    """Small integers add up exactly."""
    targets = torch.repeat_interleave(torch.tensor(runs))[torch.randperm(sum(runs))].to(device, torch.int32)
    x, total = (torch.randint(-8, 9, (rows, 5), device=device).float() for rows in (sum(runs), len(runs)))
    expected = total.index_add(0, targets, x)
    ops._add_rows(total, targets, x.to(dtype))
    assert torch.equal(total, expected)
