"""The norms that quantise y or dx: their values are the norm's, and their copies the quantiser's of those."""

import functools
import math
from dataclasses import dataclass, replace

import pytest
import torch

import turbofan  # noqa: F401
from tests.norm import reference as norm_reference
from tests.quantize import reference as quantize_reference
from tests.quantize.cases import BF16, E2M1, FP16, FP32, LAYOUTS, layout, varied
from tests.quantize.reference import assert_same_bits
from tests.support import reference

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

ops = torch.ops.turbofan
EPS = 1e-3
RECIPES = ["delayed", *quantize_reference.RECIPES]


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...] = (130, 264)
    recipe: str = "blockwise"
    centres: bool = False
    adds: bool = True
    dtype: torch.dtype = BF16
    sum_dtype: torch.dtype | None = None
    weight_dtype: torch.dtype | None = BF16
    zero_centered: bool = False
    format: int = 0
    copies: tuple[bool, bool] = (True, True)
    amax: float = 6.0  # under delayed scaling

    def tensors(self, device):
        """Rows and columns of many sizes, and every third row far from zero."""
        matrix = math.prod(self.shape[:-1]), self.shape[-1]
        x, residual, dy, dsum = (varied(matrix, device, FP32) / 8 for _ in range(4))
        x[::3] += 40
        sum_dtype = self.sum_dtype or self.dtype
        given = {"x": x.to(self.dtype), "dy": dy.to(self.dtype)}
        if self.adds:
            given |= {"residual": residual.to(sum_dtype), "dsum": dsum.to(sum_dtype)}
        vectors = ["weight"] * bool(self.weight_dtype) + ["bias"] * self.centres
        return {name: t.view(self.shape) for name, t in given.items()} | {
            name: torch.randn(matrix[1], device=device).to(self.weight_dtype or FP32) for name in vectors
        }

    def request(self, device):
        recipe = "tensorwise" if self.recipe == "delayed" else self.recipe
        padding = (32, 32) if self.format == E2M1 else (16, 128 if "block" in recipe else 16)
        copies = (padding if wanted else None for wanted in self.copies)
        return {
            "layout": layout(self.format, recipe, *copies, gemm_scales=self.format != E2M1),
            "amax": torch.full((), self.amax, device=device) if self.recipe == "delayed" else None,
            "seed": torch.full((), 7, device=device) if self.format == E2M1 else None,
        }

    def run(self, t, keeps=True):
        """(y, sum, dx, dweight, dbias), y's copies and dx's."""
        weight, bias, request = t.get("weight"), t.get("bias"), self.request(t["x"].device)
        options = EPS, self.zero_centered, self.centres
        y, total, *y_copies = ops._norm_quantize_fwd(
            t["x"], weight, t.get("residual"), bias, *options, keeps, **request
        )
        dx, dweight, _, dbias, *dx_copies = ops._norm_quantize_bwd(
            *(t["dy"], t.get("dsum"), total if self.adds else t["x"], weight, *options),
            *([keeps, weight is not None, False], None if bias is None else bias.dtype),
            **request,
        )
        return [y, total, dx, dweight, dbias], y_copies, dx_copies

    def definition(self, names, *tensors):
        t = dict(zip(names, tensors, strict=True))
        s = t["x"]
        if self.adds:
            s = norm_reference.rounded_sum(s, t["residual"], self.sum_dtype or self.dtype)
        options = {"eps": EPS, "zero_centered": self.zero_centered}
        if self.centres:
            y = norm_reference.layernorm(s, t.get("weight"), t["bias"], **options)
        else:
            y = norm_reference.rmsnorm(s, t.get("weight"), **options)
        return y.to(t["x"].dtype), s

    def check_values(self, t, values):
        names = [name for name in ("x", "residual", "weight", "bias") if name in t]
        problem = functools.partial(self.definition, names), [t[name] for name in names]
        keys = ["y", "sum", *(f"d{name}" for name in names)]
        exact, unfused = (
            dict(
                zip(
                    keys,
                    reference.results_and_gradients(*problem, [t["dy"], t.get("dsum")], dtype),
                    strict=True,
                )
            )
            for dtype in (torch.float64, None)
        )
        actual = dict(zip(("y", "sum", "dx", "dweight", "dbias"), values, strict=True))
        assert {name for name, value in actual.items() if value is not None} == (
            set(keys) - {"dresidual" if self.adds else "sum"}
        )
        for name, value in actual.items():
            if value is not None:
                reference.assert_accurate(name, value, exact[name], unfused[name])

    def check_copies(self, t, assert_same_backward=None):
        """They are the same without the values, too."""
        values, *copies = self.run(t)
        for result, made in zip((values[0], values[2]), copies, strict=True):
            matrix = result.flatten(0, -2)
            assert_same(made, ops._quantize(matrix, **self.request(result.device)))
        (y, total, dx, *sums), *again = self.run(t, keeps=False)
        assert y is None
        assert dx is None
        assert_same([total, *again[0]], [values[1], *copies[0]])
        (assert_same_backward or assert_same)([*sums, *again[1]], [*values[3:], *copies[1]])
        return values

    def check(self, device, assert_same_backward=None):
        t = self.tensors(device)
        self.check_values(t, self.check_copies(t, assert_same_backward))


