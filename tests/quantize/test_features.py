"""Every recipe of the quantisers, and their helpers' padded copies, under torch's machinery."""

import pytest
import torch

import turbofan
from tests.quantize.cases import BF16, E2M1, fp8_copies, layout, mxfp4_copies, varied
from tests.quantize.reference import E4M3, E5M2, FP8_DTYPES, RECIPES, assert_same_bits


def every_quantizer(x, amax, seed):
    results = []
    for recipe in RECIPES:
        copies = turbofan.quantize_fp8(x, recipe, with_transpose=True)
        results += [*copies, turbofan.dequantize_fp8(*copies[:2], recipe, dtype=BF16)]
        results += fp8_copies(x, recipe, E5M2, [16, 16], [4, 128], True)[:4]
    results += fp8_copies(x, "tensorwise", E4M3, [], [16, 16], True, amax)[2:]
    results += turbofan.quantize_fp8(x.expand(3, -1, -1), "blockwise")
    copies = turbofan.quantize_mxfp4(x, with_transpose=True, hadamard_transpose=True)
    results += [*copies, turbofan.dequantize_mxfp4(*copies[2:])]
    return results + list(mxfp4_copies(x, [128, 128], [128, 128], True, True, "ceil", False, False, seed))


def inputs(device, shape=(150, 200)):
    return [varied(shape, device), torch.rand((), device=device), torch.randint(1 << 62, (), device=device)]


@pytest.mark.usefixtures("fp8_allclose")
@pytest.mark.compiled
def test_opcheck_of_the_helpers(device):
    x, amax, seed = inputs(device)
    calls = [
        (x, layout(FP8_DTYPES.index(E5M2), "tensorwise", [], [16, 16], True), 0, amax),
        (x.T, layout(FP8_DTYPES.index(E4M3), "blockwise", [4, 16], [4, 16], True)),
        (x, layout(E2M1, "blockwise", [1, 32], [1, 128], False, hadamard_t=True), 0, None, seed),
    ]
    for arguments in calls:
        results = torch.library.opcheck(torch.ops.turbofan._quantize.default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_once_for_all_sizes(device, backend):
    """Sizes are above one block, since torch gives any dimension of 1 a graph of its own."""
    compiled = torch.compile(every_quantizer, fullgraph=True, dynamic=True, backend=backend)
    for number, shape in enumerate([(150, 200), (256, 384), (513, 131), (640, 1100)]):
        arguments = inputs(device, shape)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(compiled(*arguments), every_quantizer(*arguments))


def rounded_at_random(x):
    return turbofan.dequantize_mxfp4(*turbofan.quantize_mxfp4(x, stochastic_rounding=True))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_stochastic_rounding_draws_for_every_call(device):
    compiled = torch.compile(lambda x: (rounded_at_random(x), rounded_at_random(x)), fullgraph=True)
    x = varied((64, 64), device)
    results = torch.stack([*compiled(x), *compiled(x)])
    assert len(results.float().unique(dim=0)) == 4


def test_autocast_inference_mode_gradients_and_the_meta_device(device):
    x, amax, seed = inputs(device)
    x = x.float() / 3
    expected = every_quantizer(x, amax, seed)
    for mode in (torch.autocast(device, BF16), torch.inference_mode()):
        with mode:
            assert_same_bits(every_quantizer(x, amax, seed), expected)
    assert not any(t.requires_grad for t in every_quantizer(x.requires_grad_(), amax, seed))
    on_meta = every_quantizer(*(t.to("meta") for t in (x, amax, seed)))
    assert [(t.shape, t.stride(), t.dtype) for t in on_meta] == [
        (t.shape, t.stride(), t.dtype) for t in expected
    ]


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_values():
    """x shrinks, so a replay that kept the last maxima would show."""
    arguments = inputs("cuda")
    every_quantizer(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured, random = every_quantizer(*arguments), rounded_at_random(arguments[0])
    for has_history in (True, False, True):
        arguments[0].mul_(0.3)
        arguments[1].fill_(has_history)
        graph.replay()
        assert_same_bits(captured, every_quantizer(*arguments))
    earlier = random.clone()
    graph.replay()
    assert not torch.equal(random, earlier)


@pytest.mark.gpu
def test_side_stream_and_no_host_sync():
    fresh = inputs("cuda")
    expected = every_quantizer(*fresh)
    busy = torch.randn(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        arguments = [torch.zeros_like(t) for t in fresh]
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.mm(busy, busy)
            torch._foreach_copy_(arguments, fresh)
            actual = every_quantizer(*arguments)
            rounded_at_random(arguments[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same_bits(actual, expected)
