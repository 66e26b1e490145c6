"""quantize_fp8 and dequantize_fp8, bit for bit, and the helper operator that the linear layers use."""

import math
import random

import pytest
import torch

from tests.quantize import reference
from tests.quantize.cases import (
    BF16,
    EMPTY_SHAPES,
    FP16,
    FP32,
    INPUT_DTYPES,
    LAYOUTS,
    SHAPES,
    every_finite,
    fp8_copies,
    varied,
    with_neighbours,
)
from tests.quantize.reference import E4M3, E5M2, FP8_DTYPES, RECIPES, assert_same_bits
from turbofan import dequantize_fp8, quantize_fp8

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

every_recipe = pytest.mark.parametrize("recipe", RECIPES)
every_format = pytest.mark.parametrize("fp8", FP8_DTYPES, ids=str)
every_dtype = pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)


def check(x, recipe, fp8=E4M3):
    """Both copies together, the plain one alone, and the way back."""
    expected = [*reference.quantize_fp8(x, recipe, fp8), *reference.quantize_fp8(x.T, recipe, fp8)]
    results = quantize_fp8(x, recipe, fp8, with_transpose=True)
    assert all(t.is_contiguous() and t.device == x.device for t in results)
    assert_same_bits(results, expected)
    assert_same_bits(quantize_fp8(x, recipe, fp8), expected[:2])
    assert_same_bits(
        [dequantize_fp8(*results[:2], recipe, dtype=x.dtype)],
        [reference.dequantize_fp8(*expected[:2], recipe, x.dtype)],
    )
    return results


def gemm_layout(scale, recipe):
    if recipe == "blockwise_2d":
        return torch.nn.functional.pad(scale, (0, -scale.shape[1] % 4))
    return scale


@every_recipe
@every_format
@every_dtype
def test_formats(device, recipe, fp8, dtype):
    check(varied((272, 288), device, dtype), recipe, fp8)


@every_recipe
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("shape", SHAPES + EMPTY_SHAPES, ids=str)
def test_shapes(device, recipe, dtype, shape):
    check(varied(shape, device, dtype), recipe)


@every_recipe
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, recipe, layout):
    x = LAYOUTS[layout](varied((136, 256), device))
    before = x.clone()
    check(x, recipe)
    assert torch.equal(x, before)


@every_format
def test_the_reference_rounds_as_torch_does(fp8):
    largest = torch.finfo(fp8).max
    values = torch.cat([every_finite(BF16).float(), every_finite(FP16).float()])
    assert_same_bits([reference.encode_fp8(values, fp8)], [values.clamp(-largest, largest).to(fp8)])


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("amax", [None, 3.0, 448.0, 0.0123])
def test_every_16_bit_value(device, fp8, dtype, amax):
    x = every_finite(dtype).to(device)
    if amax is None:
        check(x, "rowwise", fp8)
    else:
        check(x.clamp(-amax, amax), "tensorwise", fp8)


@every_format
def test_quotients_at_and_beside_every_tie(device, fp8):
    """Multiplying by the scale's reciprocal would get some of these wrong."""
    values = reference.fp8_values(fp8)
    amax = torch.exp2(150 * torch.rand(96, 1) - 30)
    scale = reference.fp8_scale(amax, fp8)
    x = torch.cat([amax, with_neighbours(scale * (values[1:] + values[:-1]) / 2)], 1)
    data, *_ = check(x.to(device), "rowwise", fp8)
    assert (
        reference.encode_fp8(x * (1 / scale), fp8).view(torch.uint8) != data.cpu().view(torch.uint8)
    ).any()


@every_recipe
@every_format
def test_zero_blocks_and_extremes_stay_finite(device, recipe, fp8):
    x = torch.zeros(256, 256, device=device)
    for value in (0, -0.0, 1e-45, -1e-12, 3e38):
        x[0, 0] = value
        data, scale, *_ = check(x, recipe, fp8)
        assert (scale > 0).all()
        y = dequantize_fp8(data, scale, recipe).flatten()
        assert y[0].isfinite()
        assert not y[1:].any()


@every_recipe
@every_format
@pytest.mark.parametrize(("dtype", "value"), [(BF16, math.nan), (FP16, -math.inf), (FP32, math.inf)])
def test_a_nan_or_infinity_spoils_its_block_alone(device, recipe, fp8, dtype, value):
    x = varied((256, 384), device, dtype)
    x[200, 131] = value
    data, scale, _, scale_t = check(x, recipe, fp8)
    assert scale.isnan().sum() == scale_t.isnan().sum() == 1
    spoiled = dequantize_fp8(data, scale, recipe).isnan()
    assert spoiled[200, 131]
    assert spoiled.sum() == dict(zip(RECIPES, [x.numel(), 384, 128, 128 * 128], strict=True))[recipe]