def assert_same(actual, expected):
    assert [t is None for t in actual] == [t is None for t in expected]
    assert_same_bits(*([t for t in each if t is not None] for each in (actual, expected)))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(device, recipe, centres, adds):
    Case(recipe=recipe, centres=centres, adds=adds).check(device)


@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(1, 8), (2, 200, 72), (129, 640), (9, 2048), (5, 4104), (3, 8192), (2, 16384), (7, 229)],
    ids=str,
)
def test_shapes(device, shape, centres):
    """From two threads on a row to a whole block, and the shapes that have no fused kernel."""
    Case(shape, centres=centres, adds=shape[-1] in (72, 2048, 8192)).check(device)


@pytest.mark.parametrize("adds", [False, True])
def test_blocks_that_measure_one_band_and_finish_another(device, adds):
    Case((4500, 136), "delayed", centres=adds, adds=adds).check(device)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": FP16, "weight_dtype": FP16},
        {"dtype": FP16, "weight_dtype": FP32, "centres": True, "zero_centered": True, "format": 1},
        {"weight_dtype": None},
        {"weight_dtype": None, "centres": True, "recipe": "delayed"},
        {"dtype": FP32, "recipe": "rowwise"},
        {"sum_dtype": FP32, "recipe": "delayed"},
        {"format": 2},
        {"format": E2M1},
    ],
    ids=str,
)
def test_dtypes_and_formats(device, options):
    Case(**options).check(device)


def test_the_copies_are_the_reference_quantisers(device):
    case = Case()
    (y, *_), copies, _ = case.run(case.tensors(device))
    quantized = functools.partial(
        quantize_reference.quantize_fp8,
        recipe="blockwise",
        dtype=quantize_reference.E4M3,
        multiples=(16, 128),
    )
    assert_same_bits(copies[:4], [*quantized(y), *quantized(y.T)])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_does_not_depend_on_the_other(device, recipe):
    case = Case(recipe=recipe)
    t = case.tensors(device)
    both, plain, transposed = (
        replace(case, copies=copies).run(t, keeps=False)[1:] for copies in ((1, 1), (1, 0), (0, 1))
    )
    for whole, first, second in zip(both, plain, transposed, strict=True):
        assert_same([*first[:2], *second[2:]], whole)


@pytest.mark.parametrize("amax", [0.01, 0.0, math.inf, math.nan])
def test_a_given_amax_that_is_too_small_or_of_no_use(device, amax):
    Case(recipe="delayed", amax=amax).check(device)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("spoilt", ["x", "weight"])
def test_nan_is_not_hidden(device, recipe, spoilt):
    """This one has all bits set."""
    case = Case(recipe=recipe, centres=True, weight_dtype=FP32)
    t = case.tensors(device)
    t[spoilt].view(-1)[5:6].view(torch.uint8).fill_(0xFF)
    y, _, dx, *_ = case.check_copies(t)
    assert y[0, 5].isnan()
    assert dx[0].isnan().all()
    assert y[1:, :5].isfinite().all()


