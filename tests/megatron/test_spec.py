"""The Megatron provider, the GPT spec, the norm module and allow_cpu."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear, silu

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.transformer_block import get_num_layers_to_build

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MODELS,
    MOE,
    RMS,
    causal_mask,
    config_with,
    forward_and_backward,
    make_config,
    make_model,
    relative_error,
    roughen,
    stock_spec,
)
from turbofan.megatron import (
    MXFP4ColumnParallelLinear,
    TurboColumnParallelLinear,
    TurboFloat8LocalSpecProvider,
    TurboLocalAttention,
    TurboLocalSpecProvider,
    TurboNorm,
    allow_cpu,
    gpt_spec,
    layer_spec,
)

on_cpu = megatron_models.on_cpu


def test_provider_works_alone():
    provider, config = TurboLocalSpecProvider(), make_config(**RMS)
    assert isinstance(provider, LocalSpecProvider)
    assert provider.core_attention() is TurboLocalAttention
    assert provider.column_parallel_linear() is TurboColumnParallelLinear
    assert issubclass(TurboColumnParallelLinear, LocalSpecProvider().column_parallel_linear())
    # With no argument the kind still follows the config.
    norm = provider.layer_norm()(config=config, hidden_size=4, eps=0.0)
    assert norm(torch.tensor([[1.5, 0, 0, 0]])).tolist() == [[pytest.approx(2), 0, 0, 0]]


def test_spec_takes_every_module_from_the_given_provider(on_cpu):
    class Column(tensor_parallel.ColumnParallelLinear):
        pass

    class Row(tensor_parallel.RowParallelLinear):
        pass

    class Provider(TurboLocalSpecProvider):
        def column_parallel_linear(self):
            return Column

        def row_parallel_linear(self):
            return Row

    layer = make_model(lambda config: gpt_spec(config, Provider()), make_config()).decoder.layers[0]
    attention, mlp = layer.self_attention, layer.mlp
    linears = [attention.linear_qkv, attention.linear_proj, mlp.linear_fc1, mlp.linear_fc2]
    assert [type(linear) for linear in linears] == [Column, Row, Column, Row]


def test_spec_holds_the_layers_of_its_virtual_stage(on_cpu):
    config = make_config(
        **MOE | {"moe_layer_freq": [0, 0, 1, 1]},
        num_layers=4,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
    )
    for vp_stage, has_experts in enumerate([False, True]):
        layers = gpt_spec(config, vp_stage=vp_stage).layer_specs
        assert len(layers) == get_num_layers_to_build(config, vp_stage=vp_stage) == 1
        assert ("MoELayer" in repr(layers[0].submodules.mlp)) == has_experts


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_new_norm_has_unit_gain_and_megatrons_marks(device, normalization, zero_centered):
    config = make_config(
        torch.bfloat16,
        normalization=normalization,
        layernorm_zero_centered_gamma=zero_centered,
        tensor_model_parallel_size=2,
        sequence_parallel=True,
        use_cpu_initialization=device == "cpu",
    )
    norm = TurboNorm(config, hidden_size=64)
    x = torch.tensor([1.0, -1.0], dtype=torch.bfloat16, device=device).repeat(3, 32)
    assert torch.equal(norm(x), x)
    assert norm.weight.is_rmsnorm_weight == (normalization == "RMSNorm")
    assert all(weight.sequence_parallel and weight.dtype == x.dtype for weight in norm.parameters())


def test_allow_cpu_is_undone_after_its_block():
    def patched():
        return torch.cuda.current_device, tensor_parallel.random.CudaRNGStatesTracker.fork

    before = patched()
    with allow_cpu(force=True):
        assert torch.cuda.current_device() == "cpu"
    assert patched() == before
    with allow_cpu():
        assert (patched() == before) == torch.cuda.is_available()


def test_import_without_megatron_names_the_extra():
    script = "import sys; sys.modules['megatron'] = None; import turbofan; import turbofan.megatron"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert "turbofan[megatron]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("setting", "value"), [("normalization", "L2Norm"), ("memory_efficient_layer_norm", True)]
)
def test_norm_refuses_setting(setting, value):
    with pytest.raises(NotImplementedError, match=f"support {setting}="):
        TurboNorm(config_with(setting, value), 64)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("experimental_attention_variant", "gated_delta_net"),
        ("heterogeneous_block_specs", True),
        ("enable_mhc_connections", True),
        ("wide_residual", object()),
        ("moe_shortcut_connection", True),
        ("use_kitchen", True),
        ("quant_recipe", object()),
        ("use_te_activation_func", True),
        ("use_transformer_engine_op_fuser", True),
        ("transformer_impl", "inference_optimized"),
    ],
)
def test_spec_refuses_setting(setting, value):
    with pytest.raises(NotImplementedError, match=f"support {setting}=.*; set {setting}="):
        gpt_spec(config_with(setting, value))


def test_latent_attention_with_norms_needs_a_latent_for_q_from_0_19_on(on_cpu):
    config = make_config(**MODELS["mla"] | {"q_lora_rank": None})
    if isinstance(layer_spec, ModuleSpec):
        assert isinstance(
            make_model(gpt_spec, config).decoder.layers[0].self_attention.kv_layernorm, TurboNorm
        )
    else:
        with pytest.raises(NotImplementedError, match="qk_layernorm=True does not support q_lora_rank=None"):
            gpt_spec(config)


@pytest.mark.parametrize("model", ["qk_rmsnorm", "moe", "mla"])
def test_transformer_impl_may_keep_its_default(on_cpu, model):
    actual, expected = (
        forward_and_backward(make_model(gpt_spec, make_config(**MODELS[model], transformer_impl=name)))
        for name in ("transformer_engine", "local")
    )
    assert torch.equal(actual, expected)


def test_spec_refuses_a_provider_that_fuses_norms_into_linears():
    class Fused(TurboLocalSpecProvider):
        def fuse_layernorm_and_linear(self):
            return True

    with pytest.raises(NotImplementedError, match="provider='Fused'"):
        gpt_spec(make_config(), Fused())


def spec_of_launcher(config):
    """From 0.19 on the launcher calls what `--spec` names. Before, it hands that over as it is."""
    if isinstance(layer_spec, ModuleSpec):
        return layer_spec
    from megatron.training.models.gpt import GPTModelConfig

    return layer_spec(GPTModelConfig(transformer=config), vp_stage=None)


@pytest.mark.parametrize("model", ["qk_rmsnorm", "moe", "mla", "fp8"])
def test_layer_spec_builds_the_layers_of_gpt_spec(on_cpu, model):
    config = make_config(**(MODELS | {"fp8": {"fp8": "hybrid", "fp8_recipe": "blockwise"}})[model])
    launched, direct = (make_model(spec, config) for spec in (spec_of_launcher, gpt_spec))
    for built, wanted in zip(launched.decoder.layers, direct.decoder.layers, strict=True):
        assert list(map(repr, built.children())) == list(map(repr, wanted.children()))
    assert relative_error(forward_and_backward(launched), forward_and_backward(direct)) < 1e-6


def test_layer_spec_takes_fp4_for_mxfp4_only_where_the_run_says_so(on_cpu):
    with pytest.raises(NotImplementedError, match="layer_spec does not support fp4='e2m1'"):
        make_model(spec_of_launcher, config_with("fp4", "e2m1"))
    layer = make_model(spec_of_launcher, config_with("fp4", "mxfp4")).decoder.layers[0]
    assert isinstance(layer.mlp.linear_fc1, MXFP4ColumnParallelLinear)


def loss_gradients(config, spec, mtp):
    gpt = make_model(lambda _: spec, config, mtp_block_spec=mtp, parallel_output=True)
    tokens, positions, counts = torch.randint(64, (2, 8)), torch.arange(8).expand(2, -1), torch.ones(2, 8)
    gpt(tokens, positions, causal_mask(8), labels=tokens, loss_mask=counts).sum().backward()
    return gpt, [weight.grad for weight in gpt.parameters()]


def multi_token_block_of_launcher(config, spec):
    if isinstance(layer_spec, ModuleSpec):
        pytest.skip("this release has no launcher")
    from megatron.training.models import gpt as launcher

    run = launcher.GPTModelConfig(transformer=config, transformer_layer_spec=layer_spec)
    layer_spec(run)
    return launcher.mtp_block_spec(run, replace(spec, layer_specs=[]), vp_stage=None)  # a stage of its own


@pytest.mark.parametrize(
    "block",
    [
        lambda config, spec: get_gpt_mtp_block_spec(
            config, spec.layer_specs[-1], use_transformer_engine=False
        ),
        lambda config, spec: get_gpt_mtp_block_spec(config, spec, True),
        multi_token_block_of_launcher,
    ],
    ids=["from a layer", "from the block", "launcher"],
)
@pytest.mark.parametrize("setting", [None, "persist_layer_norm", "layernorm_zero_centered_gamma"])
def test_multi_token_prediction_built_from_the_spec_matches_stock(on_cpu, block, setting):
    config = make_config(**RMS, mtp_num_layers=1, kv_channels=16)
    stock = stock_spec(config)
    _, expected = loss_gradients(config, stock, get_gpt_mtp_block_spec(config, stock, False))
    if setting:
        setattr(config, setting, True)
    spec = gpt_spec(config)
    gpt, actual = loss_gradients(config, spec, block(config, spec))
    assert sum(isinstance(module, TurboLocalAttention) for module in gpt.modules()) == 3
    assert sum(isinstance(module, TurboNorm) for module in gpt.mtp.modules()) == 5
    assert all(relative_error(*pair) < 2e-5 for pair in zip(actual, expected, strict=True))


def test_multi_token_predictions_norms_are_marked_for_sequence_parallelism(on_cpu):
    config = make_config(**RMS, mtp_num_layers=1)
    config.sequence_parallel = True
    layer = get_gpt_mtp_block_spec(config, gpt_spec(config), False).layer_specs[0].submodules
    for norm in (layer.enorm, layer.hnorm, layer.layer_norm):
        assert norm(config=config, hidden_size=4).weight.sequence_parallel


@pytest.mark.parametrize("provider", [None, TurboFloat8LocalSpecProvider()], ids=["fp32", "fp8"])
@pytest.mark.parametrize("experts", [1, 3])
def test_experts_with_biases_match_their_formula(on_cpu, provider, experts):
    settings = {"num_moe_experts": experts, "moe_router_topk": experts, "moe_router_pre_softmax": True}
    settings |= {"add_bias_linear": True, "moe_shared_expert_intermediate_size": None, "moe_layer_freq": 1}
    gpt = make_model(lambda config: gpt_spec(config, provider), make_config(**MOE | settings))
    moe, x = roughen(gpt).decoder.layers[0].mlp, torch.randn(16, 2, 64, requires_grad=True)
    weights = linear(x, moe.router.weight, getattr(moe.router, "bias", None)).softmax(-1)
    expected = 0
    for weight, expert in zip(weights.unbind(-1), moe.experts.local_experts, strict=True):
        gate, up = linear(x, expert.linear_fc1.weight, expert.linear_fc1.bias).chunk(2, -1)
        expected += weight[..., None] * linear(
            silu(gate) * up, expert.linear_fc2.weight, expert.linear_fc2.bias
        )
    leaves, dy = [x, *moe.experts.parameters()], torch.randn_like(x)
    results = [(y, *torch.autograd.grad(y, leaves, dy)) for y in (moe(x)[0], expected)]
    assert all(relative_error(*pair) < (0.15 if provider else 1e-5) for pair in zip(*results, strict=True))
