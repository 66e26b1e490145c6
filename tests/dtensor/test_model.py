"""A layer under torch's own tensor parallelism, and the operators that have no DTensor rule."""

import copy

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import turbofan
from tests.dtensor.checks import assert_same, mesh_of, randn, spread


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q_norm = turbofan.nn.LayerNorm(64), turbofan.nn.RMSNorm(16)
        self.q, self.k, self.v, self.out = (torch.nn.Linear(64, n, bias=False) for n in (64, 32, 32, 64))

    def forward(self, x):
        y = self.norm(x)
        q, k, v = (project(y).unflatten(-1, (-1, 16)) for project in (self.q, self.k, self.v))
        return self.out(turbofan.flash_attn_func(self.q_norm(q), k, v, causal=True).flatten(2))


def tensor_parallel_layer():
    mesh, whole, x = mesh_of("cpu", (2,)), Layer(), torch.randn(3, 8, 64)
    plan = {name: ColwiseParallel(input_layouts=Shard(1), use_local_output=False) for name in "qkv"}
    plan |= {"norm": SequenceParallel(), "q_norm": SequenceParallel(sequence_dim=2)}
    plan["out"] = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    layer = parallelize_module(copy.deepcopy(whole), mesh, plan)
    for step in range(2):
        actual, expected = layer(spread(x, "1", mesh)), whole(x)
        assert_same(f"output of step {step}", actual, expected)
        for model, output in ((layer, actual), (whole, expected)):
            model.zero_grad()
            output.square().sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
        for name, parameter in whole.named_parameters():
            assert_same(f"gradient of {name}", layer.get_parameter(name).grad, parameter.grad)


def test_a_layer_trains_under_parallelize_module(ranks):
    ranks(2).run(tensor_parallel_layer)


def no_rule():
    mesh, group = mesh_of("cpu", (2,)), torch.distributed.group.WORLD
    x, weight = spread(randn("cpu", 128, 128).bfloat16(), "0", mesh), spread(randn("cpu", 128), "R", mesh)
    q = spread(randn("cpu", 2, 8, 2, 16), "1", mesh)
    for call in (
        lambda: turbofan.quantize_fp8(x),
        lambda: turbofan.fp8_linear(x, x),
        lambda: turbofan.flash_attn_usp_func(q, q, q, ring_group=group),
        lambda: turbofan.allreduce_residual_rmsnorm(x, x, weight, group),
    ):
        with pytest.raises(NotImplementedError, match="sharding strategy"):
            call()


def test_operators_without_a_rule_refuse(ranks):
    ranks(2).run(no_rule)
