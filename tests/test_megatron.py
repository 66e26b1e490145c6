"""Whole GPT models against the real Megatron Core and its stock local modules."""

from importlib.metadata import version

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.transformer.dot_product_attention import DotProductAttention

import megatron_models
from megatron_models import (
    MODELS,
    RMS,
    forward_and_backward,
    is_gain,
    logits_and_gradients,
    make_config,
    make_model,
    relative_error,
    roughen,
    stock_spec,
)
from turbofan.megatron import (
    TurboLocalAttention,
    TurboNorm,
    _spec,
    gpt_spec,
)

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device


@pytest.fixture(autouse=True)
def skip_models_that_megatron_cannot_run(request):
    model = request.node.callspec.params.get("model") if hasattr(request.node, "callspec") else None
    if model in ("moe", "mla") and version("megatron-core").startswith("0.16."):
        pytest.skip("megatron-core 0.16 needs Transformer Engine for MoE and MLA")
    if model == "softcap" and not hasattr(make_config(), "attn_logit_softcapping"):
        pytest.skip("this megatron-core has no attn_logit_softcapping")
    if model == "mla" and _spec._MLA_NEEDS_TRANSFORMER_ENGINE:
        pytest.skip("this megatron-core needs Transformer Engine for MLA")


def assert_as_accurate_as_stock(settings, dtype, device, only_ours=None):
    """Logits and gradients are at most twice as far from the stock model in float64 as it is in `dtype`."""
    # The stock norms refuse a zero-centred gain, so they get 1 + weight as a plain one.
    plain = settings | {"layernorm_zero_centered_gamma": False}
    exact = roughen(make_model(stock_spec, make_config(torch.float64, **plain), device))
    stock = make_model(stock_spec, make_config(dtype, **plain), device)
    ours = make_model(gpt_spec, make_config(dtype, **settings, **only_ours or {}), device)
    weights = exact.state_dict()
    stock.load_state_dict(weights)
    if ours.config.layernorm_zero_centered_gamma:
        weights = {name: weight - 1 if is_gain(name) else weight for name, weight in weights.items()}
    ours.load_state_dict(weights)

    expected, baseline, actual = (logits_and_gradients(model, device) for model in (exact, stock, ours))
    assert actual.keys() == expected.keys()
    floor = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1)
    for name in expected:
        assert actual[name].dtype == dtype, name
        allowed = 2 * relative_error(baseline[name], expected[name]) + floor
        assert allowed < 0.25, f"{name}: the stock model is too noisy to judge by"
        assert relative_error(actual[name], expected[name]) <= allowed, name


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, id="cpu-fp32"),
        pytest.param("cpu", torch.bfloat16, id="cpu-bf16"),
        pytest.param("cuda", torch.bfloat16, id="cuda-bf16", marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, id="cuda-fp16", marks=pytest.mark.gpu),
    ],
)
def test_logits_and_gradients_match_stock(on_device, dtype, model):
    assert_as_accurate_as_stock(MODELS[model], dtype, on_device)


def test_fp32_residual_stream_feeds_16_bit_layers(on_device):
    assert_as_accurate_as_stock(RMS, torch.bfloat16, on_device, only_ours={"fp32_residual_connection": True})


@pytest.mark.skipif(not hasattr(make_config(), "qk_l2_norm"), reason="this Megatron has no qk_l2_norm")
def test_qk_l2_norm_matches_stock(on_cpu):
    assert_as_accurate_as_stock({"qk_l2_norm": True}, torch.float32, "cpu")


@pytest.mark.parametrize(
    ("model", "norms_a_layer"), [("layernorm", 2), ("qk_rmsnorm", 4), ("moe", 2), ("mla", 4)]
)
def test_our_modules_run_everywhere(on_cpu, model, norms_a_layer):
    gpt = make_model(gpt_spec, make_config(**MODELS[model]))
    ran = []
    for module in gpt.modules():
        module.register_forward_hook(lambda module, *_: ran.append(type(module)))
    forward_and_backward(gpt)

    assert isinstance(gpt.decoder.final_layernorm, TurboNorm)
    assert ran.count(TurboNorm) == 2 * norms_a_layer + 1
    assert ran.count(TurboLocalAttention) == 2
    assert not {DotProductAttention, torch.nn.LayerNorm, torch.nn.RMSNorm} & set(ran)


@pytest.mark.parametrize("model", ["qk_layernorm", "rmsnorm", "learnable_sink", "moe", "mla"])
def test_checkpoints_load_both_ways(on_cpu, model):
    config = make_config(**MODELS[model])
    ours, stock = make_model(gpt_spec, config), make_model(stock_spec, config)

    def assert_same_weights():
        torch.testing.assert_close(
            dict(ours.named_parameters()), dict(stock.named_parameters()), rtol=0, atol=0
        )

    def checkpoint_keys(gpt):
        return {name: shard.key for name, shard in gpt.sharded_state_dict().items()}

    assert_same_weights()  # from the same seed
    for source, target in ((ours, stock), (stock, ours)):
        target.load_state_dict(roughen(source).state_dict(), strict=True)
        assert_same_weights()
    assert checkpoint_keys(ours) == checkpoint_keys(stock)


@pytest.fixture(scope="module")
def tensor_parallel_results(tmp_path_factory):
    return megatron_models.run_two_ranks(megatron_models.__file__, tmp_path_factory.mktemp("tensor_parallel"))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_tensor_parallel_ranks_hold_the_unsplit_gradients(tensor_parallel_results, sequence_parallel):
    for results in tensor_parallel_results:
        assert "decoder.final_layernorm.weight" in results[sequence_parallel]
        for name, (actual, expected) in results[sequence_parallel].items():
            assert relative_error(actual, expected) < 2e-5, name
