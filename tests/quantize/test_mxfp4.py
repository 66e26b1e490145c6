"""quantize_mxfp4 and dequantize_mxfp4, bit for bit, and the helper operator that the linear layers use."""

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
    RULES,
    SHAPES,
    every_finite,
    mxfp4_copies,
    varied,
    with_neighbours,
)
from tests.quantize.reference import E2M1_VALUES, assert_same_bits
from turbofan import dequantize_mxfp4, quantize_mxfp4

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

SEED = -0x123456789ABCDEF
every_rule = pytest.mark.parametrize("rule", RULES)
every_dtype = pytest.mark.parametrize("dtype", INPUT_DTYPES, ids=str)
either_block = pytest.mark.parametrize("tiles", [False, True], ids=["blocks", "tiles"])
either_rounding = pytest.mark.parametrize("seed", [None, SEED], ids=["nearest", "stochastic"])


def check(x, tiles=False, rule="even", rotate=(False, False), seed=None):
    """Both copies together, the plain one alone, and the way back."""
    expected = [
        *reference.quantize_mxfp4(x, (1, 32), tiles, rule, rotate[0], seed),
        *reference.quantize_mxfp4(x.T, (1, 32), tiles, rule, rotate[1], seed, transposed=True),
    ]
    if seed is None:
        options = {"tiles": tiles, "scale_rule": rule, "hadamard": rotate[0]}
        both = quantize_mxfp4(x, **options, with_transpose=True, hadamard_transpose=rotate[1])
        alone = quantize_mxfp4(x, **options)
    else:
        seed = torch.tensor(seed, device=x.device)
        both = mxfp4_copies(x, [1, 32], [1, 32], False, tiles, rule, *rotate, seed)
        alone = mxfp4_copies(x, [1, 32], [], False, tiles, rule, rotate[0], False, seed)[:2]
    assert all(t.is_contiguous() and t.device == x.device for t in both)
    assert_same_bits([*both, *alone], expected + expected[:2])
    assert_same_bits(
        [dequantize_mxfp4(*alone, dtype=x.dtype)], [reference.dequantize_mxfp4(*expected[:2], x.dtype)]
    )
    return both


def test_the_stored_bytes_of_a_known_block(device):
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.1, 0.5], device=device) * 8
    data, scale = quantize_mxfp4(x)
    assert (data.tolist(), scale.tolist()) == ([0x20, 0x42, 0x64, 0xF6, 0x18] + [0] * 11, [130])
    y = dequantize_mxfp4(data.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu))
    assert (y.dtype, y.tolist()) == (BF16, [0, 8, 8, 16, 16, 32, 32, -48, 0, 4] + [0] * 22)


@pytest.mark.parametrize(
    ("rule", "exponents"), [("floor", [0, 0, 0, 0, 0]), ("even", [0, 0, 0, 0, 1]), ("ceil", [0, 0, 1, 1, 1])]
)
def test_where_each_rule_raises_the_scale(device, rule, exponents):
    amax = torch.tensor([4, 6, 6 + 2**-21, 7 - 2**-21, 7], device=device)
    assert (quantize_mxfp4(amax[:, None], scale_rule=rule)[1].flatten() - 127).tolist() == exponents


@every_rule
@every_dtype
@either_block
@either_rounding
def test_recipes(device, rule, dtype, tiles, seed):
    check(varied((272, 288), device, dtype), tiles, rule, seed=seed)


@every_dtype
@either_rounding
@pytest.mark.parametrize("rotate", [(True, False), (False, True), (True, True)], ids=str)
def test_hadamard(device, dtype, seed, rotate):
    check(varied((150, 256), device, dtype), rotate=rotate, seed=seed)


def test_hadamard_is_sylvesters_matrix_over_4(device):
    matrix = torch.ones(1, 1)
    for _ in range(4):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    y = dequantize_mxfp4(*quantize_mxfp4(torch.eye(32, device=device), hadamard=True), dtype=FP32)
    assert torch.equal(y.cpu(), torch.block_diag(matrix, matrix) / 4)


def test_hadamard_overflows_only_when_its_result_does(device):
    x = torch.tensor([[2.0**125], [2.0**126]], device=device).expand(2, 16)
    data, scale, *_ = check(x, rotate=(True, True))
    assert (dequantize_mxfp4(data, scale)[0, 0].item(), scale[1].item()) == (2.0**127, 255)


@either_block
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("shape", SHAPES + EMPTY_SHAPES, ids=str)
def test_shapes(device, tiles, dtype, shape):
    check(varied(shape, device, dtype), tiles, rotate=(False, not tiles))


