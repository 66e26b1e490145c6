"""The delayed recipe: its scales, and their behaviour under recompute, compile and checkpoints."""

import copy
import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import CheckpointWithoutOutput

from tests.linear.reference import TENSORWISE, assert_same_products, operands, run
from tests.megatron import models as megatron_models
from tests.megatron.linears import PROVIDERS, make_linear
from tests.megatron.models import make_config
from tests.quantize import reference as formats
from tests.quantize.test_history import assert_a_dropped_checkpoint_holds_no_scale
from tests.support.cuda_on_cpu import cuda_on_cpu
from tests.support.reference import snr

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
@pytest.mark.parametrize("update", ["by hand", "learning rate 0", "left out"])
def test_scales_come_from_earlier_steps(on_device, update, algorithm, length, margin):
    layer = make_delayed(
        on_device, fp8_amax_compute_algo=algorithm, fp8_amax_history_len=length, fp8_margin=margin
    )
    optimizer = torch.optim.SGD([layer.bias] if update == "left out" else layer.parameters(), lr=0)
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
        if update != "by hand":
            layer.weight.data.copy_(tensors[1])
            optimizer.step()


def test_a_step_remembers_its_largest_microbatch(on_cpu):
    layer = make_delayed()
    x, _, _, dy = operands("cpu", torch.float32, 40, 64, 48)
    for size in (1, 8, 2):
        layer(size * x)[0].backward(dy)
    assert layer.amax_history[0, 1] == 8 * x.abs().max()


def error_of(layer, x):
    y = layer(x)[0]
    return y, megatron_models.relative_error(y.detach(), (x @ layer.weight.T + layer.bias).detach())


@pytest.mark.parametrize("growth", [1.05, 0.7])
@pytest.mark.parametrize("extra", [None, "no_grad", "dropped", "twice", "retain_graph", "no tokens"])
@pytest.mark.parametrize("update", [None, "by hand", "learning rate 0", "left out"])
def test_scales_follow_x_in_any_loop(on_cpu, update, extra, growth):
    layer, x, dy = make_delayed(), torch.randn(40, 64), torch.randn(40, 48)
    optimizer = torch.optim.SGD([layer.bias] if update == "left out" else layer.parameters(), lr=0)
    for _ in range(40):
        x = growth * x
        y, error = error_of(layer, x)
        assert error < 0.06
        if extra in ("no_grad", "dropped"):
            with torch.set_grad_enabled(extra == "dropped"):
                assert max(error_of(layer, other)[1] for other in (x, x.flip(0))) < 0.06
        elif extra == "twice":
            y = y + layer(x.flip(0))[0]
        elif extra == "retain_graph":
            y.backward(dy, retain_graph=True)
        elif extra == "no tokens":
            layer(x[:0])[0].backward(dy[:0])
        y.backward(dy)
        if update == "by hand":
            layer.weight.data.mul_(1.05)
        elif update:
            optimizer.step()
            optimizer.zero_grad()


def test_scales_follow_x_and_the_weight_with_no_backward(on_cpu):
    layer, x = make_delayed(), torch.randn(40, 64)
    step(layer, x, torch.randn(40, 48))
    with torch.no_grad():
        for _ in range(60):
            layer.weight.mul_(1.02)
            assert error_of(layer, x.mul_(1.02))[1] < 0.06
        assert torch.equal(layer(x)[0], TENSORWISE(x, layer.weight, layer.bias))


@pytest.mark.parametrize("bf16", [False, True])
def test_megatrons_optimizer_ends_steps_at_learning_rate_0(on_cpu, bf16):
    """In bf16 it steps copies of the weights."""
    dtype = torch.bfloat16 if bf16 else torch.float32
    layer = make_linear(PROVIDERS["delayed"], config=make_config(dtype, fp8_amax_history_len=3))
    model = DistributedDataParallel(layer.config, DistributedDataParallelConfig(), layer)
    settings = OptimizerConfig(optimizer="sgd", lr=0.0, bf16=bf16, params_dtype=dtype, clip_grad=0.0)
    with cuda_on_cpu():
        optimizer = get_megatron_optimizer(settings, [model])
    x, _, _, dy = operands("cpu", dtype, 40, 64, 48)
    for sizes in [(1, 8, 2), (4, 1, 1), (1, 1, 2)]:
        model.zero_grad_buffer()
        for y in [model(size * x)[0] for size in sizes]:
            y.backward(dy)
        with cuda_on_cpu():
            optimizer.step()
    assert (layer.amax_history[0, 1:] / x.abs().max()).tolist() == [2, 4, 8]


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