@pytest.mark.parametrize("recipe", RECIPES[:3])
@pytest.mark.parametrize("shape", [(1000,), (2, 3, 200), (2, 0, 5), (2, 3, 2, 256)], ids=str)
def test_any_rank(device, recipe, shape):
    x = torch.randn(shape, device=device).transpose(0, max(len(shape) - 2, 0))
    data, scale = reference.quantize_fp8(x.flatten(0, -2) if x.dim() > 1 else x[None], recipe, E4M3)
    y = reference.dequantize_fp8(data, scale, recipe, FP32)
    if recipe != "tensorwise":
        scale = scale.view(*x.shape[:-1], scale.shape[-1])
    results = quantize_fp8(x, recipe)
    assert_same_bits(
        [*results, dequantize_fp8(*results, recipe)], [data.view(x.shape), scale, y.view(x.shape)]
    )


def test_a_scalar(device):
    data, scale = quantize_fp8(torch.tensor(-896.0, device=device))
    assert (data.dtype, data.shape, data.item(), scale.item()) == (E4M3, (), -448, 2)
    assert dequantize_fp8(data, scale).item() == -896


@every_format
@every_dtype
@pytest.mark.parametrize("cols", [256, 251])
def test_dequantizing_every_code(device, fp8, dtype, cols):
    data = (torch.arange(70 * cols) % 256).to(device, torch.uint8).view(70, cols).view(fp8)
    scale = torch.exp2(torch.linspace(-145, 127, 70, device=device))[:, None]
    assert_same_bits(
        [dequantize_fp8(data, scale, "rowwise", dtype=dtype)],
        [reference.dequantize_fp8(data, scale, "rowwise", dtype)],
    )


@every_recipe
@pytest.mark.parametrize("layout", ["column-major", "offset", "sliced"])
def test_dequantizing_strided_tensors(device, recipe, layout):
    data, scale = quantize_fp8(varied((136, 256), device), recipe)
    strided = (
        LAYOUTS[layout](data.view(torch.uint8)).view(E4M3),
        LAYOUTS[layout](scale) if scale.dim() else scale,
    )
    assert_same_bits(
        [dequantize_fp8(*strided, recipe)], [reference.dequantize_fp8(data, scale, recipe, FP32)]
    )


@pytest.mark.parametrize("case", range(60))
def test_random_copies_with_padding_and_gemm_scales(device, case):
    choose = random.Random(case).choice
    recipe, fp8, gemm_scales = choose(RECIPES), choose(FP8_DTYPES), choose([False, True, True])
    shape = [choose([0, 1, 17, 128, 136, 250, 256, 520]) for _ in range(2)]
    x = varied(shape, device, choose(INPUT_DTYPES))
    x = LAYOUTS["column-major"](x) if choose([False, False, True]) else x
    wanted = [choose([[], [1, 1], [1, 16], [16, 16], [4, 128], [256, 256], [3, 7]]) for _ in range(2)]
    *results, amax = fp8_copies(x, recipe, fp8, *wanted, gemm_scales)
    for source, multiples, (data, scale) in zip((x, x.T), wanted, (results[:2], results[2:]), strict=True):
        if not multiples:
            assert data is scale is None
            continue
        expected_data, expected_scale = reference.quantize_fp8(source, recipe, fp8, multiples)
        expected_scale = gemm_layout(expected_scale, recipe) if gemm_scales else expected_scale
        assert_same_bits([data, scale], [expected_data, expected_scale])
        by_columns = gemm_scales and recipe == "blockwise"
        assert scale.stride() == (1, len(data)) if by_columns else scale.is_contiguous()
    if recipe == "tensorwise":
        assert_same_bits([amax], [reference.tensor_amax(x)])


@every_format
@every_dtype
@pytest.mark.parametrize("given", [1e-30, 0.37, 1e5])
@pytest.mark.parametrize("outlier", [6e4, math.nan, -math.inf])
def test_delayed_scaling_saturates_and_reports(device, fp8, dtype, given, outlier):
    x = varied((200, 272), device, dtype)
    x[150, 260] = outlier if dtype == FP16 else outlier * 1e33
    given = torch.tensor(given)
    scale = reference.fp8_scale(given, fp8)
    data = reference.encode_fp8(x.cpu().float() / scale.expand(x.shape).contiguous(), fp8)
    scale = scale if math.isfinite(outlier) else scale * math.nan
    amax = reference.tensor_amax(x)
    results = fp8_copies(x, "tensorwise", fp8, [1, 1], [1, 1], False, given.to(device))
    assert_same_bits(results, [data, scale, data.T, scale, amax])
    results = fp8_copies(x[:199, :271].contiguous(), "tensorwise", fp8, [1, 1], [], False, given.to(device))
    assert_same_bits([*results[:2], results[4]], [data[:199, :271], scale, amax])


