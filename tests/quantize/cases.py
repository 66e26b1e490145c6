"""Inputs for the quantisers' tests, and calls of the private quantiser."""

import torch

from tests.quantize.reference import FP8_DTYPES, RECIPES

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INPUT_DTYPES = [BF16, FP16, FP32]
SHAPES = [(1, 1), (3, 5), (1, 300), (300, 1), (127, 129), (128, 128), (256, 384), (144, 272), (261, 200)]
EMPTY_SHAPES = [(0, 0), (0, 200), (200, 0)]

# Each makes a view with the same values as the matrix that it is given, or with its first row or column.
LAYOUTS = {
    "column-major": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x * 9, x, x * 9], 1)[:, x.shape[1] : 2 * x.shape[1]],
    "offset": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape),
    "odd stride": lambda x: torch.cat([x, 9 * x[:, :1]], 1)[:, :-1],
    "every other": lambda x: torch.stack([x, 9 * x], 2)[..., 0],
    "one row": lambda x: x[:1].expand(x.shape),
    "one column": lambda x: x[:, :1].expand(x.shape),
    "one element": lambda x: x[0, 0].expand(x.shape),
}


def varied(shape, device, dtype=BF16):
    """Rows and columns of very different sizes, so that a scale from the wrong place shows."""
    rows, cols = shape
    sizes = torch.exp2(5 * torch.randn(rows, 1).tanh()) * torch.exp2(5 * torch.randn(cols).tanh())
    return (torch.randn(shape) * sizes).to(device, dtype)


def every_finite(dtype):
    """Of a 16-bit dtype, as a matrix in the order of their bits. The others are replaced by 0."""
    values = torch.arange(1 << 16).to(torch.int16).view(dtype)
    return values.where(values.isfinite(), 0).view(-1, 128)


def with_neighbours(values):
    """fp32 values, the two on either side of each, and all their negatives."""
    near = (values.float().view(torch.int32)[..., None] + torch.arange(-2, 3, dtype=torch.int32)).view(FP32)
    return torch.cat([near, -near], -1).flatten(-2)


# FP8_DTYPES, RECIPES and these are in the order of C's enums.
RULES, E2M1 = ["even", "floor", "ceil"], 4


def layout(format, recipe, plain, transposed, gemm_scales, hadamard=False, hadamard_t=False):
    """A packed QuantizedLayout. Each copy is its two multiples of padding, or empty."""
    copies = [*(plain or [0, 0]), int(hadamard), *(transposed or [0, 0]), int(hadamard_t)]
    return [format, RECIPES.index(recipe), *copies, int(gemm_scales), 0]


def fp8_copies(x, recipe, dtype, plain, transposed, gemm_scales, amax=None):
    wanted = layout(FP8_DTYPES.index(dtype), recipe, plain, transposed, gemm_scales)
    return torch.ops.turbofan._quantize(x, wanted, amax=amax)


def mxfp4_copies(x, plain, transposed, gemm_scales, tiles, rule, hadamard, hadamard_t, seed=None):
    recipe = "blockwise_2d" if tiles else "blockwise"
    wanted = layout(E2M1, recipe, plain, transposed, gemm_scales, hadamard, hadamard_t)
    return torch.ops.turbofan._quantize(x, wanted, RULES.index(rule), seed=seed)[:4]
