"""The delayed recipe: its scales, and their behaviour under recompute, compile and checkpoints."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel
from megatron.core.models.backends import LocalSpecProvider

import megatron_models
import quantize_reference as formats
from linear_reference import TENSORWISE, assert_same_products, operands, run
from megatron_linears import PROVIDERS, make_linear
from megatron_models import make_config
from reference import snr

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device


def make_delayed(device="cpu", side="column", **settings):
    return make_linear(PROVIDERS["delayed"], side, make_config(**settings), device=device)


def step(layer, x, dy):
    """y, dx and dweight. Then, as Megatron's optimizers do, it edits the weight behind autograd's back."""
    x = x.detach().requires_grad_()
    y = layer(x)[0]
    results = [y.detach(), *torch.autograd.grad(y, [x, layer.weight], dy)]
    layer.weight.data.mul_(0.99)
    return results


def rounded_by(t, amax, dtype=formats.E4M3):
    scale = formats.fp8_scale(torch.tensor(amax), dtype)
    return formats.encode_fp8(t.detach().cpu() / scale, dtype).double() * scale


@pytest.mark.parametrize(
    ("algorithm", "length", "margin"), [("most_recent", 1, 0), ("most_recent", 3, 1), ("max", 3, 0)]
)
def test_scales_come_from_earlier_steps(on_device, algorithm, length, margin):
    layer = make_delayed(
        on_device, fp8_amax_compute_algo=algorithm, fp8_amax_history_len=length, fp8_margin=margin
    )
    seen = []
    for size in (1, 30, 0.1, 1, 0.3, 2, 1):
        x, _, _, dy = (size * t for t in operands(on_device, torch.float32, 40, 64, 48))
        tensors = x, layer.weight.detach().clone(), dy
        now = [t.abs().max().item() for t in tensors]
        window = seen[-length if algorithm == "max" else -1 :]
        amaxes = [max(column) * 2**margin for column in zip(*window, strict=True)] or now
        qx, qw, qdy = map(rounded_by, tensors, amaxes, (formats.E4M3, formats.E4M3, formats.E5M2))
        assert_same_products(step(layer, x, dy), [qx @ qw.T, qdy @ qw, qdy.T @ qx])
        seen.append(now)


def test_a_step_remembers_its_largest_microbatch(on_cpu):
    layer = make_delayed()
    x, _, _, dy = operands("cpu", torch.float32, 40, 64, 48)
    for size in (1, 8, 2):
        layer(size * x)[0].backward(dy)
    assert layer.amax_history[0, 1] == 8 * x.abs().max()


@pytest.mark.parametrize("mishap", ["overflow", "infinity", "zeros", "no tokens"])
def test_it_recovers_in_one_step(on_device, mishap):
    layer = make_delayed(on_device)
    x, _, _, dy = operands(on_device, torch.float32, 40, 64, 48)
    step(layer, x, dy)
    if mishap == "overflow":
        x, dy = 1e4 * x, 1e4 * dy
    spoil = {"infinity": lambda t: t / 0, "zeros": torch.zeros_like, "no tokens": lambda t: t[:0]}.get(
        mishap, torch.clone
    )
    assert all(t.isfinite().all() != (mishap == "infinity") for t in step(layer, spoil(x), spoil(dy)))
    expected = run(torch.nn.functional.linear, x, layer.weight, None, dy)
    assert all(snr(*pair) > 23 for pair in zip(step(layer, x, dy), expected, strict=True))


@pytest.mark.parametrize("state", ["evaluating", "frozen"])
def test_a_layer_that_is_not_learning_scales_by_the_present(on_cpu, state):
    layer = make_delayed()
    x, _, _, dy = operands("cpu", torch.float32, 40, 64, 48)
    step(layer, x, dy)
    before = layer.amax_history.clone()
    layer.eval() if state == "evaluating" else layer.requires_grad_(False)
    y = layer((100 * x).requires_grad_())[0]
    y.backward(dy)
    assert torch.equal(y, TENSORWISE(100 * x, layer.weight, layer.bias))
    assert torch.equal(layer.amax_history, before)


# Capitals are forward passes.
SCHEDULES = ["AaBb", "ABab", "ABba", "ABaCbDcd"]


def train(schedule, device, wrap):
    """Two layers, so that recomputing the first decides the second's gradients."""
    first = make_delayed(device, fp8_amax_history_len=2)
    second = make_linear(PROVIDERS["delayed"], "row", sizes=(48, 32), device=device)
    weights = [*first.parameters(), *second.parameters()]
    block = wrap(lambda x: second(first(x)[0].relu())[0])
    generator, results = torch.Generator().manual_seed(1), []
    for _ in range(3):
        in_flight = {}
        for action in schedule:
            noise = (
                torch.randn(40, 64, generator=generator) * (4 * torch.rand((), generator=generator)).exp2()
            )
            if action.isupper():
                x = noise.to(device).requires_grad_()
                in_flight[action.lower()] = x, block(x)
            else:
                x, y = in_flight[action]
                y.backward(noise[:, :32].to(device))
                results += [y.detach(), x.grad]
        for weight in weights:
            results.append(weight.grad)
            weight.data.sub_(weight.grad.sign(), alpha=1 / 64)
            weight.grad = None
    return [*results, first.amax_history, second.amax_history]


