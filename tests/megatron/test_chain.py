"""The linear layers' fusions, beside their parts one by one and beside Megatron's own layers."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity
from torch.utils.flop_counter import FlopCounterMode

pytest.importorskip("megatron.core")

from tests.megatron import chains
from tests.megatron import models as megatron_models
from tests.megatron.chains import (
    FUSIONS,
    INNER,
    WIDTH,
    Block,
    assert_near,
    in_ddp,
    inputs_of,
    run,
    score_of,
    step,
)
from tests.megatron.linears import PROVIDERS
from tests.megatron.test_delayed import RECOMPUTES
from tests.support.watcher import Watcher
from turbofan.megatron import _kept_weights
from turbofan.megatron._chain import can_chain

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device
every_fusion = pytest.mark.parametrize("fusion", FUSIONS)
with_and_without_biases = pytest.mark.parametrize("biases", [False, True])
ROWS = chains.TOKENS[0] * chains.TOKENS[1]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tolerance_on(device):
    """FP8 tensor cores sum in about 14 bits, which can turn the next operand's rounding."""
    return 1e-5 if device == "cpu" else 5e-2


@every_fusion
@with_and_without_biases
def test_unquantised_it_is_megatrons_layers_with_torchs_norm_and_glu(on_device, fusion, biases):
    ours, stock = (Block(recipe, fusion, device=on_device, biases=biases) for recipe in ("none", "stock"))
    assert_near(run(ours), run(stock), 1e-5)