@either_rounding
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, seed, layout):
    check(LAYOUTS[layout](varied((136, 256), device)), rotate=(False, True), seed=seed)


@every_rule
@either_rounding
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_16_bit_value(device, rule, seed, rotate, dtype):
    """A row's blocks hold neighbours, and a column's span 32 binades of bf16."""
    check(every_finite(dtype).to(device), rule=rule, rotate=(rotate, rotate), seed=seed)


@either_rounding
@pytest.mark.parametrize("exponent", [-127, -126, -125, -3, 0, 112, 113, 125])
def test_values_at_and_beside_every_tie(device, seed, exponent):
    values = with_neighbours(torch.cat([torch.arange(1, 32) / 4, torch.arange(1, 9) / 1024]) * 2.0**exponent)
    x = torch.cat([values[:, None].expand(-1, 31), torch.full((len(values), 1), 4 * 2.0**exponent)], 1)
    check(x.to(device), rule="floor", seed=seed)


@either_block
@either_rounding
def test_zero_blocks_stay_finite(device, tiles, seed):
    data, scale, *_ = check(torch.zeros(64, 64, device=device), tiles, seed=seed)
    assert not any(t.any() for t in (data, scale, dequantize_mxfp4(data, scale)))


@either_rounding
@pytest.mark.parametrize("kind", ["blocks", "tiles", "hadamard"])
@pytest.mark.parametrize(("dtype", "value"), [(BF16, math.nan), (FP16, -math.inf), (FP32, math.inf)])
def test_a_nan_or_infinity_spoils_its_block_alone(device, seed, kind, dtype, value):
    x = varied((256, 160), device, dtype)
    x[200, 131] = value
    results = check(x, kind == "tiles", rotate=[kind == "hadamard"] * 2, seed=seed)
    for spoiled in (dequantize_mxfp4(*results[:2]).isnan(), dequantize_mxfp4(*results[2:]).isnan().T):
        assert spoiled[200, 131]
        assert spoiled.sum() == (32 * 32 if kind == "tiles" else 32)


def test_stochastic_rounding_is_unbiased_and_follows_torchs_generator(device):
    values = torch.linspace(-6, 6, 32, device=device)
    x = values.expand(8192, 32)
    torch.manual_seed(5)
    first, second = (quantize_mxfp4(x, stochastic_rounding=True) for _ in range(2))
    torch.manual_seed(5)
    assert_same_bits(quantize_mxfp4(x, stochastic_rounding=True), first)
    assert not torch.equal(first[0], second[0])
    error = (dequantize_mxfp4(*first, dtype=FP32) - values).cpu()[:, 1:-1]
    steps = E2M1_VALUES.diff()[torch.bucketize(values.abs().cpu(), E2M1_VALUES)[1:-1] - 1]
    assert (error.abs() < steps).all()
    assert (error.mean(0).abs() < 0.025 * steps).all()  # 4.5 standard errors
    assert (error.T.corrcoef() - torch.eye(30)).abs().max() < 0.06


def test_the_two_copies_round_independently(device):
    x = torch.full((64, 64), 5.0, device=device)
    data, _, data_t, _ = quantize_mxfp4(x, stochastic_rounding=True, with_transpose=True)
    assert 0.2 < (data == data_t).float().mean() < 0.3


@every_dtype
def test_dequantizing_every_code_under_every_scale(device, dtype):
    codes = torch.arange(256, device=device).to(torch.uint8)
    data, scale = codes.expand(256, 256), codes[:, None].expand(256, 16)
    y = dequantize_mxfp4(data, scale, dtype=dtype)
    assert_same_bits([y], [reference.dequantize_mxfp4(data, scale, dtype)])
    if dtype != FP16:
        assert torch.equal(
            y[:253].cpu().double(), reference.dequantize_mxfp4(data, scale, torch.float64)[:253]
        )


def test_dequantizing_offset_tensors(device):
    results = quantize_mxfp4(varied((50, 96), device))
    y = dequantize_mxfp4(*map(LAYOUTS["offset"], results))
    assert_same_bits([y], [reference.dequantize_mxfp4(*results, BF16)])


@pytest.mark.parametrize("shape", [(1000,), (2, 3, 70), (2, 0, 5), (2, 3, 2, 64)], ids=str)
def test_any_rank(device, shape):
    x = torch.randn(shape, device=device).transpose(0, max(len(shape) - 2, 0))
    expected = reference.quantize_mxfp4(x.flatten(0, -2) if x.dim() > 1 else x[None])
    expected = [t.view(*x.shape[:-1], t.shape[-1]) for t in expected]
    results = quantize_mxfp4(x)
    assert_same_bits(
        [*results, dequantize_mxfp4(*results)], [*expected, reference.dequantize_mxfp4(*expected, BF16)]
    )


