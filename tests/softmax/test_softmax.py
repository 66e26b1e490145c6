"""scaled_softmax: values, gradients, layouts and refusals."""

import functools
import math

import pytest
import torch

from tests.softmax import reference as softmax_reference
from tests.support import reference
from turbofan import scaled_softmax

pytestmark = pytest.mark.usefixtures("nan_filled_memory")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def normal(shape, device, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def check(x, bias=None, dy=None, **options):
    """Returns y, dx and, with a bias, dbias."""
    return reference.assert_matches(
        lambda x, bias=None: scaled_softmax(x, bias=bias, **options),
        lambda x, bias=None: softmax_reference.scaled_softmax(x, bias=bias, **options),
        [x] if bias is None else [x, bias],
        [normal(x.shape, x.device, x.dtype) if dy is None else dy],
    )


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("width", [1, 7, 8, 128, 197, 1536, 4096, 7168, 16384, 50257, 65536, 131072, 262144])
def test_widths(device, dtype, width):
    check(3 * normal((21 if width < 10000 else 3, width), device, dtype), scale=0.7)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("width", [16, 128, 197, 2048, 65536])
def test_many_rows_with_every_option(dtype, width):
    x = normal(((1 << 21) // width, 3, width), "cuda", dtype)
    check(x, normal((3, width), "cuda", FP32), mask=torch.rand(x.shape, device="cuda") < 0.8, causal=True)


@pytest.mark.parametrize("scale", [0.125, -5.8, 0.0])
@pytest.mark.parametrize(("sq", "sk"), [(1, 1), (64, 64), (511, 511), (5, 520), (130, 16)])
def test_causal(device, sq, sk, scale):
    y = check(normal((2, sq, sk), device), scale=scale, causal=True)[0]
    assert not y.masked_select(~softmax_reference.causal_mask(sq, sk, device)).any()


@pytest.mark.parametrize(("sq", "sk"), [(64, 64), (9, 520), (130, 16), (7, 70001)])
def test_slices_of_the_queries_give_the_whole_causal_call(device, sq, sk):
    x, bias = normal((2, sq, sk), device), normal((sk,), device)
    whole = check(x, bias, scale=0.5, causal=True)[0]
    for start, end in [(0, 3), (3, 3), (3, sq - 1), (sq - 1, sq)]:
        part = torch.ops.turbofan._causal_softmax_of_slice(x[:, start:end], sq - end, 0.5, bias=bias)
        torch.testing.assert_close(part, whole[:, start:end], rtol=2**-7, atol=0)


SHAPES = [
    (2, 3, 5, None),
    (2, 1, 1, None),
    (2, 1, 5, None),
    (5, None),
    (1, 3, 1, None),
    (2, 3, 5, 1),
    (None,),
    (),
]


@pytest.mark.parametrize("width", [43, 64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_broadcast_mask(device, shape, width):
    mask = torch.rand([size or width for size in shape], device=device) < 0.7
    y = check(normal((2, 3, 5, width), device), scale=0.5, mask=mask)[0]
    assert not y.masked_select(~mask).any()


@pytest.mark.parametrize("width", [43, 64])
@pytest.mark.parametrize(("dtype", "bias_dtype"), [(BF16, BF16), (FP16, FP32), (FP32, BF16)], ids=str)
@pytest.mark.parametrize("shape", SHAPES[:5], ids=str)
def test_broadcast_bias_and_its_gradient(device, shape, dtype, bias_dtype, width):
    bias = normal([size or width for size in shape], device, bias_dtype)
    check(normal((2, 3, 5, width), device, dtype), bias, scale=0.5)


def test_bias_alone_trains(device):
    x, bias, dy = normal((4, 6, 64), device), normal((6, 64), device), normal((4, 6, 64), device)
    expected = check(x, bias, dy)[2]
    scaled_softmax(x, bias=bias.requires_grad_()).backward(dy)
    assert torch.equal(bias.grad, expected)


# On a GPU, the wider rows have whole warps, and whole blocks of a cluster, with nothing visible.
HIDING_WIDTHS = [43, 64, 2000, 40001, 40008]


@pytest.mark.parametrize("width", HIDING_WIDTHS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (FP32, -math.inf),
        (FP32, -1e9),
        (FP32, torch.finfo(FP32).min),
        (BF16, -1e9),
        (FP16, torch.finfo(FP16).min),
        (None, None),
    ],
    ids=str,
)
def test_fully_hidden_rows_give_zeros(device, dtype, value, width):
    x, dy = normal((3, width), device), normal((3, width), device)
    visible = torch.ones(3, width, dtype=torch.bool, device=device)
    visible[1], visible[2, 10:] = False, False
    expected = check(x, dy=dy, mask=visible)
    assert not any(t[1].any() for t in expected)
    if dtype is not None:
        bias = torch.zeros(3, width, dtype=dtype, device=device).masked_fill(~visible, value)
        actual = reference.results_and_gradients(lambda x: scaled_softmax(x, bias=bias), [x], [dy])
        assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("width", HIDING_WIDTHS)
def test_extreme_logits(device, width):
    x = normal((4, width), device, FP32)
    x[0] *= 1e30
    x[1] -= 20000
    x[2, 1:] = -math.inf
    x[3, 5] = math.nan
    mask = torch.arange(width, device=device) < 40
    check(x[:3], mask=mask)
    assert scaled_softmax(x, mask=mask)[3, :40].isnan().all()


@pytest.mark.parametrize("width", HIDING_WIDTHS)
def test_parts_of_a_row_far_apart(device, width):
    x = normal((4, width), device, FP32)
    x[0, -9:] += 300
    x[1, :-9] = -math.inf
    x[2] = torch.finfo(FP32).min
    x[3, 8:-9] = torch.finfo(FP32).min
    check(x)


@pytest.mark.parametrize("width", HIDING_WIDTHS)
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_hidden_columns_may_hold_anything(device, width, junk):
    x, dy = normal((5, width), device), normal((5, width), device)
    mask = torch.rand(x.shape, device=device) < 0.5
    visible = mask & softmax_reference.causal_mask(5, width, device)
    for options in ({"mask": mask}, {"bias": torch.where(mask, 0, -math.inf)}):
        softmax = functools.partial(scaled_softmax, causal=True, **options)
        clean, dirty = (
            reference.results_and_gradients(softmax, [t], [dy]) for t in (x, x.where(visible, junk))
        )
        assert all(map(torch.equal, dirty, clean))


def test_strided_tensors(device):
    x = normal((2, 3, 2, 5, 2, 80), device)[..., 8:72]
    check(x.permute(4, 3, 2, 1, 0, 5), mask=torch.rand(5, 1, 3, 1, 64, device=device) < 0.7, causal=True)
    check(x[..., 1:].mT, dy=x[..., :-1].mT)
    check(x[0, 0], bias=x[1, 1, :, :1], dy=x[0, 0, 0, 0, 0].expand(x[0, 0].shape))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 5)], ids=str)
def test_empty(device, shape):
    x, bias = normal(shape, device), normal(shape[-1:], device)
    results = reference.results_and_gradients(
        lambda x, b: scaled_softmax(x, bias=b, causal=True), [x, bias], [x]
    )
    assert all(map(torch.equal, results, (x, x, torch.zeros_like(bias))))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 257])
