"""The fused collectives on groups of processes, against one process. GPU cases use peer memory."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import turbofan
from tests.collective.cases import KINDS, Gather, Reduce, by_columns, each_kind, every_option, misaligned
from tests.support.ranks import collectives_of, subgroup
from tests.support.watcher import Watcher

gpu = pytest.mark.gpu
every_group = pytest.mark.parametrize(
    ("size", "device"), [(2, "cpu"), (4, "cpu"), pytest.param(2, "cuda", marks=gpu)]
)


def peer_memory(device, max_bytes=1 << 22):
    if device == "cpu":
        return contextlib.nullcontext()
    return turbofan.enable_peer_memory(dist.group.WORLD, max_bytes, timeout=120)


def place():
    return dist.group.WORLD, dist.get_rank(), dist.get_world_size()


def own_inputs(case, device):
    return case.tensors(case.inputs, dist.get_rank(), dist.get_world_size(), device, seed=0)


def collectives_so_far():
    return collectives_of(dist.group.WORLD)


def check_all(cases, by_rank):
    for case, *results in zip(cases, *by_rank, strict=True):
        case.check(results)


def run_cases(cases, device, max_bytes=1 << 22, **options):
    with peer_memory(device, max_bytes):
        return [case.run(*place(), device, **options) for case in cases]


@every_group
@pytest.mark.parametrize("tokens", [0, 1, 7, 24])
def test_every_option_matches_one_process(ranks, size, device, tokens):
    cases = every_option(tokens)
    check_all(cases, ranks(size, device).run(run_cases, cases, device))


def test_a_rank_that_is_alone(device):
    for case in every_option(5):
        case.check([case.run((0,), 0, 1, device)])


@pytest.mark.parametrize("arrange", [misaligned, by_columns])
def test_strided_inputs_and_gradients(ranks, device, arrange):
    cases = each_kind(5) + each_kind(6)
    check_all(cases, ranks(2, device).run(run_cases, cases, device, arrange=arrange))


def test_widths_that_peer_memory_leaves_to_the_group(ranks, device):
    cases = [Reduce(kind, 3, width) for kind in KINDS for width in (3, 229, 16392)] + [Gather(3, (131, 5, 8))]
    check_all(cases, ranks(2, device).run(run_cases, cases, device))


@gpu
def test_two_shots(ranks):
    cases = [Reduce(kind, 511, 4096, extra=True) for kind in KINDS] + [Gather(901, (1536, 512, 64))]
    check_all(cases, ranks(2, "cuda").run(run_cases, cases, "cuda"))


@gpu
def test_every_option_past_max_bytes(ranks):
    cases = every_option(7) + each_kind(1)
    check_all(cases, ranks(2, "cuda").run(run_cases, cases, "cuda", max_bytes=1))


def count_collectives(case, device):
    before = collectives_so_far()
    results = case.call(dist.group.WORLD, **own_inputs(case, device))
    return collectives_so_far() - before, [t for t in results.values() if t is not None]


def routes(device):
    for case in each_kind(8):
        limit = 8 * 2 * (sum(case.widths) if isinstance(case, Gather) else case.width)
        with peer_memory(device, limit):
            count, fused = count_collectives(case, device)
            assert count == 0
            assert count_collectives(case, "cpu")[0] > 0
            with pytest.raises(ValueError, match="has peer memory already"):
                peer_memory(device)
        with peer_memory(device, limit - 1):
            assert count_collectives(case, device)[0] > 0
        count, unfused = count_collectives(case, device)
        assert count > 0
        torch.testing.assert_close(fused, unfused)
    with pytest.raises(ValueError, match=r"max_bytes is \[100, 101\], by rank"):
        peer_memory(device, 100 + dist.get_rank())

    twin = subgroup((0, 1))
    with turbofan.enable_peer_memory(twin, 1 << 20):
        before = collectives_so_far(), collectives_of(twin)
        case.call((0, 1), **own_inputs(case, device))
        assert (collectives_so_far(), collectives_of(twin)) == before


@gpu
def test_peer_memory_serves_calls_up_to_max_bytes_until_it_is_closed(ranks):
    ranks(2, "cuda").run(routes, "cuda")


def backward_of_some(device):
    """Rank 1 uses only y, which must not keep it out of a collective."""
    group, rank, _ = place()
    for case in each_kind(5):
        for trained in case.inputs:
            inputs = own_inputs(case, device)
            leaf = inputs[trained].requires_grad_()
            results = [t for t in case.call(group, **inputs).values() if t is not None]
            loss = results[0].sum() + sum(0 * t.sum() for t in results[1:] if rank == 0)
            before = collectives_so_far()
            with Watcher() as watcher:
                (alone,) = torch.autograd.grad(loss, leaf)
            assert sum(watcher.turbofan_calls[0][1][-1]) == 1, "a gradient that nobody needs was asked for"
            if case == Reduce("all", 5):
                assert collectives_so_far() == before, "a plain all-reduce's backward communicated"

            leaves = [t.requires_grad_() for t in inputs.values()]
            next(iter(case.call(group, **inputs).values())).sum().backward()
            torch.testing.assert_close(alone, leaves[list(inputs).index(trained)].grad)


def test_frozen_inputs_and_unused_results(ranks):
    ranks(2).run(backward_of_some, "cpu")


def quantized_in_each_mode(device):
    group = dist.group.WORLD

    def checkpointed(*args, **kwargs):
        return checkpoint(case.call, *args, **kwargs, use_reentrant=False)

    with peer_memory(device):
        for case in each_kind(5):
            inputs = own_inputs(case, device) | {"block_quant_fp8": True}
            for call in (checkpointed, torch.autocast(device, torch.float16)(case.call)):
                case.check_quantized(case.call(group, **own_inputs(case, device)), call(group, **inputs))
            inputs[next(iter(inputs))].requires_grad_()
            with pytest.raises(
                RuntimeError, match="block_quant_fp8 is True and an input requires a gradient"
            ):
                case.call(group, **inputs)


def test_quantized_results_under_checkpointing_autocast_and_autograd(ranks, device):
    ranks(2, device).run(quantized_in_each_mode, device)


def run_compiled(cases, device, recompiles, **options):
    """Each case goes through one compiled function, which gets its token count as an argument."""
    torch.compiler.reset()

    def function(case, group, tensors, options):
        return case.call(group, **tensors, **options)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, **options)
    results = []
    with peer_memory(device), torch._dynamo.config.patch(recompile_limit=32):
        for number, case in enumerate(cases):

            def call(group, block_quant_fp8=False, case=case, **tensors):
                return compiled(case, group, tensors, {"block_quant_fp8": block_quant_fp8})

            with torch.compiler.set_stance("default" if number < recompiles else "fail_on_recompile"):
                results.append(case.run(*place(), device, call))
    return results


@every_group
def test_compiled_with_a_rank_that_has_no_tokens(ranks, size, device):
    cases = each_kind(size - 1)
    check_all(cases, ranks(size, device).run(run_compiled, cases, device, len(cases), backend="aot_eager"))


def test_compiles_once_for_all_token_counts(ranks, device):
    cases = each_kind(13) + each_kind(18) + each_kind(32)
    check_all(cases, ranks(2, device).run(run_compiled, cases, device, 4, backend="aot_eager"))


def run_inductor(cases, device, cache):
    counters.clear()
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        results = run_compiled(cases, device, len(cases))
    return results, counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]


def test_inductor_with_a_cache_that_the_ranks_share(ranks, device, tmp_path):
    """With 1 token, rank 1 has only empty results. With 4, the ranks' graphs differ only in the rank."""
    cases = [Reduce("scatter", 1), Gather(1), Reduce("scattered_residual", 4, extra=True)]
    for is_warm in (False, True):
        results, misses, hits = zip(
            *ranks(2, device).run(run_inductor, cases, device, str(tmp_path)), strict=True
        )
        check_all(cases, results)
        assert max(misses if is_warm else hits) == 0
        assert min(hits if is_warm else misses) > 0