def train(schedule, device, wrap, twist=None):
    """Two layers, so that recomputing the first decides the second's gradients."""
    other = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0)
    first = make_delayed(device, fp8_amax_history_len=2)
    second = make_linear(PROVIDERS["delayed"], "row", sizes=(48, 32), device=device)
    weights = [*first.parameters(), *second.parameters()]
    block = wrap(lambda x: second(first(x)[0].relu())[0])
    generator, results = torch.Generator().manual_seed(1), []
    for number in range(3):
        in_flight = {}
        for action in schedule:
            if twist == "one batch":
                generator.manual_seed(number)
            noise = (
                torch.randn(40, 64, generator=generator) * (4 * torch.rand((), generator=generator)).exp2()
            )
            if action.isupper():
                x = noise.to(device).requires_grad_()
                in_flight[action.lower()] = x, block(x)
            else:
                x, y = in_flight[action]
                y.backward(noise[:, :32].to(device), retain_graph=twist == "retain_graph")
                results += [y.detach(), x.grad.clone()]
            if twist == "dropped forwards":
                with torch.set_grad_enabled(action.isupper()):
                    second(first(noise.flip(0).to(device))[0])
            elif twist == "another optimizer":
                other.step()
        for weight in weights:
            results.append(weight.grad)
            weight.data.sub_(weight.grad.sign(), alpha=1 / 64)
            weight.grad = None
    return [*results, first.amax_history, second.amax_history]


def recomputed(block, reentrant=False):
    return functools.partial(checkpoint, block, use_reentrant=reentrant)


def recomputed_without_output(block):
    def run(x):
        region = CheckpointWithoutOutput()
        y = region.checkpoint(block, x).clone()
        region.discard_output_and_register_recompute(y)
        return y

    return run


RECOMPUTES = {
    "reentrant": functools.partial(recomputed, reentrant=True),
    "hooks": recomputed,
    "nested": lambda block: recomputed(recomputed(block, True), True),
    "megatron": lambda block: functools.partial(tensor_parallel.checkpoint, block, False),
    "without output": recomputed_without_output,
}


def assert_trains_alike(schedule, device, wrap, twist=None):
    expected = train(schedule, device, lambda f: f, twist)
    torch.testing.assert_close(train(schedule, device, wrap, twist), expected, rtol=0, atol=0)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("twist", [None, "one batch", "dropped forwards", "another optimizer"])
@pytest.mark.parametrize("kind", RECOMPUTES)
def test_recompute_changes_nothing(on_device, schedule, twist, kind):
    assert_trains_alike(schedule, on_device, RECOMPUTES[kind], twist)


@pytest.mark.parametrize("kind", ["reentrant", "hooks"])
def test_a_retained_graph_is_recomputed_alike_each_time(on_device, kind):
    assert_trains_alike("AaBbaCabc", on_device, RECOMPUTES[kind], "retain_graph")


@pytest.mark.parametrize("kind", ["megatron", "without output"])
@pytest.mark.parametrize("depth", [1, 2])
def test_megatrons_dropped_checkpoint_holds_no_scale(on_device, depth, kind):
    def run(block, x):
        return RECOMPUTES[kind](block)(x)

    assert_a_dropped_checkpoint_holds_no_scale(on_device, run, False, depth)


def test_recompute_with_many_microbatches_in_flight(on_cpu):
    names = "abcdefghijklmnopqrst"
    assert_trains_alike(names.upper() + names[::-1], "cpu", recomputed)
    assert_trains_alike("ABCDEFaGbHcdefgh", "cpu", recomputed, "one batch")


def test_recompute_of_a_layer_that_is_called_twice(on_cpu):
    def twice(block):
        return lambda x: block(x) + block(3 * x)

    actual, expected = (train(SCHEDULES[-1], "cpu", wrap) for wrap in (lambda f: twice(recomputed(f)), twice))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("backend", "recompute"), [("aot_eager", False), ("aot_eager", True), ("inductor", True)]
)
def test_it_compiles_whole(on_device, backend, recompute):
    def wrap(block):
        return torch.compile(recomputed(block) if recompute else block, fullgraph=True, backend=backend)

    arguments = {"schedule": SCHEDULES[-1], "device": on_device, "twist": "another optimizer"}
    with torch.compiler.set_stance("default"), torch._dynamo.config.patch(error_on_recompile=True):
        actual = train(wrap=wrap, **arguments)
    torch.testing.assert_close(actual, train(wrap=lambda f: f, **arguments), rtol=1e-5, atol=1e-3)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_of_a_compiled_block(on_cpu, reentrant):
    def wrap(block):
        return recomputed(torch.compile(block, fullgraph=True, backend="aot_eager"), reentrant)

    with torch.compiler.set_stance("default"):
        assert_trains_alike(SCHEDULES[-1], "cpu", wrap)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_scales_by_the_present(on_cpu, strict):
    """Nothing would move its history, which AOTInductor keeps in read-only memory."""
    layer, x = make_delayed(), torch.randn(40, 64)
    step(layer, x, torch.randn(40, 48))
    with torch.compiler.set_stance("default"):
        exported = torch.export.export(layer, (x,), strict=strict).module()
    assert torch.equal(exported(100 * x)[0], TENSORWISE(100 * x, layer.weight, layer.bias))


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


