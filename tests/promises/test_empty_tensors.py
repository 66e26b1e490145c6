"""A call on tensors with no elements returns at once, however large their other sizes are.

A loop over these sizes would never end, and scratch for them would not fit.
"""

import pytest
import torch

import turbofan
from tests.linear.reference import FP8, MXFP4
from tests.usp import cases as usp_cases
from tests.usp.cases import Grid

HUGE = 2**50


@pytest.fixture
def empty(device, dtype):
    return lambda *shape: torch.ones(shape, dtype=dtype, device=device, requires_grad=True)


def assert_all_zero(results, *leaves):
    """Runs the backward too. What has elements after all is a sum of no terms."""
    results = [t for t in (results if isinstance(results, tuple) else (results,)) if t is not None]
    trained = [t for t in results if t.requires_grad]
    gradients = torch.autograd.grad(trained, leaves, [torch.ones_like(t) for t in trained])
    assert [t.shape for t in gradients] == [t.shape for t in leaves]
    assert all(t.numel() == 0 or not t.any() for t in (*results, *gradients))


@pytest.mark.parametrize("shape", [(HUGE, 0), (0, HUGE), (2**60, 0), (0, 2**60)], ids=str)
def test_quantizers(empty, shape):
    x = empty(*shape)
    for recipe in ("tensorwise", "blockwise", "blockwise_2d"):
        data, scale, data_t, scale_t = turbofan.quantize_fp8(x, recipe, with_transpose=True)
        assert turbofan.dequantize_fp8(data, scale, recipe).shape == shape
        assert turbofan.dequantize_fp8(data_t, scale_t, recipe).shape == shape[::-1]
        if recipe == "tensorwise":
            assert scale == scale_t == turbofan.quantize_fp8(x.new_zeros(1))[1]
    if len(x) == 0:  # rows have a scale even if they are empty
        assert turbofan.quantize_fp8(x, "rowwise")[1].shape == (0, 1)
    for options in ({"tiles": True}, {"hadamard": True, "stochastic_rounding": True}):
        data, scale, data_t, scale_t = turbofan.quantize_mxfp4(x, with_transpose=True, **options)
        assert turbofan.dequantize_mxfp4(data, scale).shape == shape
        assert turbofan.dequantize_mxfp4(data_t, scale_t).shape == shape[::-1]


@pytest.mark.parametrize("recipe", [*FP8[::2], *MXFP4], ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(HUGE, 0, 0), (0, HUGE, 0), (0, 0, HUGE)])
def test_linear_layers(empty, recipe, m, k, n):
    x, weight = empty(m, k), empty(n, k)
    assert_all_zero(recipe(x, weight), x, weight)


@pytest.mark.parametrize("shape", [(HUGE, 0), (2**25, 2**25, 0), (HUGE, 0, 8), (0, HUGE, 8)], ids=str)
def test_norms(empty, shape):
    x, residual, weight, bias = empty(*shape), empty(*shape), empty(shape[-1]), empty(shape[-1])
    assert_all_zero(turbofan.rmsnorm(x, weight), x, weight)
    assert_all_zero(turbofan.add_layernorm(x, residual, weight, bias), x, residual, weight, bias)
    assert_all_zero(turbofan.dual_rmsnorm(x, weight, residual, bias), x, residual, weight, bias)
    turbofan.fused_add_rmsnorm(x.detach(), residual.detach(), weight.detach())


@pytest.mark.parametrize("shape", [(HUGE, 0), (0, HUGE), (HUGE, 0, 8), (2**25, 2**25, 0)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_softmax(empty, shape, causal):
    x, bias = empty(*shape), empty(1)
    assert_all_zero(turbofan.scaled_softmax(x, mask=bias > 0, bias=bias, causal=causal), x, bias)


def test_collectives(empty):
    x, weight = empty(HUGE, 0), empty(0)
    for reduce in (turbofan.allreduce_residual_rmsnorm, turbofan.reducescatter_residual_rmsnorm):
        assert_all_zero(reduce(x, x, weight, (0,)), x, weight)
        assert reduce(x.detach(), None, weight.detach(), (0,), block_quant_fp8=True)[0].shape == x.shape
    assert_all_zero(turbofan.allgather_dual_rmsnorm(x, HUGE, weight, weight, (0,)), x, weight)


# b, sq, sk, h, hk
NO_QUERIES = [
    (2**25, 0, 0, 2**25, 2**25),
    (HUGE, 0, 0, 2, 2),
    (0, 2**40, 2**40, 2, 2),
    (2**20, 2**30, 2, 0, 0),
]
NO_QUERIES += [(1, 0, 2, HUGE, 1)]


@pytest.mark.parametrize("backend", ["auto", "unfused"])
@pytest.mark.parametrize(("b", "sq", "sk", "h", "hk"), NO_QUERIES)
def test_attention(empty, backend, b, sq, sk, h, hk):
    q, kv, bias = empty(b, sq, h, 20), empty(b, sk, 2, hk, 20), empty(1)
    options = {"bias": bias, "dropout_p": 0.5, "causal": True, "return_lse": True, "backend": backend}
    assert_all_zero(turbofan.flash_attn_kvpacked_func(q, kv, **options), q, kv, bias)
    assert_all_zero(turbofan.flash_attn_fp8_func(q, *kv.unbind(2), **options), q, kv, bias)
    assert turbofan.attention_backend(q, *kv.unbind(2), backend=backend) in ("native", "unfused")


def test_varlen_attention_and_a_sink(empty, device):
    q, offsets = empty(0, HUGE, 8), torch.zeros(3, dtype=torch.int32, device=device)
    assert_all_zero(turbofan.flash_attn_varlen_func(q, q, q, offsets, offsets, 0, 0), q)
    q, sink = empty(HUGE, 0, 2, 8), empty(2)
    assert_all_zero(turbofan.flash_attn_func(q, q, q, sink=sink), q, sink)


def test_a_call_without_queries_is_still_checked():
    q, lengths = torch.empty(2, 0, 1, 8), torch.tensor([0, 1], dtype=torch.int32)
    with pytest.raises(ValueError, match=r"seqlens_q\[1\] is 1"):
        turbofan.flash_attn_func(q, q, q, seqlens_q=lengths)
    with pytest.raises(ValueError, match="softmax_scale is 3e"):
        turbofan.flash_attn_func(q, q, q, softmax_scale=3e38)


def attend_to_nothing(grid):
    for shape in [(HUGE, 0, 2, 8), (0, 2**40, 2, 8)]:
        q, sink = torch.empty(shape, requires_grad=True), torch.ones(2, requires_grad=True)
        assert_all_zero(
            usp_cases.attend(q=q, k=q, v=q, sink=sink, return_lse=True, **grid.arguments()), q, sink
        )


@pytest.mark.parametrize("grid", [Grid(1, 2), Grid(2, 1, "zigzag")], ids=str)
def test_usp(ranks, grid):
    ranks(2).run(attend_to_nothing, grid)