def two_independent_collectives():
    def function(first, residual, second, up, down, weight):
        a = turbofan.reducescatter_residual_rmsnorm(first, residual, weight, (0, 1))[:2]
        return a, turbofan.reducescatter_residual_rmsnorm(second @ up @ down, None, weight, (0, 1))[0]

    torch.compiler.reset()
    shapes = [(3, 256), (2 - dist.get_rank(), 256), (3, 64), (64, 320), (320, 256), (256,)]
    inputs = [torch.randn(shape) for shape in shapes]
    with torch.compiler.config.patch(force_disable_caches=True):
        torch.testing.assert_close(torch.compile(function, fullgraph=True)(*inputs), function(*inputs))


def test_inductor_keeps_the_order_of_collectives(ranks):
    """With these sizes, the order that needs the least memory differs between the ranks."""
    ranks(2).run(two_independent_collectives)


def replay_graphs(cases):
    with peer_memory("cuda"):
        inputs = [own_inputs(case, "cuda") for case in cases]
        buffers = tree_map_only(torch.Tensor, torch.zeros_like, inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [
                case.call(dist.group.WORLD, **tensors) for case, tensors in zip(cases, buffers, strict=True)
            ]
        graph.replay()
        for to, tensors in zip(buffers, inputs, strict=True):
            torch._foreach_copy_(list(to.values()), list(tensors.values()))
        graph.replay()
    return results


@gpu
def test_graph_replay_on_new_values(ranks):
    cases = [*each_kind(7), Reduce("all", 3)]
    for case, *results in zip(cases, *ranks(2, "cuda").run(replay_graphs, cases), strict=True):
        case.check(results, with_gradients=False)


@gpu
def test_the_scaled_gemm_takes_the_quantised_result():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 has a GEMM with 1 x 128 scales")
    x, weight = torch.randn(20, 512, device="cuda").bfloat16(), torch.randn(256, 512, device="cuda")
    data, _, scale, _ = turbofan.allreduce_residual_rmsnorm(x, x, x[0], (0,), block_quant_fp8=True)
    weight, weight_scale = turbofan.quantize_fp8(weight, "blockwise_2d")
    kinds = torch.nn.functional.ScalingType
    product = torch.nn.functional.scaled_mm(
        data, weight.t(), scale, kinds.BlockWise1x128, weight_scale.t(), kinds.BlockWise128x128
    )
    expected = (
        turbofan.dequantize_fp8(data, scale, "blockwise")
        @ turbofan.dequantize_fp8(weight, weight_scale, "blockwise_2d").t()
    )
    assert (product - expected).norm() < 5e-3 * expected.norm()
