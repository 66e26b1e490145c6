"""A compiled backward has its forward's random draws, however the compiler is told to save memory.

promises/test_machinery.py holds each operator to eager's results at each memory budget.
"""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import turbofan
from turbofan.ops._linear.chain import Layer, run_chain

OPS = torch.ops.turbofan


def at_budget(budget):
    return torch._functorch.config.patch(activation_memory_budget=budget)


def draws(q, k, v, gain):
    """Two calls that look alike, one with the caller's own draw, two roundings that look alike, and
    torch's own dropout."""
    seeds = None, None, torch.randint(2**62, (q.shape[0], q.shape[2]), device=q.device)
    calls = [turbofan.flash_attn_func(q, k, v, 0.3, return_attn_probs=True, dropout_seed=s) for s in seeds]
    rounded = [turbofan.dequantize_mxfp4(*turbofan.quantize_mxfp4(v, stochastic_rounding=True)) for _ in "ab"]
    parts = torch.stack([*(out for out, _ in calls), *rounded, torch.dropout(q, 0.5, True)])
    return gain * parts, torch.stack([probs for _, probs in calls])


def operands(device):
    q, k, v = (torch.randn(2, 24, 2, 32, device=device) for _ in "qkv")
    return q, k, v.requires_grad_(), torch.full((6, *v.shape), 2.0, device=device, requires_grad=True)


def assert_one_draw_for_each_call(function, device, steps=2):
    """The results show what the forward drew, and the gradients what the backward used."""
    seen = []
    for _ in range(steps):
        q, k, v, gain = operands(device)
        y, probs = function(q, k, v, gain)
        dy = torch.randn_like(y)
        dv, dgain = torch.autograd.grad(y, (v, gain), dy)
        torch.testing.assert_close(dgain, y / 2 * dy)
        torch.testing.assert_close(
            dv, torch.einsum("nbhqk,nbqhd->bkhd", probs, 2 * dy[:3]), atol=1e-4, rtol=0
        )
        assert not torch.equal(y[3], y[4])
        seen += [*(probs == 0).flatten(1)]
    assert len(torch.stack(seen).unique(dim=0)) == 3 * steps


def selective(*saved):
    def policy(_context, op, *_args, **_kwargs):
        return CheckpointPolicy.MUST_SAVE if op in saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda *inputs: checkpoint(draws, *inputs, use_reentrant=False, context_fn=contexts)


@torch.compiler.nested_compile_region
def region(*inputs):
    return draws(*inputs)


WAYS = {
    "plain": draws,
    "checkpoint": lambda *inputs: checkpoint(draws, *inputs, use_reentrant=False),
    "selective": selective(),
    "attention saved": selective(OPS._attn_fwd.default),
    "region": lambda *inputs: region(*inputs),
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("budget", [1.0, 0.5, 0.0])
@pytest.mark.parametrize("way", WAYS)
def test_aot_eager(device, way, budget):
    with at_budget(budget):
        assert_one_draw_for_each_call(torch.compile(WAYS[way], fullgraph=True, backend="aot_eager"), device)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("way", "budget"), [("plain", 0.5), ("plain", 0.0), ("checkpoint", 1.0)])
def test_inductor(device, way, budget):
    with at_budget(budget):
        assert_one_draw_for_each_call(torch.compile(WAYS[way], fullgraph=True), device)


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("way", "budget"), [("plain", 1.0), ("plain", 0.0), ("checkpoint", 1.0)])
def test_cuda_graphs(way, budget):
    compiled = torch.compile(WAYS[way], fullgraph=True, mode="reduce-overhead")

    def step(*inputs):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    with at_budget(budget):
        assert_one_draw_for_each_call(step, "cuda", steps=5)


@pytest.mark.parametrize("way", ["selective", "attention saved"])
def test_selective_checkpointing_in_eager(device, way):
    assert_one_draw_for_each_call(WAYS[way], device)


class Draws(torch.nn.Module):
    def forward(self, q, k, v, gain):
        return draws(q, k, v, gain)


@pytest.mark.usefixtures("fresh_compiler")
def test_an_exported_program(device):
    exported = torch.export.export(Draws(), operands(device))
    for module in (exported.module(), exported.run_decompositions().module()):
        assert_one_draw_for_each_call(module, device)
        with at_budget(0.0):
            assert_one_draw_for_each_call(torch.compile(module, backend="aot_eager"), device)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_delayed_scales_are_read_once(checkpointed):
    """Other passes move the history between a forward and its backward."""
    history, backend = torch.zeros(3, 5), AotEagerAndRecordGraphs()

    def layer(x, weight):
        return run_chain(x, [Layer(weight, history=history, recipe="tensorwise", variant="e4m3")])[0]

    function = partial(checkpoint, layer, use_reentrant=False) if checkpointed else layer
    with at_budget(0.0):
        torch.compile(function, fullgraph=True, backend=backend)(
            *torch.randn(2, 16, 16, requires_grad=True).unbind()
        ).sum().backward()
    graphs = *backend.fw_graphs, *backend.bw_graphs
    for name, counts in {
        "_amaxes_in_force": [1, 0],
        "_gradient_amax": [0, 1],
        "_record_amaxes": [0, 1],
    }.items():
        assert [graph.code.count(f"turbofan.{name}") for graph in graphs] == counts


@pytest.mark.usefixtures("fresh_compiler")
def test_the_default_partitioner_repeats_no_collective():
    """The backward has all of the call's inputs, and compilers do not drop such a call as unused."""
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph.code)
        return graph

    def block(x, weight):
        return turbofan.allreduce_residual_rmsnorm(x, None, weight, (0,))[0] * x

    compiled = torch.compile(block, fullgraph=True, backend=aot_autograd(fw_compiler=record))
    compiled(torch.randn(4, 8, requires_grad=True), torch.ones(8)).sum().backward()
    assert [code.count("turbofan._reduce_norm_fwd") for code in graphs] == [1, 0]


@pytest.mark.compiled
def test_a_cached_graph_serves_only_its_own_binding():
    counts = torch._dynamo.utils.counters["aot_autograd"]
    marked = torch._inductor.config.unsafe_marked_cacheable_functions
    assert any(marked["turbofan"] in path for path in torch.ops.loaded_libraries)

    def hits_the_cache():
        torch.compiler.reset()
        before = counts["autograd_cache_hit"]
        torch.compile(turbofan.rmsnorm, fullgraph=True)(torch.ones(2, 8), torch.ones(8))
        return counts["autograd_cache_hit"] > before

    with fresh_cache():
        assert [hits_the_cache(), hits_the_cache()] == [False, True]
        with torch._inductor.config.patch(unsafe_marked_cacheable_functions={"turbofan": "another binding"}):
            assert not hits_the_cache()
