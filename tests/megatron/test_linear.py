"""The FP8 and MXFP4 layers and their providers, in the real Megatron Core."""

import functools
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from torch.utils.checkpoint import checkpoint

pytest.importorskip("megatron.core")

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer import TransformerConfig, build_module
from megatron.core.transformer.enums import AttnMaskType

import turbofan
from tests.linear.reference import FP8, MXFP4, TENSORWISE, assert_same_products, operands, products, run
from tests.megatron import linears as megatron_linears
from tests.megatron import models as megatron_models
from tests.megatron.linears import (
    CALM,
    EXPERTS,
    PROVIDERS,
    QUANTIZED,
    kinds_of_linear,
    main_grads,
    make_gpt,
    make_linear,
)
from tests.megatron.models import (
    MLA,
    config_with,
    logits_and_gradients,
    make_config,
    make_model,
    relative_error,
    roughen,
)
from tests.support.watcher import Watcher
from turbofan.megatron import (
    TurboColumnParallelLinear,
    TurboFloat8LocalSpecProvider,
    TurboLocalSpecProvider,
    TurboMXFP4LocalSpecProvider,
    TurboRowParallelLinear,
    gpt_spec,
)

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device
both_sides = pytest.mark.parametrize("side", ["column", "row"])
both_formats = pytest.mark.parametrize("provider", ["tensorwise", "mxfp4"])
UNQUANTIZED = {TurboColumnParallelLinear, TurboRowParallelLinear}


def as_function(layer):
    return lambda x, weight, bias: torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)[0]


def assert_computes(recipe, layer, device="cpu"):
    inputs = operands(device, torch.float32, 40, 64, 48)
    assert_same_products(run(as_function(layer), *inputs), products(recipe, *inputs))


def assert_near_stock(actual, expected, noise):
    """Further off than rounding, so something was quantised, and no further than the format's noise."""
    assert actual.keys() == expected.keys()
    assert relative_error(actual["logits"], expected["logits"]) > noise / 50
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() <= noise * wanted.norm(), name


@both_sides
@pytest.mark.parametrize("recipe", FP8 + MXFP4, ids=str)
def test_the_provider_carries_the_recipe(on_device, recipe, side):
    kind = TurboMXFP4LocalSpecProvider if recipe.forward == "mxfp4" else TurboFloat8LocalSpecProvider
    assert_computes(recipe, make_linear(kind(**recipe.options), side, device=on_device), on_device)


def test_providers_work_with_no_arguments(on_cpu):
    fp8, mxfp4 = TurboFloat8LocalSpecProvider(), TurboMXFP4LocalSpecProvider()
    classes = [slot() for p in (fp8, mxfp4) for slot in (p.column_parallel_linear, p.row_parallel_linear)]
    assert tuple(classes) == QUANTIZED
    assert_computes(TENSORWISE, make_linear(fp8))
    assert_computes(MXFP4[0], make_linear(mxfp4))


@pytest.mark.parametrize(
    ("given", "settings", "expected"),
    [
        ({}, {"fp8": "e4m3"}, ("delayed", "e4m3")),
        ({}, {"fp8": "hybrid", "fp8_recipe": "blockwise"}, ("blockwise", "hybrid")),
        ({}, {"fp8_recipe": "blockwise"}, ("tensorwise", "hybrid")),
        ({"recipe": "rowwise"}, {}, ("rowwise", "e4m3")),
        ({"recipe": "rowwise"}, {"fp8": "hybrid", "fp8_recipe": "mxfp8"}, ("rowwise", "hybrid")),
        ({"format": "e4m3"}, {"fp8": "hybrid", "fp8_recipe": "tensorwise"}, ("tensorwise", "e4m3")),
    ],
)
def test_the_config_fills_in_what_the_provider_leaves_open(on_cpu, given, settings, expected):
    layer = make_linear(TurboFloat8LocalSpecProvider(**given), config=make_config(**settings))
    assert (layer.recipe, layer.format) == expected
    assert "recipe={}, format={}".format(*expected) in layer.extra_repr()