@pytest.mark.parametrize("fusion", ["norm_linear", "residual_norm_mlp", "layer_tail", "project"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fp32_residual", [False, True])
def test_in_16_bits_it_is_its_parts(on_device, dtype, fusion, fp32_residual):
    settings = {
        "dtype": dtype,
        "fp32_residual_connection": fp32_residual,
        "layernorm_zero_centered_gamma": True,
    }
    blocks = [Block("none", fusion, chained, on_device, **settings) for chained in (True, False)]
    for block in blocks:
        block.fc1.weight.data /= 4  # so that no value comes near GLU's limit, where the gradient jumps
    assert_near(*map(run, blocks), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("fusion", ["norm_linear", "residual_mlp", "layer_tail", "project"])
@pytest.mark.parametrize(
    "recipe", [*PROVIDERS, ("none", "mxfp4", "delayed"), ("delayed", "none", "rowwise")], ids=str
)
@pytest.mark.parametrize("quantized_wgrad", [False, True])
def test_quantised_it_is_its_parts_in_every_step(on_device, recipe, fusion, quantized_wgrad):
    options = {"device": on_device, "biases": quantized_wgrad, "fp8_wgrad": quantized_wgrad}
    blocks = [Block(recipe, fusion, chained, **options) for chained in (True, False)]
    for seed in (0, 1):  # the second outgrows delayed scaling's predictions
        assert_near(*(run(block, seed=seed) for block in blocks), tolerance_on(on_device))
        assert_near(*(dict(block.named_buffers()) for block in blocks), tolerance_on(on_device))


@pytest.mark.parametrize("recipe", ["none", "tensorwise", "blockwise", "delayed"])
def test_norms_and_glu_write_the_operands(on_device, dtype, recipe):
    block = Block(recipe, device=on_device, dtype=dtype, biases=False)
    x, context = inputs_of(block)
    with Watcher() as watcher:
        (y,) = block(x, context)
        y.backward(torch.ones_like(y))
    quantized = [args[0].shape for op, args, _ in watcher.turbofan_calls if "quantize_operand" in str(op)]
    apart = [(ROWS, INNER), (WIDTH, INNER), (2 * INNER, WIDTH), (WIDTH, INNER), (ROWS, WIDTH)]
    assert quantized == ([] if recipe == "none" else apart)  # the context, the weights and dy
    assert all(type(node).__name__ == "AccumulateGrad" for node, _ in y.grad_fn.next_functions)


@pytest.mark.parametrize("recipe", ["none", "delayed"])
@pytest.mark.parametrize(
    ("learns", "products"),
    [
        *(("x", 2), ("context", 3), ("proj.weight", 3), ("proj.bias", 2), ("norm.weight", 2)),
        *(("norm.bias", 2), ("fc1.weight", 2), ("fc1.bias", 1), ("fc2.weight", 1), ("fc2.bias", 0)),
    ],
)
def test_one_gradient_alone_takes_only_its_products(on_cpu, recipe, learns, products):
    expected = run(Block(recipe))[learns]
    for freezes in (True, False):
        block = Block(recipe)
        inputs = inputs_of(block)
        leaves = dict(zip(("x", "context"), inputs, strict=True)) | dict(block.named_parameters())
        for name, leaf in leaves.items():
            leaf.requires_grad_(name == learns or not freezes)
        score = score_of(block(*inputs))
        with Watcher() as watcher:
            assert_same(*torch.autograd.grad(score, leaves[learns]), expected)
        assert sum("quantized_mm" in str(op) for op, *_ in watcher.turbofan_calls) == products


@pytest.mark.parametrize("learns", ["x", "context"])
def test_a_projection_may_train_either_input_alone(on_cpu, learns):
    block = Block("none", "project").requires_grad_(False)
    inputs = dict(zip(("x", "context"), (t.detach() for t in inputs_of(block)), strict=True))
    inputs[learns].requires_grad_()
    score_of(block(**inputs)).backward()
    assert_near({learns: inputs[learns].grad}, {learns: run(Block("stock", "project"))[learns]}, 1e-5)


def test_a_projections_residual_has_its_results_shape(on_cpu):
    block = Block("none", "project")
    x, context = inputs_of(block)
    with pytest.raises(ValueError, match=r"residual has shape.*like the result"):
        block(x[:1], context)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_norm_linear_may_go_unused(on_cpu, used):
    blocks = [Block("none", "norm_linear", chained) for chained in (True, False)]
    assert_near(*(run(block, lambda *xs, f=block: [f(*xs)[used]]) for block in blocks), 1e-5)


@pytest.mark.parametrize("recipe", ["none", "blockwise"])
def test_inputs_may_be_strided_or_empty(on_device, recipe):
    block = Block(recipe, device=on_device)

    def strided(*inputs):
        return block(*(t.transpose(0, 1).repeat(1, 1, 2).transpose(0, 1)[..., : t.shape[-1]] for t in inputs))

    assert_near(run(block, strided), run(block), tolerance_on(on_device))
    found = run(block, lambda x, context: block(x[:0], context[:0]))
    assert found["result 0"].shape == (0, 2, WIDTH)
    assert not any(t.any() for t in found.values())


@pytest.mark.parametrize("recipe", ["none", "tensorwise", "blockwise"])
def test_freeing_early_spares_a_kept_graph_and_a_hooks_tensors(on_device, recipe):
    block, saved = Block(recipe, device=on_device), []
    x, context = inputs_of(block)
    score = score_of(block(x, context))
    first = torch.autograd.grad(score, [x, *block.parameters()], retain_graph=True)
    assert_same(torch.autograd.grad(score, [x, *block.parameters()]), first)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(score, x)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append((t, t.clone())) or t, lambda t: t):
        score_of(block(x, context)).backward()
    assert all(torch.equal(*pair) for pair in saved)


@pytest.mark.parametrize("recipe", ["none", "tensorwise"])
@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_backward_that_failed_after_glus_cannot_be_tried_again(on_cpu, recipe):
    """GLU's input is spent by then. A dispatch mode would keep it from being overwritten."""
    block = Block(recipe, "mlp")
    x, context = inputs_of(block)
    (y,) = block(x, context)
    products = mock.Mock(side_effect=[torch.ones(ROWS, INNER), torch.OutOfMemoryError])
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", products, "CPU")
        with pytest.raises(torch.OutOfMemoryError):
            torch.autograd.grad(y, x, y)
    with pytest.raises(ValueError, match="no dimensions"):
        torch.autograd.grad(y, x, y)


@pytest.mark.parametrize(("recipe", "element_size"), [("none", 4), ("tensorwise", 1)])
def test_the_backwards_peak_is_without_glus_result(on_cpu, recipe, element_size):
    block = in_ddp(Block(recipe, biases=False, gradient_accumulation_fusion=True)).module
    x, context = (t.detach().repeat(32, 1, 1).requires_grad_() for t in inputs_of(block))

    def peak(retain_graph):
        with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profile:
            block(x, context)[0].backward(x.detach(), retain_graph=retain_graph)
        x.grad = context.grad = None
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

    assert peak(True) - peak(False) >= 0.99 * context.numel() * element_size


@pytest.mark.parametrize("edited", ["x", "fc1.weight", "norm.weight"])
def test_an_edit_before_the_backward_is_seen(on_cpu, edited):
    block = Block("none", "norm_mlp")
    x, context = inputs_of(block)
    score = score_of(block(x, context))
    with torch.no_grad():
        (x if edited == "x" else block.get_parameter(edited)).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        score.backward()


@every_fusion
def test_a_second_derivative_raises(on_cpu, fusion):
    block = Block("none", fusion)
    x, context = inputs_of(block)
    score = score_of(block(x, context))
    source, layer = (context, block.proj) if fusion == "project" else (x, block.fc1)
    (dx,) = torch.autograd.grad(score, source, create_graph=True)
    with pytest.raises(RuntimeError, match="is not implemented"):
        torch.autograd.grad(score + dx.square().sum(), layer.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_lone_unquantised_layer_has_megatrons_second_derivatives(on_cpu, dtype):
    def penalty(recipe):
        block = Block(recipe).to(dtype)
        x, _ = inputs_of(block)
        (dx,) = torch.autograd.grad(block.fc1(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, block.fc1.weight])

    assert_same(penalty("none"), penalty("stock"))


@pytest.mark.parametrize("kind", RECOMPUTES)
@pytest.mark.parametrize("signals", [False, True])
def test_recompute_changes_nothing(on_device, kind, signals):
    def train(wrap):
        block = Block("delayed", "residual_norm_mlp", device=on_device, gradient_accumulation_fusion=True)
        ddp, function = in_ddp(block), wrap(lambda x: block(x, None)[0])
        steps = [step(ddp, lambda x, _: [function(x)], signals=signals) for _ in range(2)]
        return steps, dict(block.named_buffers())

    assert_same(train(RECOMPUTES[kind]), train(lambda function: function))


@pytest.mark.parametrize("recipe", ["none", "tensorwise"])
def test_flops_are_the_products(on_cpu, recipe):
    ddp = in_ddp(Block(recipe, gradient_accumulation_fusion=True))
    with FlopCounterMode(display=False) as counter:
        step(ddp, microbatches=1)
    assert counter.get_total_flops() == 6 * ROWS * 4 * INNER * WIDTH


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("recipe", "fusion", "backend"),
    [
        ("none", "layer_tail", "aot_eager"),
        ("blockwise", "norm_linear", "aot_eager"),
        ("delayed", "layer_tail", "inductor"),
    ],
)
def test_blocks_share_one_whole_graph_which_adds_to_each_ones_main_grad(on_device, recipe, fusion, backend):
    def train(wrap):
        found = []
        for size in (1, 2):
            biases = backend != "inductor"  # whose sums it would take seconds to build
            block = Block(recipe, fusion, device=on_device, biases=biases, gradient_accumulation_fusion=True)
            block.fc1.weight.data *= size
            ddp, function = in_ddp(block), wrap(block)
            with mock.patch.object(_kept_weights, "_quantize", wraps=_kept_weights._quantize) as keep:
                found += [step(ddp, function) for _ in range(2)] + [dict(block.named_buffers())]
            assert keep.call_count == {"none": 0, "blockwise": 2, "delayed": 6}[recipe]  # once in each step
            assert block.fc1.weight.grad_added_to_main_grad
            assert not hasattr(block.fc1.weight, "zero_out_wgrad")
        return found

    with torch.compiler.set_stance("default"), torch._dynamo.config.patch(error_on_recompile=True):
        actual = train(
            lambda block: torch.compile(block.forward, fullgraph=True, dynamic=True, backend=backend)
        )
    for pair in zip(actual, train(lambda block: block), strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize(
    ("layer", "setting", "value"),
    [
        ("fc1", "gather_output", True),
        ("fc1", "output_dtype", torch.float32),
        ("fc1", "explicit_expert_comm", True),
        ("fc1", "gtp_remat_size", 2),
        ("fc2", "input_is_parallel", False),
        ("fc2.weight", "__fsdp_param__", True),
        ("config", "cpu_offloading", True),
        ("config", "batch_invariant_mode", True),
    ],
)
def test_what_cannot_be_chained(on_cpu, layer, setting, value):
    block = Block("none")
    assert can_chain(block.fc1, block.fc2)
    setattr(functools.reduce(getattr, layer.split("."), block), setting, value)
    assert not can_chain(block.fc1, block.fc2)


def test_nor_can_stock_layers_float64_or_autocast(on_cpu):
    assert not can_chain(Block("stock").fc1)
    assert not can_chain(Block("none").double().fc1)
    with torch.autocast("cpu"):
        assert not can_chain(Block("none").fc1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, context: (x, context[..., :32]), ValueError, r"weight has shape \[64, 96\]"),
        (lambda x, context: (x[:3], context), ValueError, r"residual has shape \[3, 2, 64\]"),
        (lambda x, context: (x, context.bfloat16()), TypeError, "weight is torch.float32"),
    ],
)
def test_bad_inputs_are_refused(on_cpu, change, error, message):
    block = Block("none")
    with pytest.raises(error, match=message):
        block(*change(*inputs_of(block)))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_on_two_ranks(ranks, device, sequence_parallel):
    for rank in ranks(2, device).run(chains.split_blocks, device, sequence_parallel):
        for (recipe, _), pair in rank["pairs"].items():
            assert_near(*pair, 1e-5 if recipe == "none" else tolerance_on(device))
        # Each collective starts before a product and ends after it.
        overlapped = ["reduce", "quantized_mm", "wait"]
        dx = ["gather", "quantized_mm", "wait"] if sequence_parallel else ["quantized_mm"]
        assert rank["events"] == dx + overlapped
        if sequence_parallel:
            assert [shape for shape in rank["saved"] if len(shape) == 3][:2] == [(10, 2, WIDTH)] * 2
            assert (WIDTH, 48) not in rank["saved"]  # all the tokens, quantised