@pytest.mark.parametrize("case", range(60))
def test_random_copies_with_padding_and_gemm_scales(device, case):
    choose = random.Random(case).choice
    gemm_scales, tiles = (choose([False, False, True]) for _ in range(2))
    rule, seed = choose(RULES), choose([None, SEED])
    shape = [choose([0, 1, 17, 96, 128, 136, 250, 256, 520]) for _ in range(2)]
    x = varied(shape, device, choose(INPUT_DTYPES))
    x = LAYOUTS["column-major"](x) if choose([False, False, True]) else x
    paddings = [[], [128, 128], [128, 256], *([] if gemm_scales else [[1, 32], [16, 96], [1, 128]])]
    wanted = [choose(paddings) for _ in range(2)]
    rotate = [bool(multiples) and not tiles and choose([False, True]) for multiples in wanted]
    seed_tensor = seed and torch.tensor([seed], device=device)
    results = mxfp4_copies(x, *wanted, gemm_scales, tiles, rule, *rotate, seed_tensor)
    for side, source in enumerate((x, x.T)):
        actual = results[2 * side : 2 * side + 2]
        if not wanted[side]:
            assert actual == (None, None)
            continue
        data, scale = reference.quantize_mxfp4(source, wanted[side], tiles, rule, rotate[side], seed, side)
        assert_same_bits(actual, [data, reference.swizzled(scale) if gemm_scales else scale])


def test_enough_rows_for_bands_of_tiles(device):
    check(varied((2200, 136), device), rotate=(False, True), seed=SEED)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(70001, 8), (1100, 2048)], ids=str)
def test_large(device, shape):
    check(varied(shape, device), rotate=(False, True), seed=SEED)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_2_to_the_32_elements():
    """x repeats itself, so its last rows must come out as they do alone."""
    part = varied((128, 4096), "cuda")
    expected = check(part)
    data, scale, data_t, scale_t = quantize_mxfp4(part.repeat(8193, 1), with_transpose=True)
    assert_same_bits([data[-128:], scale[-128:], data_t[:, -64:], scale_t[:, -4:]], expected)
    assert_same_bits([dequantize_mxfp4(data, scale)[-128:]], [dequantize_mxfp4(*expected[:2])])


def copies(x, plain=(1, 32), gemm_scales=False, hadamard_t=False, seed=None):
    return mxfp4_copies(x, plain, [], gemm_scales, False, "even", False, hadamard_t, seed)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quantize_mxfp4(x.int()), TypeError, "x is torch.int32"),
        (lambda x: quantize_mxfp4(x[0, 0]), ValueError, "x has no dimensions"),
        (lambda x: quantize_mxfp4(x, scale_rule="up"), ValueError, "scale_rule is 'up'; it must be 'even'"),
        (lambda x: quantize_mxfp4(x[0], tiles=True), ValueError, "two dimensions for tiles"),
        (lambda x: quantize_mxfp4(x[None], with_transpose=True), ValueError, "for with_transpose"),
        (lambda x: quantize_mxfp4(x, tiles=True, hadamard=True), ValueError, "only 1 x 32 blocks"),
        (lambda x: quantize_mxfp4(x, hadamard_transpose=True), ValueError, "needs with_transpose"),
        (lambda x: dequantize_mxfp4(x, x.byte()), TypeError, "data is torch.float32"),
        (lambda x: dequantize_mxfp4(x.byte(), x), TypeError, "scale is torch.float32"),
        (lambda x: dequantize_mxfp4(x.byte(), x.byte()), ValueError, r"it must have \[4, 4\]"),
        (lambda x: dequantize_mxfp4(x.byte()[:, :20], x.byte()), ValueError, "multiple of 16 bytes"),
        (lambda x: dequantize_mxfp4(*quantize_mxfp4(x), dtype=torch.int8), TypeError, "dtype is torch.int8"),
        (lambda x: copies(x, plain=[1, 16]), ValueError, "cols is 16; for MXFP4 it must be a multiple of 32"),
        (lambda x: copies(x, gemm_scales=True), ValueError, "both must be multiples of 128"),
        (lambda x: copies(x, hadamard_t=True), ValueError, "copy that is left out"),
        (lambda x: copies(x, seed=x[0, 0]), TypeError, "seed is torch.float32"),
    ],
)
def test_refusals(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 64, device=device))