def test_primuss_config_fields_are_read(on_cpu):
    provider = TurboMXFP4LocalSpecProvider()
    assert_computes(MXFP4[1], make_linear(provider, config=config_with("mxfp4_backward_precision", "fp8")))
    layer = make_linear(provider, config=config_with("mxfp4_gradient_stochastic_rounding", True))
    inputs, results = operands("cpu", torch.float32, 40, 64, 48), []
    for function in (as_function(layer), functools.partial(turbofan.mxfp4_linear, stochastic_rounding=True)):
        torch.manual_seed(1)
        results.append(run(function, *inputs))
    assert all(map(torch.equal, *results))


@both_formats
def test_fp8_wgrad_off_leaves_that_product_unquantised(on_device, dtype, provider):
    layer = make_linear(PROVIDERS[provider], config=make_config(dtype, fp8_wgrad=False), device=on_device)
    x, _, _, dy = inputs = operands(on_device, dtype, 40, 64, 48)
    expected = products(MXFP4[0] if provider == "mxfp4" else TENSORWISE, *inputs)
    expected[2] = (dy.double().T @ x.double()).cpu()
    assert_same_products(run(as_function(layer), *inputs), expected)


@both_sides
@pytest.mark.parametrize("provider", ["tensorwise", "blockwise", "mxfp4"])
def test_fused_accumulation_adds_to_main_grad_in_fp32(on_device, dtype, provider, side):
    config = make_config(dtype, gradient_accumulation_fusion=True)
    layer = make_linear(PROVIDERS[provider], side, config, device=on_device)
    assert layer.config is config
    assert config.gradient_accumulation_fusion
    x, _, _, dy = operands(on_device, dtype, 40, 64, 48)
    layer.weight.main_grad = torch.ones_like(layer.weight, dtype=torch.float32)
    for y in [layer(x)[0] for _ in range(2)]:
        y.backward(dy)
    recipe = {"tensorwise": TENSORWISE, "blockwise": FP8[4], "mxfp4": MXFP4[0]}[provider]
    assert_same_products([layer.weight.main_grad], [1 + 2 * products(recipe, x, layer.weight, None, dy)[2]])
    assert layer.weight.grad_added_to_main_grad
    assert not layer.weight.grad.any()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_megatrons_ddp_accumulates_every_gradient_once(on_cpu, fused, overlap):
    expected = logits_and_gradients(make_gpt("blockwise", make_config(**CALM)))
    model = make_gpt("blockwise", make_config(**CALM))
    for layer in model.modules():
        if isinstance(layer, QUANTIZED):
            layer.gradient_accumulation_fusion = fused
    actual = main_grads(model, microbatches=2, overlap_grad_reduce=overlap)
    torch.testing.assert_close(
        actual, {name: t if name == "logits" else 2 * t for name, t in expected.items()}
    )
    assert model.decoder.layers[0].mlp.linear_fc1.weight.grad_added_to_main_grad == fused


@pytest.mark.skipif(find_spec("apex") is not None, reason="Apex gives the stock layers the fusion")
def test_only_megatrons_output_layer_wants_apex(on_cpu):
    with pytest.raises(RuntimeError, match="APEX") as error:
        make_gpt("tensorwise", make_config(gradient_accumulation_fusion=True))
    assert error.traceback[-2].path.name == "gpt_model.py"


