"""The residual adds inside other kernels: that they are there, and that nothing else can tell."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils.checkpoint import checkpoint

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    BATCH,
    MLA,
    MOE,
    RMS,
    SEQUENCE,
    SWIGLU,
    causal_mask,
    logits_and_gradients,
    make_config,
    make_model,
    roughen,
    stock_spec,
)
from turbofan import add_rmsnorm
from turbofan.megatron import _norm, gpt_spec

on_cpu = megatron_models.on_cpu

LAYERS, WIDTH = 4, 64
LLAMA = RMS | SWIGLU | {"num_layers": LAYERS, "kv_channels": 16}
LAYERNORM = {"normalization": "LayerNorm"}


def recompute(method, layers):
    return {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": layers}


def hidden_states(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(2)
    return torch.randn(SEQUENCE, BATCH, WIDTH, generator=generator).to(device, dtype).requires_grad_()


def norms_and_adds(call):
    """How many norm kernels `call` launches, and how many separate adds of the residual stream's shape."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        call()
    stream = [SEQUENCE, BATCH, WIDTH]
    counts = Counter(
        event.name.rstrip("_")
        for event in profile.events()
        if event.input_shapes[:1] == [stream]
        # The autograd kernel calls the operator again.
        and not any(inner.name == event.name or "Norm" in inner.name for inner in event.cpu_children)
        and (event.name == "turbofan::_norm_fwd" or event.input_shapes[1:2] == [stream])
    )
    return counts["turbofan::_norm_fwd"], counts["aten::add"]


@pytest.mark.parametrize(
    ("settings", "separate_adds"),
    [
        pytest.param({}, 0, id="dense"),
        pytest.param(LAYERNORM, 0, id="LayerNorm"),
        pytest.param({"layernorm_zero_centered_gamma": True}, 0, id="zero-centred"),
        pytest.param({"add_bias_linear": True, "hidden_dropout": 0.1}, LAYERS, id="bias and dropout"),
        pytest.param(
            MOE | {"moe_layer_freq": 1, "moe_shared_expert_intermediate_size": None}, LAYERS, id="moe"
        ),
        pytest.param(MLA, LAYERS, id="mla"),
        pytest.param({"mtp_num_layers": 1}, 0, id="multi-token"),
        pytest.param({"recompute_granularity": "selective"}, 0, id="attention recomputed"),
        pytest.param(recompute("uniform", 1), 0, id="each layer recomputed"),
        pytest.param(recompute("uniform", 2), 0, id="pairs recomputed"),
        pytest.param(recompute("block", 1), 0, id="one layer recomputed"),
        pytest.param(
            {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]},
            2 * LAYERS,
            id="norms recomputed",
        ),
    ],
)
def test_adds_are_separate_only_where_they_have_to_be(on_cpu, settings, separate_adds):
    block = make_model(gpt_spec, make_config(**LLAMA | settings)).decoder
    assert norms_and_adds(lambda: block(hidden_states(), None)) == (2 * LAYERS + 1, separate_adds)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_adds_are_fused_without_gradients(on_cpu, mode):
    block, x = make_model(gpt_spec, make_config(**LLAMA)).decoder.eval(), hidden_states()
    expected = block(x, None)
    with mode():
        assert norms_and_adds(lambda: block(x, None)) == (2 * LAYERS + 1, 0)
        assert not block.layers[0](x, None)[0].requires_grad
        assert torch.equal(block(x, None), expected)


def test_a_norm_that_adds_first_waits_for_its_gathered_weights(on_cpu, monkeypatch):
    gpt, order = make_model(gpt_spec, make_config(**LLAMA, hidden_dropout=0.1)), []
    overlap = dict.fromkeys(
        ["use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"], True
    )
    wrapped = DistributedDataParallel(gpt.config, DistributedDataParallelConfig(**overlap), gpt)
    norm = gpt.decoder.layers[0].pre_mlp_layernorm
    # A bucket of its own, which makes a note where Megatron's would wait.
    wrapped.param_to_bucket_group[norm.weight] = bucket = copy.copy(
        wrapped.param_to_bucket_group[norm.weight]
    )
    bucket.finish_param_sync = lambda **_: order.append("wait")
    monkeypatch.setattr(_norm, "add_rmsnorm", lambda *x, **k: order.append("norm") or add_rmsnorm(*x, **k))
    assert norms_and_adds(lambda: gpt.decoder(hidden_states(), None)) == (2 * LAYERS + 1, LAYERS)
    assert order[:2] == ["wait", "norm"]


def test_a_copy_of_the_model_fuses_too(on_cpu):
    block = make_model(gpt_spec, make_config(**LLAMA)).decoder
    groups = {id(group): group for group in torch.distributed.distributed_c10d._world.pg_map}
    twin = copy.deepcopy(block, groups)
    assert norms_and_adds(lambda: twin(hidden_states(), None)) == (2 * LAYERS + 1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, LAYERNORM], ids=["RMSNorm", "LayerNorm"])
