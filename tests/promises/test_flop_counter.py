"""FlopCounterMode counts attention and the linear layers as it counts torch's own."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import turbofan
from tests.attention.cases import BF16, FP32, Maker, attend, inputs_of
from tests.dtensor.checks import mesh_of, spread
from tests.linear.reference import FP8, MXFP4
from tests.usp import cases as usp_cases
from tests.usp.cases import Grid

CPU = Maker("cpu", FP32)


def counted(function, **arguments):
    """The forward's count and the backward's."""
    leaves = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments
    )
    with FlopCounterMode(display=False) as forward:
        result = function(**leaves)
    with FlopCounterMode(display=False) as backward:
        result.backward(torch.ones_like(result))
    return forward.get_total_flops(), backward.get_total_flops()


def torchs_count(lengths_q, lengths_k, h, d, dv):
    forward = backward = 0
    for sq, sk in zip(lengths_q, lengths_k, strict=True):
        shapes = (1, h, sq, d), (1, h, sk, d), (1, h, sk, dv)
        forward += sdpa_flop_count(*shapes)
        backward += sdpa_backward_flop_count((1, h, sq, dv), *shapes)
    return forward, backward


@pytest.mark.parametrize("function", [attend, turbofan.flash_attn_fp8_func], ids=["plain", "fp8"])
@pytest.mark.parametrize("backend", ["auto", "unfused"])
def test_dense_attention(make, function, backend):
    inputs = inputs_of(make.dense(2, 5, 7, 4, 2, 24, 16, words="causal+seqlens", backend=backend))
    assert counted(function, **inputs) == torchs_count([5, 5], [7, 7], 4, 24, 16)


def test_packed_projections():
    q, kv, qkv = CPU.normal(2, 5, 4, 8), CPU.normal(2, 7, 2, 1, 8), CPU.normal(2, 5, 3, 4, 8)
    assert counted(turbofan.flash_attn_kvpacked_func, q=q, kv=kv) == torchs_count([5, 5], [7, 7], 4, 8, 8)
    assert counted(turbofan.flash_attn_qkvpacked_func, qkv=qkv) == torchs_count([5, 5], [5, 5], 4, 8, 8)


@pytest.mark.parametrize("lengths", [([3, 0, 9], [4, 2, 5]), ([], [])], ids=str)
def test_varlen_attention_counts_each_sequence(make, lengths):
    inputs = inputs_of(make.packed(*lengths, 4, 2, 24, 16, after=3))
    assert counted(attend, **inputs) == torchs_count(*lengths, 4, 24, 16)


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(kind):
    problems = CPU.dense(3, 5, 7, 4, 2, 24, 16), CPU.packed([5] * 3, [7] * 3, 4, 2, 24, 16)
    linear = {"x": CPU.normal(128, 256), "weight": CPU.normal(384, 256)}
    mode = FakeTensorMode() if kind == "fake" else contextlib.nullcontext()
    blank = mode.from_tensor if kind == "fake" else lambda t: t.to("meta")
    problems, linear = tree_map_only(torch.Tensor, blank, (problems, linear))
    with mode:
        for problem in problems:
            assert counted(attend, **inputs_of(problem)) == torchs_count([5] * 3, [7] * 3, 4, 24, 16)
        assert counted(turbofan.fp8_linear, **linear) == (2 * 128 * 256 * 384, 4 * 128 * 256 * 384)


def test_inference_mode():
    q = CPU.normal(1, 128, 1, 128)
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        turbofan.fp8_linear(turbofan.flash_attn_func(q, q, q), q[0, :, 0])
    assert counter.get_total_flops() == torchs_count([128], [128], 1, 128, 128)[0] + 2 * 128**3


@pytest.mark.parametrize("recipe", [*FP8[::2], *MXFP4], ids=str)
def test_linear_layers(make, recipe):
    inputs = {"x": make.normal(3, 7, 200), "weight": make.normal(77, 200), "bias": make.normal(77)}
    expected = counted(lambda x, weight, bias: F.linear(x, weight, bias), **inputs)
    assert counted(lambda x, weight, bias: recipe(x, weight, bias), **inputs) == expected
    x, weight = inputs["x"], inputs["weight"]
    assert counted(lambda x: recipe(x, weight), x=x) == (expected[0], expected[0])


def count_shards(grid, problems):
    shards = (usp_cases.own_problem(grid, problem) | {"return_lse": False} for problem in problems)
    return [counted(usp_cases.attend, **inputs_of(shard)) for shard in shards]


@pytest.mark.parametrize("grid", [Grid(2, 1), Grid(1, 2, "zigzag"), Grid(2, 2, "zigzag")], ids=str)
def test_each_rank_counts_its_share_of_usp(ranks, grid):
    dense = CPU.dense(2, 8, 24, 4, 1, 24, 16, causal=True)
    problems = [dense, dense | {"fp8": True}, CPU.packed([8, 24], [16, 8], 4, 1, 24, 16)]
    wholes = [
        torchs_count(*lengths, 4, 24, 16) for lengths in [([8, 8], [24, 24])] * 2 + [([8, 24], [16, 8])]
    ]
    shares = [(forward // grid.size, backward // grid.size) for forward, backward in wholes]
    assert ranks(grid.size).run(count_shards, grid, problems) == [shares] * grid.size


def count_dtensors():
    mesh = mesh_of("cpu")
    x, y = spread(CPU.normal(2, 6, 4, 8), "02", mesh), spread(CPU.normal(12, 4, 8), "11", mesh)
    offsets = spread(CPU.ints([0, 5, 12]), "RR", mesh)
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 7, "max_seqlen_k": 7}
    return counted(attend, q=x, k=x, v=x), counted(attend, q=y, k=y, v=y, **packing)


def test_dtensors_count_whole_as_torchs_do(ranks):
    expected = torchs_count([6, 6], [6, 6], 4, 8, 8), torchs_count([5, 7], [5, 7], 4, 8, 8)
    assert ranks(4).run(count_dtensors) == [expected] * 4


@pytest.mark.usefixtures("fresh_compiler")
def test_the_partitioner_counts_symbolic_sizes_without_fixing_them():
    def layer(x, weight, offsets):
        q = turbofan.fp8_linear(x, weight).unflatten(1, (2, 8))
        return turbofan.flash_attn_varlen_func(q, q, q, offsets, offsets, 9, 9).sin().float().square().sum()

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager_decomp_partition")
    weight = CPU.normal(16, 24, dtype=BF16).requires_grad_()
    for stance, bounds in [("default", [0, 3, 9]), ("fail_on_recompile", [0, 4, 7, 13])]:
        arguments = CPU.normal(bounds[-1], 24, dtype=BF16), weight, CPU.ints(bounds)
        with torch._functorch.config.patch(activation_memory_budget=0.5), torch.compiler.set_stance(stance):
            found = torch.autograd.grad(compiled(*arguments), weight)
        torch.testing.assert_close(found, torch.autograd.grad(layer(*arguments), weight))