@pytest.mark.usefixtures("fresh_compiler")
@both_formats
def test_layers_compile_whole_and_leave_main_grad_to_the_hook(on_cpu, provider):
    config = make_config(gradient_accumulation_fusion=True)
    first, second = (make_linear(PROVIDERS[provider], side, config, (64, 64)) for side in ("column", "row"))

    def block(x):
        return second(first(x)[0])[0]

    x, _, _, dy = operands("cpu", torch.float32, 40, 64, 64)
    expected = torch.autograd.grad(block(x), first.weight, dy)
    first.weight.main_grad, first.weight.grad_added_to_main_grad = torch.zeros(64, 64), False
    with torch.compiler.set_stance("default"):
        torch.compile(block, fullgraph=True, backend="aot_eager")(x).backward(dy)
    assert torch.equal(first.weight.grad, *expected)
    assert not first.weight.grad_added_to_main_grad
    assert not first.weight.main_grad.any()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("order", ["cec", "ecc", "ece"])
def test_eager_and_compiled_microbatches_all_reach_main_grad(on_cpu, order):
    config = make_config(gradient_accumulation_fusion=True)
    layer = make_linear(PROVIDERS["tensorwise"], "column", config, (64, 64))
    parallel = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
    parallel.zero_grad_buffer()
    functions = {"e": layer, "c": torch.compile(layer.forward, fullgraph=True, backend="aot_eager")}
    with torch.compiler.set_stance("default"):
        for kind in order:
            functions[kind](torch.ones(8, 1, 64))[0].sum().backward()
    torch.testing.assert_close(layer.weight.main_grad, torch.full((64, 64), 8.0 * len(order)))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("provider", "fused", "way"),
    [
        *((provider, True, "context") for provider in PROVIDERS),
        ("delayed", False, "context"),
        ("delayed", True, "config"),
        ("delayed", True, "recompute"),
    ],
)
def test_compiled_autograd_gives_eagers_results(on_device, provider, fused, way):
    """Two layers of one shape share a compiled backward, and each must get its own buffers."""

    def compiled(y, dy):
        if way == "config":
            with torch._dynamo.config.patch(compiled_autograd=True):
                torch.compile(lambda: y.backward(dy), backend="aot_eager")()
        else:
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
                y.backward(dy)

    def train(backward, call=lambda forward, x: forward(x)):
        config, results = make_config(gradient_accumulation_fusion=fused), []
        for layer in [make_linear(PROVIDERS[provider], config=config, device=on_device) for _ in range(2)]:
            layer.weight.main_grad = torch.ones_like(layer.weight)
            forward = (
                functools.partial(checkpoint, layer, use_reentrant=False) if way == "recompute" else layer
            )
            xs = [(size * torch.randn(40, 64, device=on_device)).requires_grad_() for size in (1, 3, 2, 5)]
            for pair in (xs[:2], xs[2:]):
                for y in [call(forward, x)[0] for x in pair]:
                    backward(y, torch.randn_like(y))
            results += [
                [t.grad for t in (*xs, *layer.parameters())],
                layer.weight.main_grad,
                [*layer.buffers()],
            ]
        return results

    counter = torch._dynamo.utils.counters["compiled_autograd"]
    before = counter["captures"]
    with torch.compiler.set_stance("default"):
        actual = train(compiled)
    assert counter["captures"] > before
    # Its recomputes have no numbers, so x is then scaled by its own amax. So it is on a second thread.
    with ThreadPoolExecutor(1) as thread:
        elsewhere = [lambda *call: thread.submit(*call).result()] if way == "recompute" else []
        torch.testing.assert_close(actual, train(torch.Tensor.backward, *elsewhere), rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("quantized_wgrad", [False, True])
def test_a_penalty_on_the_weights_gradient_raises(on_cpu, fused, quantized_wgrad):
    config = make_config(gradient_accumulation_fusion=fused, fp8_wgrad=quantized_wgrad)
    layer, x = make_linear(PROVIDERS["delayed"], config=config), torch.randn(40, 64, requires_grad=True)
    layer.weight.main_grad = torch.zeros(48, 64)
    score = layer(x)[0].sum()
    (dweight,) = torch.autograd.grad(score, layer.weight, create_graph=True)
    assert not layer.weight.main_grad.requires_grad
    with pytest.raises(RuntimeError, match="derivative for turbofan::_quantized_mm is not implemented"):
        torch.autograd.grad(score + dweight.square().sum(), x)


@both_sides
@both_formats
def test_a_frozen_weight_is_still_quantised_and_gets_no_gradient(on_cpu, provider, side):
    layer = make_linear(PROVIDERS[provider], side, make_config(gradient_accumulation_fusion=True))
    x, _, _, dy = operands("cpu", torch.float32, 40, 64, 48)
    expected = torch.autograd.grad(layer(x.requires_grad_())[0], x, dy)
    layer.requires_grad_(False).weight.main_grad = torch.zeros(48, 64)
    layer(x)[0].backward(dy)
    assert torch.equal(x.grad, *expected)
    assert layer.weight.grad is None
    assert not layer.weight.main_grad.any()


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("settings", [pytest.param({}, id="dense"), pytest.param(EXPERTS, id="experts")])
def test_a_model_is_near_stock_and_shares_its_state_dict(on_device, dtype, provider, settings):
    config = make_config(dtype, **CALM | settings)
    ours, stock = make_gpt(provider, config, on_device), make_gpt(None, config, on_device)
    assert kinds_of_linear(ours.decoder) == set(QUANTIZED[2:] if provider == "mxfp4" else QUANTIZED[:2])
    for source, target in ((ours, stock), (stock, ours)):
        target.load_state_dict(roughen(source).state_dict(), strict=True)
        torch.testing.assert_close([*ours.parameters()], [*stock.parameters()], rtol=0, atol=0)
    keys = [{name: shard.key for name, shard in gpt.sharded_state_dict().items()} for gpt in (ours, stock)]
    assert keys[0] == keys[1]

    actual, expected = (logits_and_gradients(gpt, on_device) for gpt in (ours, stock))
    assert_near_stock(actual, expected, 0.6 if provider == "mxfp4" else 0.2)
    if settings:
        assert not actual["decoder.layers.0.mlp.experts.local_experts.1.linear_fc1.weight"].any()


def test_mla_keeps_the_down_projections_that_megatron_insists_on(on_cpu):
    config = make_config(**MLA, init_method_std=CALM["init_method_std"])
    ours = make_gpt("blockwise", config)
    attention = ours.decoder.layers[0].self_attention
    quantized = {name for name, layer in attention.named_children() if isinstance(layer, QUANTIZED)}
    assert quantized == {"linear_q_up_proj", "linear_kv_up_proj", "linear_proj"}
    assert_near_stock(logits_and_gradients(ours), logits_and_gradients(make_gpt(None, config)), 0.2)


@pytest.mark.parametrize("provider", ["delayed", "mxfp4"])
@pytest.mark.parametrize(
    "settings",
    [
        megatron_models.MODELS["full_recompute"],
        {"recompute_granularity": "selective", "recompute_modules": ["mlp"]},
    ],
    ids=["full", "mlp"],
)
def test_megatrons_recompute_changes_nothing(on_cpu, provider, settings):
    results = [megatron_linears.train(make_gpt(provider, make_config(**CALM | s)), 2) for s in (settings, {})]
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("settings", [{"fp8": "hybrid"}, {"fp8": "e4m3", "fp8_recipe": "blockwise"}], ids=str)
def test_config_fp8_alone_picks_the_provider(on_cpu, settings):
    recipe = settings.get("fp8_recipe", "delayed")
    models = make_model(gpt_spec, make_config(**CALM | settings)), make_gpt(recipe, make_config(**CALM))
    assert all(map(torch.equal, *(megatron_linears.train(model, 2) for model in models)))


def test_config_fp4_goes_with_the_mxfp4_provider(on_cpu):
    models = (make_gpt("mxfp4", make_config(**CALM | settings)) for settings in ({"fp4": "e2m1"}, {}))
    assert all(map(torch.equal, *(megatron_linears.train(model, 1) for model in models)))


def runs_fp8_attention(layer):
    with Watcher() as watcher:
        layer(torch.randn(16, 1, 64, dtype=torch.bfloat16), attention_mask=None)
    ((op, args, _),) = [call for call in watcher.turbofan_calls if "_attn_fwd" in str(call[0])]
    return args[[argument.name for argument in op._schema.arguments].index("fp8")]


@pytest.mark.parametrize(
    "kind", [TurboLocalSpecProvider, TurboFloat8LocalSpecProvider, TurboMXFP4LocalSpecProvider]
)
@pytest.mark.parametrize(("given", "configured"), [(None, False), (None, True), (True, False), (False, True)])
def test_fp8_attention_on_any_provider(on_cpu, dtype, kind, given, configured):
    config = make_config(dtype, num_layers=1, fp8_dot_product_attention=configured)
    model = make_model(functools.partial(gpt_spec, provider=kind(fp8_attention=given)), config)
    assert runs_fp8_attention(model.decoder.layers[0]) == (configured if given is None else given)


@pytest.mark.parametrize("kind", [TurboFloat8LocalSpecProvider, TurboMXFP4LocalSpecProvider])
def test_first_and_last_layers_stay_in_bf16(on_cpu, dtype, kind):
    config = make_config(
        dtype, **EXPERTS, num_layers=4, first_last_layers_bf16=True, num_layers_at_start_in_bf16=2
    )
    provider = kind(fp8_attention=True)
    layers = make_model(functools.partial(gpt_spec, provider=provider), config).decoder.layers
    quantized = {provider.column_parallel_linear(), provider.row_parallel_linear()}
    assert [kinds_of_linear(layer) for layer in layers] == [UNQUANTIZED, UNQUANTIZED, quantized, UNQUANTIZED]
    assert [runs_fp8_attention(layer) for layer in layers] == [False, False, True, False]


REFUSED = {
    "fp4_param": True,
    "fp8_quantizer_factory": "a.b",
    "fp4_quantizer_factory": "a.b",
    "fp8_recipe_attrs": {"a": 1},
    "fp4_recipe_attrs": {"a": 1},
    "fp8_interval": 2,
    "fp8_output_proj": True,
    "fp8_margin": 1,
    "tp_only_amax_red": True,
    "keep_mtp_in_bf16": True,
    "first_last_layers_bf16": True,
}


@both_formats
@pytest.mark.parametrize("setting", REFUSED)
def test_layers_refuse_setting(on_cpu, provider, setting):
    with pytest.raises(NotImplementedError, match=f"support {setting}="):
        make_linear(PROVIDERS[provider], config=config_with(setting, REFUSED[setting]))


def attention_of(provider, config, layer_number=1):
    """As a spec that is not gpt_spec's would build it."""
    return build_module(provider.core_attention(), config, layer_number, AttnMaskType.causal, "self")


def test_the_plain_provider_refuses_config_fp8_in_any_spec(on_cpu):
    config = make_config(fp8="e4m3")
    with pytest.raises(NotImplementedError, match=r"fp8='e4m3'.*TurboFloat8LocalSpecProvider"):
        attention_of(TurboLocalSpecProvider(), config)
    assert not attention_of(TurboFloat8LocalSpecProvider(), config).fp8


def test_fp8_attention_spares_the_bf16_layers_in_any_spec(on_cpu):
    config = make_config(first_last_layers_bf16=True, num_layers=3)
    layers = [attention_of(TurboLocalSpecProvider(fp8_attention=True), config, n) for n in (1, 2, 3)]
    assert [layer.fp8 for layer in layers] == [False, True, False]


def test_no_fp8_or_fp4_setting_is_overlooked():
    honoured = {
        "fp8",
        "fp8_recipe",
        "fp8_amax_history_len",
        "fp8_amax_compute_algo",
        "fp8_wgrad",
        "fp8_param",  # in how the optimizer's state is stored
        "fp4",
        "fp4_recipe",
    }
    attentions = {"fp8_dot_product_attention", "fp8_multi_head_attention"}
    settings = {name for name in TransformerConfig.__dataclass_fields__ if name.startswith(("fp8", "fp4"))}
    assert settings <= honoured | attentions | set(REFUSED)


@pytest.mark.parametrize(
    ("provider", "settings", "error", "message"),
    [
        (
            TurboFloat8LocalSpecProvider(),
            {"fp8": "e4m3", "fp8_recipe": "mxfp8"},
            NotImplementedError,
            "fp8_recipe='mxfp8'",
        ),
        (PROVIDERS["tensorwise"], {"fp4": "e2m1"}, NotImplementedError, "fp4='e2m1'"),
        (PROVIDERS["mxfp4"], {"fp8": "e4m3"}, NotImplementedError, "fp8='e4m3'"),
        (TurboLocalSpecProvider(), {"fp8": "e4m3"}, NotImplementedError, "fp8='e4m3'.*TurboFloat8"),
        (LocalSpecProvider(), {"fp8": "e4m3"}, NotImplementedError, "fp8='e4m3'.*TurboFloat8"),
        (None, {"fp4": "e2m1"}, NotImplementedError, "fp4='e2m1'.*TurboMXFP4"),
        (PROVIDERS["delayed"], {"fp8_amax_history_len": 0}, ValueError, "fp8_amax_history_len is 0"),
        (PROVIDERS["delayed"], {"fp8_margin": 128}, ValueError, "fp8_margin is 128"),
        (
            PROVIDERS["delayed"],
            {"fp8_amax_compute_algo": "mean"},
            ValueError,
            "fp8_amax_compute_algo is 'mean'",
        ),
    ],
)
def test_mismatched_settings_are_refused(on_cpu, provider, settings, error, message):
    with pytest.raises(error, match=message):
        make_model(functools.partial(gpt_spec, provider=provider), make_config(**settings))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (TurboFloat8LocalSpecProvider, "recipe", "mxfp8"),
        (TurboFloat8LocalSpecProvider, "format", "e5m2"),
        (TurboMXFP4LocalSpecProvider, "backward_precision", "bf16"),
        (TurboMXFP4LocalSpecProvider, "stochastic_rounding", "yes"),
        (TurboLocalSpecProvider, "fp8_attention", "e4m3"),
    ],
)
def test_providers_refuse_bad_arguments(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} is '{value}'; it must be one of"):
        kind(**{name: value})