@pytest.mark.huge
def test_more_than_2_to_the_31_elements(width):
    x = torch.randn((1 << 15) + 1, 256, width, device="cuda", dtype=BF16)
    whole = reference.results_and_gradients(lambda x: scaled_softmax(x, causal=True), [x], [x])
    torch.testing.assert_close([t[-1] for t in whole], check(x[-1], dy=x[-1], causal=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scaled_softmax(x.long()), TypeError, "x is torch.int64"),
        (lambda x: scaled_softmax(x[0, 0]), ValueError, "x has no dimensions"),
        (lambda x: scaled_softmax(x[0], causal=True), ValueError, "causal needs at least two"),
        (lambda x: scaled_softmax(x, x[0, 0]), TypeError, "scale is a tensor"),
        (lambda x: scaled_softmax(x, math.inf), ValueError, "scale is inf"),
        (lambda x: scaled_softmax(x, mask=x), TypeError, "mask is torch.bfloat16"),
        (lambda x: scaled_softmax(x, mask=x[:2] > 0), ValueError, "mask has shape .* must broadcast"),
        (lambda x: scaled_softmax(x, bias=x[None]), ValueError, "bias has shape .* must broadcast"),
        (lambda x: scaled_softmax(x, bias=x > 0), TypeError, "bias is torch.bool"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(normal((3, 8), device))


def test_the_scale_is_checked_without_data():
    with pytest.raises(ValueError, match="scale is inf"):
        scaled_softmax(torch.empty(3, 8, device="meta"), 1e39)
