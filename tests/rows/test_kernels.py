"""Reaches every GPU kernel of the norms and softmax, and every way of laying their teams out.

The comments say what a shape gets on a GPU of 132 SMs. Widths leave the last threads of a team
with fewer packets than the first, and row counts leave the last teams of a block without a row.
"""

import random

import pytest
import torch

import turbofan
from tests.norm.test_norm import ADDING, BF16, FP16, FP32, KINDS, check, check_dual, make
from tests.softmax import test_softmax
from tests.support import reference

pytestmark = pytest.mark.gpu
nan_filled = pytest.mark.usefixtures("nan_filled_memory")

SHAPES = [
    (5, 61),  # the streaming kernels
    (29, 504),  # few rows, with 8 elements for each thread
    (7, 3000),  # and 16
    (3, 20008),  # over a cluster
    (333, 56),  # many rows, with 8 elements
    (1403, 408),  # 16 in the backward
    (1801, 1480),  # 24
    (2011, 1160),  # also in LayerNorm's backward
    (2203, 2040),  # 32
    (70, 20008),  # over a cluster
    (150, 40008),  # of more warps than a warp has lanes
]
# The forwards ask L2 for rows only if x has over 20 MiB.
PREFETCHED_ELEMENTS = 11 << 20
WIDTHS = [72, 1000, 1480, 3000, 8000, 20008, 60000]

DTYPES = [(FP32, FP32), (FP32, BF16), (BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32)]
NORMS = [
    *((kind, dtype, weight_dtype, None) for kind in KINDS for dtype, weight_dtype in DTYPES),
    *(
        (kind, dtype, weight_dtype, FP32)
        for kind in ADDING
        for dtype, weight_dtype in DTYPES
        if dtype != FP32
    ),
]


@nan_filled
@pytest.mark.parametrize(("kind", "dtype", "weight_dtype", "residual_dtype"), NORMS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_norm_kernel(shape, kind, dtype, weight_dtype, residual_dtype):
    inputs, grads = make(kind, "cuda", shape, dtype, weight_dtype, residual_dtype)
    inputs[0][::3] += 4  # sends these rows through LayerNorm's second pass
    check(kind, inputs, grads)


@nan_filled
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_softmax_kernel(shape, dtype):
    x, bias = (test_softmax.normal(shape, "cuda", dtype) for _ in range(2))
    mask = torch.rand(shape, device="cuda") < 0.8
    test_softmax.check(x)
    test_softmax.check(x, mask=mask, causal=True)
    test_softmax.check(x, bias, mask=mask, scale=0.5)


@nan_filled
@pytest.mark.parametrize("kind", ["rmsnorm", "layernorm", "softmax"])
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_that_are_asked_for_ahead(width, folded, kind):
    shape = (PREFETCHED_ELEMENTS // width // 15 + 1, 3, 5, width)
    inputs, grads = make("rmsnorm" if kind == "softmax" else kind, "cuda", shape)
    if folded:
        inputs[0] = inputs[0].transpose(1, 2).contiguous().transpose(1, 2)
    if kind == "softmax":
        test_softmax.check(inputs[0], dy=grads[0])
    else:
        check(kind, inputs, grads)


def random_shape(pick):
    width = pick.choice(WIDTHS)
    return pick.choice([1, pick.randrange(2, 65), 70, PREFETCHED_ELEMENTS // width + 1]), width


@nan_filled
@pytest.mark.parametrize(
    "shapes",
    [
        ((1, 20008), (1, 504)),  # a narrow row among the clusters of a wide one
        ((5, 72), (3, 20008)),
        ((1, 128), (40, 504)),  # only the second needs the kernel that goes down columns
        ((0, 504), (1, 128)),
        ((600, 20008), (0, 64)),
        ((300, 4000), (2, 504)),  # one block has all of the second weight's gradient
        *(tuple(map(random_shape, [random.Random(seed)] * 2)) for seed in range(60)),
    ],
    ids=str,
)
def test_two_unlike_norms_in_one_launch(shapes):
    (first, dy1), (second, dy2) = (make("rmsnorm", "cuda", shape) for shape in shapes)
    check_dual(first + second, dy1 + dy2, eps2=0.5)


@pytest.mark.parametrize(
    "shape", [(1, 128), (1, 16384), (5, 128), (64, 4096), (3000, 1536), (70, 40000), (9, 1001)], ids=str
)
def test_a_training_step_waits_for_each_kernel(shape):
    """In a graph each kernel starts while those ahead still run, and reuses memory that they read."""
    (x, weight), grads = make("rmsnorm", "cuda", shape)
    weights = [1 + torch.randn_like(weight) / 8 for _ in range(24)]

    def step(after_each):
        def layers(x, *weights):
            for first, second, bias in zip(*(weights[i::3] for i in range(3)), strict=True):
                x = after_each(turbofan.scaled_softmax(x, 0.05))
                x = after_each(turbofan.rmsnorm(x, first, 0.0))
                x = after_each(turbofan.layernorm(x, second, bias))
            return x

        return reference.results_and_gradients(layers, [x, *weights], grads)

    def drain(result):
        torch.cuda.synchronize()
        result.register_hook(lambda _: torch.cuda.synchronize())
        return result

    expected = step(drain)
    assert all(t.any() for t in expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = step(lambda result: result)
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, actual, expected))
