"""A quantised weight is kept for a step's microbatches, and is never stale."""

import pytest
import torch

pytest.importorskip("megatron.core")

from tests.megatron import models as megatron_models
from tests.megatron.chains import INNER, WIDTH, Block, in_ddp, inputs_of, run, score_of, step
from tests.megatron.linears import CALM, PROVIDERS, make_gpt
from tests.megatron.models import forward_and_backward, make_config
from tests.megatron.test_delayed import RECOMPUTES
from tests.support.watcher import Watcher

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device
FC1 = (2 * INNER, WIDTH)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def times_quantised(shape, function):
    with Watcher() as watcher:
        function()
    return sum(
        "quantize_operand" in str(op) and args[0].shape == shape for op, args, _ in watcher.turbofan_calls
    )


@pytest.mark.parametrize("recipe", [recipe for recipe in PROVIDERS if recipe != "delayed"])
@pytest.mark.parametrize("is_chained", [False, True])
def test_keeping_changes_no_bit(on_device, dtype, recipe, is_chained):
    keeps, does_not = (
        in_ddp(Block(recipe, "layer_tail", is_chained, on_device, dtype=dtype)) for _ in range(2)
    )
    for _ in range(2):
        assert_same(step(keeps), step(does_not, signals=False))
        for ddp in (keeps, does_not):
            ddp.module.fc1.weight.data *= 1.3
    assert_same(step(keeps, signals=False), step(does_not, signals=False))


def test_a_backward_in_another_recipe_keeps_its_own_copy(on_cpu):
    keeps, does_not = (in_ddp(Block("mxfp4")) for _ in range(2))
    keeps.module.fc1.backward_precision = does_not.module.fc1.backward_precision = "fp8"
    assert_same(step(keeps), step(does_not, signals=False))
    assert times_quantised(FC1, lambda: step(keeps, microbatches=3)) == 2


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_a_weight_is_quantised_once_for_each_signal_and_else_in_each_call(on_device, recipe):
    ddp = in_ddp(Block(recipe, device=on_device))
    assert times_quantised(FC1, lambda: step(ddp, microbatches=3, signals=False)) == 3
    for _ in range(2):
        assert times_quantised(FC1, lambda: step(ddp, microbatches=3)) == 1


@pytest.mark.parametrize(
    "settings", [{}, {"fp8": "hybrid"}, {"disable_parameter_transpose_cache": True}], ids=str
)
def test_a_models_signal_needs_no_config_fp8(on_cpu, settings):
    model = make_gpt("tensorwise", make_config(**CALM | settings, num_layers=1))
    model.set_is_first_microbatch()
    shape = model.decoder.layers[0].mlp.linear_fc1.weight.shape
    times = times_quantised(shape, lambda: [forward_and_backward(model) for _ in range(2)])
    assert times == (2 if "disable_parameter_transpose_cache" in settings else 1)


def by_data(ddp):
    ddp.module.fc1.weight.data.mul_(2)


def by_a_flat_buffer(ddp):
    (buffer,) = ddp.buffers
    buffer.param_data.mul_(2)


def by_loading(ddp):
    ddp.module.fc1.load_state_dict(ddp.module.fc1.state_dict() | {"weight": 2 * ddp.module.fc1.weight})


def by_new_memory(ddp):
    ddp.module.fc1.weight.data = 2 * ddp.module.fc1.weight.data


ENDS = {
    "no signal": lambda ddp: None,
    "finished gradients": lambda ddp: ddp.finish_grad_sync(),
    "any optimizer's step": lambda ddp: torch.optim.SGD([torch.ones(1, requires_grad=True)]).step(),
    "the next signal": lambda ddp: ddp.set_is_first_microbatch(),
    "no backward": lambda ddp: None,
    "evaluation": lambda ddp: None,
}


@pytest.mark.parametrize(
    ("end", "double"),
    [
        *((end, double) for end in ENDS for double in (by_data, by_a_flat_buffer)),
        *((None, double) for double in (by_loading, by_new_memory)),
    ],
)
def test_a_doubled_weight_is_seen(on_cpu, end, double):
    ddp = in_ddp(Block("tensorwise", biases=False), use_distributed_optimizer=True)
    layer, x = ddp.module.fc1, torch.ones(16, 1, WIDTH, requires_grad=True)
    layer.weight.data.copy_(torch.eye(*FC1))
    ddp.train(end != "evaluation")
    if end != "no signal":
        ddp.set_is_first_microbatch()
    with torch.set_grad_enabled(end != "no backward"):
        assert_same(layer(x)[0][..., :WIDTH], x)
    ENDS.get(end, ENDS["no signal"])(ddp)
    double(ddp)
    with torch.no_grad():
        torch.testing.assert_close(layer(x)[0][..., :WIDTH], 2 * x)
    layer(x)[0].sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)


@pytest.mark.parametrize("kind", ["hooks", "megatron"])
def test_a_recompute_after_the_steps_end_has_the_same_bits(on_device, kind):
    def train(wrap):
        block, found = Block("delayed", "norm_mlp", device=on_device), []
        function = wrap(lambda x: block(x, None)[0])
        for _ in range(2):
            block.fc1.weight.data *= 1.3
            block.set_is_first_microbatch()
            found.append(run(block, lambda x, _: [function(x)]))
            x, _ = inputs_of(block, 1)
            score = score_of([function(x)])
            ENDS["any optimizer's step"](None)
            score.backward()
            found.append(x.grad)
        return found

    assert_same(train(RECOMPUTES[kind]), train(lambda function: function))


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_each_replay_quantises_anew(compiles):
    with megatron_models.megatron_running("cuda"), torch.compiler.set_stance("default"):
        block, graph = Block("blockwise", device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
        function = torch.compile(block.forward, fullgraph=True, backend="aot_eager") if compiles else block
        inputs = [t.detach() for t in inputs_of(block)]

        def passes():
            leaves = [t.detach().requires_grad_() for t in inputs]
            (y,) = function(*leaves)
            return [y.detach(), *torch.autograd.grad(y, leaves, y.detach())]

        block.set_is_first_microbatch()
        passes()
        with torch.cuda.graph(graph):
            captured = passes()
        for _ in range(2):
            block.fc1.weight.data *= 1.3
            graph.replay()
            block.set_is_first_microbatch()
            assert_same(captured, passes())