@pytest.mark.parametrize("view", [*LAYOUTS, "folded"])
def test_strided_operands(device, view):
    case = Case((3, 5, 136) if view == "folded" else (15, 136), "delayed")
    arrange = LAYOUTS.get(view, lambda t: t.transpose(0, 1).contiguous().transpose(0, 1))
    t = {name: arrange(t) if t.dim() > 1 else t for name, t in case.tensors(device).items()}
    case.check_values(t, case.check_copies(t))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(0, 64), (4, 0)], ids=str)
def test_empty(device, shape, recipe):
    case = Case(shape, recipe, centres=True)
    *_, dweight, dbias = case.check_copies(case.tensors(device))
    assert not dweight.any()
    assert not dbias.any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_meta_kernels_agree(recipe):
    case = Case((2, 5, 40), recipe, centres=True)
    t = case.tensors("cpu")
    real, meta = (
        [each is None or (each.shape, each.stride(), each.dtype) for part in case.run(given) for each in part]
        for given in (t, {name: each.to("meta") for name, each in t.items()})
    )
    assert real == meta


def test_a_derivative_raises():
    t = Case().tensors("cpu")
    t["x"].requires_grad_()
    (y, *_), *_ = Case().run(t)
    with pytest.raises(RuntimeError, match="derivative for turbofan::_norm_quantize_fwd is not implemented"):
        y.sum().backward()


def assert_same_but_for_the_order_of_sums(actual, expected):
    """Each is at most a rounding step away, and few are."""
    for a, e in zip(actual, expected, strict=True):
        if a is not None or e is not None:
            step, e = torch.finfo(a.dtype if a.element_size() == 1 else BF16).eps, e.float()
            torch.testing.assert_close(a.float(), e, rtol=1.01 * step, atol=1e-3 * reference.largest(e))
            assert a.element_size() > 1 or (a.float() != e).float().mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES[:4])
@pytest.mark.parametrize(
    ("shape", "adds", "centres"),
    [
        ((130001, 128), True, False),
        ((8100, 2048), False, True),
        ((6100, 5120), True, True),
        ((2100, 8192), True, False),
        ((1000, 16384), False, False),
    ],
    ids=str,
)
def test_sizes_that_a_gpu_fuses(shape, adds, centres, recipe):
    """Here a backward that keeps dx may take other kernels than one that does not."""
    Case(shape, recipe, centres, adds).check("cuda", assert_same_but_for_the_order_of_sums)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_a_graph_measures_its_rows_anew(recipe):
    """Its kernels overlap, and reuse scratch memory that holds the terms of earlier rows."""
    torch.use_deterministic_algorithms(False)
    case = Case((8100, 2048), recipe, adds=False)
    t, graph = case.tensors("cuda"), torch.cuda.CUDAGraph()
    case.run(t, keeps=False)
    with torch.cuda.graph(graph):
        replayed = [case.run(t, keeps=False) for _ in range(3)][-1]
    for _ in range(3):
        for name, fresh in case.tensors("cuda").items():
            t[name].copy_(fresh)
        graph.replay()
        for actual, expected in zip(replayed, case.run(t, keeps=False), strict=True):
            assert_same(actual, expected)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    case = Case((4096, 4096))
    last = case.tensors("cuda")
    whole = {
        name: t if t.dim() == 1 else torch.nn.functional.pad(t, (0, 0, 1 << 19, 0))
        for name, t in last.items()
    }
    (values, *copies), (expected_values, *expected_copies) = (case.run(t, keeps=False) for t in (whole, last))
    assert torch.equal(values[1][-4096:], expected_values[1])
    torch.testing.assert_close(values[3], expected_values[3])
    for made, expected in zip(copies, expected_copies, strict=True):
        assert_same([made[0][-4096:], made[1][-4096:], made[2][:, -4096:], made[3][:, -32:]], expected[:4])
