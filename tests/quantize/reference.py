"""The formats of docs/low-precision.md, on the CPU. Rounding searches a table of each format's values."""

import torch
from torch.nn.functional import pad

from tests.attention.dropout_reference import WORD, philox

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_DTYPES = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
RECIPES = ["tensorwise", "rowwise", "blockwise", "blockwise_2d"]
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def assert_same_bits(actual, expected):
    """For sequences of tensors. Any two NaNs of 16 bits or more count as the same."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert (a.dtype, a.shape) == (e.dtype, e.shape), f"result {index}"
        a, e = a.cpu(), e.cpu()
        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[a.element_size()]
        wrong = a.view(integers) != e.view(integers)
        if a.element_size() > 1:
            wrong &= ~(a.isnan() & e.isnan())
        assert not wrong.any(), (
            f"result {index} has {wrong.sum()} of {wrong.numel()} wrong, at {wrong.nonzero()[:3].tolist()}: "
            f"{a.view(integers)[wrong][:3].tolist()} for {e.view(integers)[wrong][:3].tolist()}"
        )


def padded(x, multiples):
    """As a dense fp32 matrix."""
    rows, cols = x.shape
    result = torch.zeros(rows + -rows % multiples[0], cols + -cols % multiples[1])
    result[:rows, :cols] = x.detach().cpu()
    return result


def block_maxima(x, rows, cols):
    """NaN for a block that is not finite."""
    x = padded(x, (rows, cols)).abs()
    amax = x.view(len(x) // rows, rows, x.shape[1] // cols, cols).amax((1, 3))
    return amax.where(amax.isfinite(), torch.nan)


def spread(scale, shape, rows, cols):
    return scale[torch.arange(shape[0]) // rows][:, torch.arange(shape[1]) // cols]


def nearest_code(size, values):
    """The index in `values` of the nearest, and of two the even one."""
    midpoints = (values[1:] + values[:-1]) / 2
    below, above = (torch.bucketize(size.double(), midpoints, right=side) for side in (False, True))
    return below.where(below % 2 == 0, above)


def fp8_values(dtype):
    """The finite ones from 0 up, by code."""
    values = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()]


def encode_fp8(quotient, dtype):
    is_fnuz = "fnuz" in str(dtype)
    code = nearest_code(quotient.abs(), fp8_values(dtype))
    code = code + 128 * (quotient.signbit() & ((code > 0) | (not is_fnuz)))
    return code.masked_fill(quotient.isnan(), 0x80 if is_fnuz else 0x7F).to(torch.uint8).view(dtype)


def fp8_scale(amax, dtype):
    """The divisor is a tensor, since torch may multiply by a number's reciprocal."""
    return amax.clamp(min=1e-10) / torch.full_like(amax, torch.finfo(dtype).max)


def tensor_amax(x):
    amax = pad(x.detach().cpu().float().flatten(), (0, 1)).abs().amax()
    return amax.where(amax.isfinite(), torch.nan)


def scale_by_element(scale, shape, recipe):
    if recipe in ("tensorwise", "rowwise"):
        return scale.expand(shape)
    return spread(scale, shape, 128 if recipe == "blockwise_2d" else 1, 128)


def quantize_fp8(x, recipe, dtype, multiples=(1, 1)):
    x = padded(x, multiples)
    if recipe == "tensorwise":
        amax = tensor_amax(x)
    elif recipe == "rowwise":
        amax = block_maxima(pad(x, (0, 1)), 1, x.shape[1] + 1)
    else:
        amax = block_maxima(x, 128 if recipe == "blockwise_2d" else 1, 128)
    scale = fp8_scale(amax, dtype)
    return encode_fp8(x / scale_by_element(scale, x.shape, recipe).contiguous(), dtype), scale


def dequantize_fp8(data, scale, recipe, dtype):
    return (data.cpu().float() * scale_by_element(scale.cpu(), data.shape, recipe)).to(dtype)


def hadamard(x):
    groups = x.view(x.numel() // 16, 16) / 4
    index = torch.arange(16)
    for distance in (1, 2, 4, 8):
        partner = groups[:, index ^ distance]
        groups = torch.where(index & distance == 0, groups + partner, partner - groups)
    return groups.view(x.shape)


def draws(seed, shape, transposed):
    """A number from 0 to 255 for each element."""
    counter = torch.arange(shape.numel() // 32)
    words = philox((counter & WORD, seed & WORD, counter >> 32 | transposed << 31, seed >> 32 & WORD), (0, 0))
    first = torch.stack(words, -1)
    return (
        torch.cat([first, first ^ first.roll(-1, -1)], -1)[..., None] >> torch.tensor([0, 8, 16, 24]) & 255
    ).view(shape)


def mx_exponents(amax, rule):
    fraction, exponent = torch.frexp(amax.double())
    raised = {"even": 2 * fraction >= 1.75, "floor": False, "ceil": 2 * fraction > 1.5}[rule]
    return (exponent - 1 - 2 + raised).clamp(min=-127).masked_fill(amax == 0, -127)


def quantize_mxfp4(x, multiples=(1, 32), tiles=False, rule="even", rotate=False, seed=None, transposed=False):
    """`transposed` only picks the draws."""
    x = padded(x, multiples)
    x = hadamard(x) if rotate else x
    height = 32 if tiles else 1
    amax = spread(block_maxima(x, height, 32), (len(x), x.shape[1] // 32), height, 1)
    exponent = mx_exponents(amax, rule)
    size = x.double().abs() / torch.exp2(exponent.double()).repeat_interleave(32, 1)
    if seed is None:
        code = nearest_code(size, E2M1_VALUES)
    else:
        below = (torch.bucketize(size, E2M1_VALUES, right=True) - 1).clamp(max=6)
        fraction = (size - E2M1_VALUES[below]) / E2M1_VALUES.diff()[below]
        code = below + (fraction >= 1 - (draws(seed, x.shape, transposed) + 0.5) / 256)
    code = (code + 8 * x.signbit()).masked_fill(amax.isnan().repeat_interleave(32, 1), 0)
    scale = (exponent + 127).masked_fill(amax.isnan(), 255)
    return (code[:, 0::2] + 16 * code[:, 1::2]).to(torch.uint8), scale.to(torch.uint8)


def dequantize_mxfp4(data, scale, dtype):
    data, scale = data.cpu().long(), scale.cpu()
    values = torch.cat([E2M1_VALUES, -E2M1_VALUES])[torch.stack([data % 16, data // 16], -1).flatten(-2)]
    factor = torch.exp2(scale.double() - 127).masked_fill(scale == 255, torch.nan)
    return (values * factor.repeat_interleave(32, -1)).to(dtype)


def swizzled(scale):
    """cuBLASLt's layout for MXFP4 scales."""
    rows, blocks = scale.shape
    return scale.view(rows // 128, 4, 32, blocks // 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, blocks)