def test_gpu_runs_no_add_kernel_in_a_layers_forward(settings):
    with megatron_models.megatron_running("cuda"):
        block = make_model(gpt_spec, make_config(torch.bfloat16, **LLAMA | settings), "cuda").decoder
        x = hidden_states("cuda", torch.bfloat16)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            block(x, None)
            torch.cuda.synchronize()
    kernels = [
        event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert sum("norm_fwd" in name for name in kernels) == 2 * LAYERS + 1
    assert not any("CUDAFunctor_add" in name for name in kernels)


@pytest.mark.parametrize(
    "settings",
    [
        {"add_bias_linear": True, "hidden_dropout": 0.2},
        {"add_bias_linear": True, "bias_dropout_fusion": True},
        recompute("uniform", 2) | {"hidden_dropout": 0.2},
        recompute("block", 2),
        {"recompute_granularity": "selective", "recompute_modules": ["layernorm", "mlp"]},
        LAYERNORM | {"add_bias_linear": True, "hidden_dropout": 0.2},
    ],
    ids=["dropout", "compiled bias", "pairs recomputed", "two recomputed", "norms recomputed", "LayerNorm"],
)
def test_model_matches_stock(on_cpu, settings):
    results = []
    for spec in (gpt_spec, stock_spec):
        results.append(logits_and_gradients(roughen(make_model(spec, make_config(**LLAMA | settings)))))
    for name, expected in results[1].items():
        assert megatron_models.relative_error(results[0][name], expected) < 2e-5, name


def test_a_recomputed_mlp_may_return_its_bias(on_cpu):
    settings = LLAMA | {"add_bias_linear": True}
    recomputed = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}
    ours = roughen(make_model(gpt_spec, make_config(**settings | recomputed)))
    ours.decoder(hidden_states(), None)
    # Or the backward would recurse until memory runs out.
    assert all(weight.is_leaf for weight in ours.parameters())
    actual = logits_and_gradients(ours)
    stock = roughen(make_model(stock_spec, make_config(**settings)))
    for name, expected in logits_and_gradients(stock).items():
        assert megatron_models.relative_error(actual[name], expected) < 2e-5, name


def run(layer, x):
    return layer(x, causal_mask(SEQUENCE))[0]


def edited_in_place(first, second, x):
    between = run(first, x)
    between[:5] += 1
    return run(second, between)


def edited_in_inference_mode(first, second, x):
    with torch.inference_mode():
        y = edited_in_place(first, second, x)
    return y.clone() * x


def edited_through_data(first, second, x):
    between = run(first, x)
    between.data[:5] += 1
    return run(second, between)


def gradient_between_layers(first, second, x):
    y = run(second, between := run(first, x))
    return y * torch.autograd.grad(y.sin().sum(), between, retain_graph=True)[0]


def sum_seen_by(slot):
    def caller(first, second, x):
        seen = []
        getattr(second, slot).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        y = run(second, run(first, x))
        return y * torch.autograd.grad(y.sin().sum(), seen, retain_graph=True)[0]

    return caller


def halves_called_apart(first, second, x):
    middle, _ = second._forward_attention(run(first, x), causal_mask(SEQUENCE))
    middle.data[:5] += 1
    y = second._forward_mlp(middle)
    return y * torch.autograd.grad(y.sin().sum(), middle, retain_graph=True)[0]


def half_wrapped(first, second, x):
    half = second._forward_mlp
    second._forward_mlp = lambda middle, *args, **kwargs: half(middle.add_(1), *args, **kwargs)
    return run(second, run(first, x))


def norm_wrapped(first, second, x):
    forward = second.pre_mlp_layernorm.forward
    second.pre_mlp_layernorm.forward = lambda x: forward(x) + x
    return run(second, run(first, x))


def weight_changed(first, second, x):
    between = run(first, x)
    with torch.no_grad():
        second.input_layernorm.weight += 1
    return run(second, between)


def first_without_gradients(first, second, x):
    with torch.no_grad():
        between = run(first, x.detach())
    return run(second, between)


def gradient_hooked(first, second, x):
    between = run(first, x)
    between.register_hook(lambda gradient: None if gradient is None else 2 * gradient)
    return run(second, between)


def output_hooked(first, second, x):
    seen = []
    first.register_forward_hook(lambda _, __, outputs: seen.append(outputs[0]))
    y = run(second, run(first, x))
    return y * torch.autograd.grad(y.sum(), seen, retain_graph=True)[0]


def input_hooked(first, second, x):
    seen = []
    second.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    y = run(second, run(first, x))
    return y * torch.autograd.grad(y.sum(), seen, retain_graph=True)[0]


def norms_hooked(first, second, x):
    second.input_layernorm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    second.pre_mlp_layernorm.register_forward_hook(lambda _, inputs, y: y + inputs[0])
    return run(second, run(first, x))


def input_edited_by_a_hook(first, second, x):
    second.register_forward_pre_hook(lambda _, inputs: (inputs[0].add_(1), *inputs[1:]))
    return run(second, run(first, x))