def recomputed(block, reentrant=False):
    return functools.partial(checkpoint, block, use_reentrant=reentrant)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", ["reentrant", "hooks", "megatron"])
def test_recompute_changes_nothing(on_device, schedule, kind):
    def wrap(block):
        if kind == "megatron":
            return functools.partial(tensor_parallel.checkpoint, block, False)
        return recomputed(block, kind == "reentrant")

    torch.testing.assert_close(
        train(schedule, on_device, wrap), train(schedule, on_device, lambda f: f), rtol=0, atol=0
    )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("backend", "recompute"), [("aot_eager", False), ("aot_eager", True), ("inductor", True)]
)
def test_it_compiles_whole(on_device, backend, recompute):
    def wrap(block):
        return torch.compile(recomputed(block) if recompute else block, fullgraph=True, backend=backend)

    with torch.compiler.set_stance("default"):
        actual = train(SCHEDULES[-1], on_device, wrap)
    torch.testing.assert_close(actual, train(SCHEDULES[-1], on_device, lambda f: f), rtol=1e-5, atol=1e-3)


@pytest.mark.gpu
def test_a_replayed_graph_moves_the_history():
    with megatron_models.megatron_running("cuda"):
        eager, graphed = make_delayed("cuda"), make_delayed("cuda")
        x, _, _, dy = operands("cuda", torch.float32, 40, 64, 48)
        step(eager, x, dy)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step(graphed, x, dy)
        graph.replay()
        for size in (3, 0.1, 5):
            x.mul_(size)
            graph.replay()
            assert all(map(torch.equal, captured, step(eager, x, dy)))


def test_the_history_survives_a_state_dict(on_device):
    def make(length=3):
        return make_delayed(on_device, fp8_amax_compute_algo="max", fp8_amax_history_len=length)

    first, second, shorter, third = make(), make(), make(2), make()
    stock = make_linear(LocalSpecProvider(), device=on_device)
    x, _, _, dy = operands(on_device, torch.float32, 40, 64, 48)
    for size in (1, 7, 2):
        step(first, size * x, size * dy)
        step(third, x, dy)
    for layer in (second, shorter, stock):
        layer.load_state_dict(first.state_dict(), strict=True)
    third.load_state_dict(stock.state_dict(), strict=True)

    assert torch.equal(shorter.amax_history, first.amax_history[:, :3])
    assert not third.amax_history.any()
    assert torch.equal(third.weight, first.weight)
    for _ in range(3):
        expected = step(first, x, dy)
        assert all(map(torch.equal, step(second, x, dy), expected))
    assert torch.equal(second.amax_history, first.amax_history)


def test_the_history_stays_fp32_and_initialised(on_cpu):
    layer = make_delayed()
    x, _, _, dy = operands("cpu", torch.float32, 40, 64, 48)
    step(layer, x, dy)
    before = layer.amax_history.clone()
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    torch.testing.assert_close(layer.amax_history, before, rtol=0, atol=0)
    assert not layer.to("meta").to_empty(device="cpu").amax_history.any()