@pytest.mark.gpu
@pytest.mark.parametrize("captures_optimizer", [False, True])
def test_a_replayed_step_with_recompute_and_a_still_weight(captures_optimizer):
    def microbatches(layer):
        block = functools.partial(checkpoint, layer, use_reentrant=False, preserve_rng_state=False)
        ys = [block(size * x)[0] for size in (1, 4)]
        return [t for y in ys for t in (y.detach(), *torch.autograd.grad(y, layer.weight, dy))]

    with megatron_models.megatron_running("cuda"):
        eager, graphed = make_delayed("cuda"), make_delayed("cuda")
        x, _, _, dy = operands("cuda", torch.float32, 40, 64, 48)
        optimizer = torch.optim.SGD(graphed.parameters(), lr=0)
        microbatches(make_delayed("cuda"))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = microbatches(graphed)
            if captures_optimizer:
                optimizer.step()
        for size in (1, 3, 0.1, 5, 0.5):
            x.mul_(size)
            expected = microbatches(eager)
            graph.replay()
            if not captures_optimizer:
                optimizer.step()
            assert all(map(torch.equal, captured, expected))
            assert torch.equal(graphed.amax_history, eager.amax_history)
            assert graphed.amax_history[0, 1] == 4 * x.abs().max()


def test_a_history_with_any_mark_of_an_ended_step_loads_whole(on_cpu):
    """Earlier releases kept the amaxes in force, and a checksum, in the first column."""
    layer, x = make_delayed(fp8_amax_history_len=2), torch.randn(40, 64)
    state = torch.tensor([[90, 2, 7], [80, 3, 6], [1234567, 4, 5.0]])
    layer.load_state_dict(layer.state_dict() | {"_extra_state": state})
    assert torch.equal(layer.state_dict()["_extra_state"], state)
    expected = rounded_by(x, 2.0) @ rounded_by(layer.weight, 3.0).T
    assert_same_products(step(layer, x, torch.ones(40, 48))[:1], [expected])
    assert layer.amax_history[:, 2].tolist() == [2, 3, 4]


@pytest.mark.parametrize("built", ["on meta", "moved"])
@pytest.mark.parametrize("filled", ["assign", "to_empty", "assign weights", "set weights"])
def test_a_layer_on_the_meta_device_comes_to_life(on_device, built, filled):
    source = make_delayed(on_device)
    x, _, _, dy = operands(on_device, torch.float32, 40, 64, 48)
    if "weights" not in filled:
        step(source, x, dy)
    with torch.device("meta" if built == "on meta" else "cpu"):
        layer = make_delayed("meta", perform_initialization=False)
    assert layer(x.to("meta"))[0].is_meta
    layer.load_state_dict(layer.state_dict())
    assert "_extra_state" in layer.sharded_state_dict(metadata={"dp_cp_group": torch.distributed.group.WORLD})
    torch.optim.SGD(layer.parameters(), lr=0).step()

    state = copy.deepcopy(source.state_dict())
    if filled == "set weights":
        layer.weight, layer.bias = (torch.nn.Parameter(state[name]) for name in ("weight", "bias"))
    elif filled == "to_empty":
        layer.to_empty(device=on_device).load_state_dict(state)
    else:
        if filled == "assign weights":
            del state["_extra_state"]
        layer.load_state_dict(state, strict=False, assign=True)
    for size in (3, 0.5):
        assert all(map(torch.equal, step(layer, size * x, dy), step(source, size * x, dy)))
    assert torch.equal(layer.amax_history, source.amax_history)


def test_fsdp2_trains_a_layer_from_the_meta_device(on_cpu):
    source, layer = make_delayed(), make_delayed("meta")
    fully_shard(layer, mesh=init_device_mesh("cpu", (1,))).to_empty(device="cpu")
    for ours, theirs in zip(layer.parameters(), source.parameters(), strict=True):
        ours.detach().to_local().copy_(theirs.detach())
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in (layer, source)]
    x, _, _, dy = operands("cpu", torch.float32, 40, 64, 48)
    for size in (1, 3, 0.5):
        ys = [model(size * x)[0] for model in (layer, source)]
        assert torch.equal(*ys)
        torch.autograd.backward(ys, [dy, dy])
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(layer.state_dict()["_extra_state"], source.amax_history)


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