# ---- On two ranks


@pytest.fixture(scope="module")
def split_layers(ranks):
    return ranks(2).run(megatron_linears.split_layers)


@both_sides
@pytest.mark.parametrize("provider", ["blockwise", "mxfp4"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_split_layers_give_the_results_of_one_process(split_layers, provider, side, sequence_parallel):
    for rank in split_layers:
        for actual, expected in zip(*rank[provider, side, sequence_parallel], strict=True):
            assert actual.shape == expected.shape
            assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("split", megatron_linears.SPLIT_MODELS)
def test_split_models_are_near_stock_and_resume_from_a_distributed_checkpoint(ranks, split, tmp_path):
    for rank in ranks(2).run(megatron_linears.split_model, split, tmp_path):
        assert_near_stock(*rank["gradients"], 0.2)
        resumed = rank["resumed"]
        ours, *others = resumed["weights"]
        assert all(all(map(torch.equal, ours, weights)) for weights in others)
        kept_going, with_history, without = resumed["results"]
        assert all(map(torch.equal, with_history, kept_going))
        assert 0 < relative_error(without[0], kept_going[0]) < 0.2


def test_bf16_layers_are_counted_over_all_pipeline_stages(ranks):
    stages = ranks(2).run(megatron_linears.pipeline_stage)
    assert stages == [{1: False, 2: True, 3: True}, {4: True, 5: False, 6: False}]