def forward_wrapped(first, second, x):
    forward = first.forward
    first.forward = lambda *inputs: (forward(*inputs)[0].mul_(2), None)
    return run(second, run(first, x))


def hooked_globally(first, second, x):
    def hook(module, inputs, y):
        return y + inputs[0] if module is second.input_layernorm else None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        return run(second, run(first, x))


def norm_replaced_by_one_with_its_weight(first, second, x):
    second.input_layernorm = copy.copy(second.input_layernorm)
    second.input_layernorm.eps = 1.0
    return run(second, run(first, x))


def checkpointed(which, wrap):
    def both(first, second, x):
        for index, layer in enumerate((first, second)):
            x = wrap(lambda x, layer=layer: run(layer, x), x) if index in which else run(layer, x)
        return x

    return both


CHECKPOINTS = {
    "torch's": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "Megatron's": lambda function, x: tensor_parallel.checkpoint(function, False, x),
}
CALLERS = {
    "in order": lambda first, second, x: run(second, run(first, x)),
    "one layer twice": lambda first, second, x: run(first, run(first, x)),
    "one output twice": lambda first, second, x: run(second, y := run(first, x)) * run(second, y),
    **{
        f"{name} checkpoint of {which}": checkpointed(which, wrap)
        for name, wrap in CHECKPOINTS.items()
        for which in ([0], [1], [0, 1])
    },
    **{
        f"sum seen by {slot}": sum_seen_by(slot)
        for slot in ("pre_cross_attn_layernorm", "cross_attention", "pre_mlp_layernorm")
    },
    **{
        caller.__name__: caller
        for caller in (
            edited_in_place,
            edited_in_inference_mode,
            edited_through_data,
            gradient_between_layers,
            halves_called_apart,
            half_wrapped,
            norm_wrapped,
            weight_changed,
            first_without_gradients,
            gradient_hooked,
            output_hooked,
            input_hooked,
            norms_hooked,
            input_edited_by_a_hook,
            forward_wrapped,
            hooked_globally,
            norm_replaced_by_one_with_its_weight,
        )
    },
}


def two_layers(spec, **settings):
    return roughen(make_model(spec, make_config(**LLAMA | {"num_layers": 2} | settings))).decoder


def assert_caller_gets_what_stock_gives(caller, ours, stock):
    results = []
    for block in (ours, stock):
        block.zero_grad()
        x = hidden_states()
        y = caller(*block.layers, x)
        y.backward(hidden_states().detach())
        results.append([y, x.grad, *(weight.grad for weight in block.parameters())])
    for actual, expected in zip(*results, strict=True):
        assert (actual is None) == (expected is None), caller
        assert expected is None or megatron_models.relative_error(actual, expected) < 2e-5, caller


@pytest.mark.parametrize("caller", CALLERS)
def test_code_that_calls_the_layers_itself_gets_what_stock_gives(on_cpu, caller):
    assert_caller_gets_what_stock_gives(CALLERS[caller], two_layers(gpt_spec), two_layers(stock_spec))


def test_the_last_layers_output_has_its_whole_gradient(on_cpu):
    ours, stock = two_layers(gpt_spec), two_layers(stock_spec)

    def caller(first, second, x):
        last = run(second, run(first, x))
        y = (ours if first is ours.layers[0] else stock).final_layernorm(last)
        return y * torch.autograd.grad(y.sin().sum(), last, retain_graph=True)[0]

    assert_caller_gets_what_stock_gives(caller, ours, stock)


def test_a_bias_that_changes_between_two_layers_counts(on_cpu):
    def caller(first, second, x):
        between = run(first, x)
        with torch.no_grad():
            second.input_layernorm.bias += 1
        return run(second, between)

    ours, stock = (two_layers(spec, **LAYERNORM) for spec in (gpt_spec, stock_spec))
    assert_caller_gets_what_stock_gives(caller, ours, stock)


def compile_one_by_one(block, **options):
    """The graphs that it takes, as they come."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in block.layers:
        layer.layer_number = 1  # a label, for which 0.21 would compile each layer anew
        layer.compile(backend=backend, **options)
    return graphs


@pytest.mark.parametrize("settings", [{}, LAYERNORM], ids=["RMSNorm", "LayerNorm"])
def test_layers_compiled_one_by_one_fuse_their_adds_and_share_a_graph(on_cpu, fresh_compiler, settings):
    ours, stock = two_layers(gpt_spec, **settings), two_layers(stock_spec, **settings)
    graphs = compile_one_by_one(ours, fullgraph=True)

    def whole_block(first, _, x):
        return (ours if first is ours.layers[0] else stock)(x, causal_mask(SEQUENCE))

    with torch.compiler.set_stance("default"):
        assert_caller_gets_what_stock_gives(whole_block, ours, stock)
        assert norms_and_adds(lambda: whole_block(*ours.layers, hidden_states())) == (2 * 2 + 1, 0)
        assert len(graphs) == 1
        for name in ("edited_in_place", "weight_changed", "gradient_hooked", "torch's checkpoint of [0]"):
            assert_caller_gets_what_stock_gives(CALLERS[name], ours, stock)