@pytest.mark.parametrize("given", [0, -1, math.nan, math.inf])
def test_delayed_scaling_with_no_history_measures_x(device, given):
    x, given = varied((200, 272), device), torch.full((1,), given, dtype=FP32, device=device)
    results = fp8_copies(x, "tensorwise", E5M2, [1, 1], [1, 1], False, given)
    assert_same_bits(results, [*check(x, "tensorwise", E5M2), reference.tensor_amax(x)])


@pytest.mark.parametrize("shape", [(0, 16), (300, 300)], ids=str)
@pytest.mark.parametrize("copy", [[], [16, 16]], ids=str)
def test_delayed_scaling_reports_with_nothing_to_write(device, shape, copy):
    x = varied(shape, device)
    _, scale, _, _, amax = fp8_copies(x, "tensorwise", E4M3, copy, [], False, x.new_full((), 896, dtype=FP32))
    assert_same_bits([amax], [reference.tensor_amax(x)])
    assert scale.item() == 2 if copy else scale is None


@pytest.mark.large
@every_recipe
@pytest.mark.parametrize("shape", [(70001, 8), (8, 70001), (1100, 2048)], ids=str)
def test_large(device, recipe, shape):
    check(varied(shape, device), recipe)


@pytest.mark.gpu
@pytest.mark.huge
@every_recipe
def test_more_than_2_to_the_31_elements(recipe):
    """x repeats itself, so its last rows must come out as they do alone."""
    part = varied((128, 4096), "cuda")
    x = part.repeat(4097, 1)
    data, scale, data_t, _ = check(part, recipe)
    results = quantize_fp8(x, recipe, with_transpose=True)
    assert_same_bits([results[0][-128:], results[2][:, -128:]], [data, data_t])
    assert_same_bits([quantize_fp8(x, recipe)[0][-128:]], [data])
    y = dequantize_fp8(*results[:2], recipe, dtype=BF16)
    assert_same_bits([y[-128:]], [dequantize_fp8(data, scale, recipe, dtype=BF16)])


def copies(x, recipe="tensorwise", plain=(1, 1), amax=None):
    return fp8_copies(x, recipe, E4M3, plain, [], False, amax)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quantize_fp8(x.double()), TypeError, "x is torch.float64"),
        (lambda x: quantize_fp8(None), TypeError, "x is None"),
        (lambda x: quantize_fp8(x, "delayed"), ValueError, "recipe is 'delayed'; it must be 'tensorwise'"),
        (lambda x: quantize_fp8(x, E4M3), TypeError, "recipe"),
        (lambda x: quantize_fp8(x, dtype=BF16), TypeError, "dtype is torch.bfloat16; it must be float8"),
        (lambda x: quantize_fp8(x[0, 0], "rowwise"), ValueError, "x has no dimensions"),
        (lambda x: quantize_fp8(x[None], "blockwise_2d"), ValueError, "two dimensions for recipe"),
        (lambda x: quantize_fp8(x[0], with_transpose=True), ValueError, "two dimensions for with_transpose"),
        (lambda x: dequantize_fp8(x, x[0, 0]), TypeError, "data is torch.float32"),
        (lambda x: dequantize_fp8(x.to(E4M3), x[0, 0].half()), TypeError, "scale is torch.float16"),
        (lambda x: dequantize_fp8(x.to(E4M3), x[0, 0].to("meta")), ValueError, "scale is on meta"),
        (lambda x: dequantize_fp8(*quantize_fp8(x, "rowwise")), ValueError, r"scale has shape \[4, 1\]"),
        (lambda x: dequantize_fp8(*quantize_fp8(x), "blockwise"), ValueError, r"it must have \[4, 2\]"),
        (lambda x: dequantize_fp8(*quantize_fp8(x), dtype=E4M3), TypeError, "dtype is torch.float8_e4m3fn"),
        (lambda x: copies(x, plain=[0, 16]), ValueError, r"plain is \[0, 16\]"),
        (lambda x: copies(x, "rowwise", amax=x[0, 0]), ValueError, "only TFAN_PER_TENSOR"),
        (lambda x: copies(x, amax=x[0]), ValueError, "amax has shape"),
        (lambda x: copies(x, amax=x[0, 0].half()), TypeError, "amax is torch.float16"),
    ],
)
def test_refusals(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 200, device=device))
