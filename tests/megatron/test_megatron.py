"""Whole models against the real Megatron Core and its stock local modules."""

import copy

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.T5 import t5_spec
from megatron.core.models.T5.t5_model import T5Model
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MODELS,
    RMS,
    causal_mask,
    copy_through_files,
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
    TurboLocalSpecProvider,
    TurboNorm,
    gpt_spec,
)

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device


@pytest.fixture(autouse=True)
def skip_models_that_megatron_cannot_run(request):
    model = request.node.callspec.params.get("model") if hasattr(request.node, "callspec") else None
    if model == "softcap" and not hasattr(make_config(), "attn_logit_softcapping"):
        pytest.skip("this megatron-core has no attn_logit_softcapping")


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


@pytest.mark.parametrize("model", ["qk_rmsnorm", "learnable_sink", "moe", "mla"])
def test_distributed_checkpoints_load_both_ways(on_cpu, model, tmp_path):
    config = make_config(**MODELS[model])
    ours, stock = make_model(gpt_spec, config), make_model(stock_spec, config)
    for name, source, target in (("ours", ours, stock), ("stock", stock, ours)):
        copy_through_files(roughen(source), target, tmp_path / name)
        torch.testing.assert_close(
            dict(ours.named_parameters()), dict(stock.named_parameters()), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("model", "window"), [("qk_rmsnorm", None), ("mla", None), ("learnable_sink", (2, 0))], ids=str
)
@pytest.mark.parametrize("steps", [[6, 1, 1], [3, 4, 1]], ids=["decoding", "chunked"])
@torch.no_grad()
def test_cached_keys_give_the_logits_of_the_whole_sequence(on_cpu, model, window, steps):
    ours = make_model(gpt_spec, make_config(**MODELS[model], window_size=window)).eval()
    stock = make_model(stock_spec, make_config(**MODELS[model])).eval()
    tokens, positions = torch.randint(64, (2, 8)), torch.arange(8).expand(2, -1)
    too_old = torch.ones(8, 8, dtype=torch.bool).tril(-window[0] - 1) if window else False
    expected = stock(tokens, positions, causal_mask(8) | too_old)
    cache = StaticInferenceContext(max_batch_size=2, max_sequence_length=8)
    getattr(cache, "config", cache).materialize_only_last_token_logits = False
    for parts in zip(*(t.split(steps, 1) for t in (tokens, positions, expected)), strict=True):
        logits = ours(*parts[:2], None, inference_context=cache, runtime_gather_output=True)
        assert relative_error(logits, parts[2]) < 2e-5
        cache.sequence_len_offset += logits.shape[1]


def with_our_modules(spec):
    spec, provider = copy.deepcopy(spec), TurboLocalSpecProvider()
    slots = spec.submodules
    slots.input_layernorm = slots.pre_mlp_layernorm = provider.layer_norm()
    slots.self_attention.submodules.core_attention = provider.core_attention()
    if hasattr(slots.cross_attention, "submodules"):
        slots.pre_cross_attn_layernorm = provider.layer_norm()
        slots.cross_attention.submodules.core_attention = provider.core_attention()
    return spec


def run_bert(adapt, tokens, is_padding):
    groups = ProcessGroupCollection.use_mpu_process_groups()
    spec = adapt(bert_layer_local_spec)
    model = BertModel(make_config(), 0, spec, 64, 12, add_binary_head=False, pg_collection=groups)
    return model, model(tokens, ~is_padding)[0][~is_padding]


def run_t5(adapt, tokens, is_padding):
    specs = t5_spec.encoder_model_with_local_spec(), t5_spec.decoder_model_with_local_spec()
    blocks = [TransformerBlockSubmodules([adapt(spec)]) for spec in specs]
    model = T5Model(make_config(num_layers=1), make_config(num_layers=1), *blocks, 64, 12)
    keys = is_padding[:, None, None]
    return model, model(tokens, tokens[:, :9], keys | keys.mT, causal_mask(9), keys.expand(2, 1, 9, 12))


@pytest.mark.parametrize("run", [run_bert, run_t5])
def test_padded_encoders_and_cross_attention_match_stock(on_cpu, run):
    tokens, is_padding = torch.randint(64, (2, 12)), torch.arange(12) >= torch.tensor([[12], [7]])
    results = []
    for adapt in (copy.deepcopy, with_our_modules):
        torch.manual_seed(0)
        model, logits = run(adapt, tokens, is_padding)
        results.append([logits, *torch.autograd.grad(logits, model.parameters(), torch.randn_like(logits))])
    assert not any(isinstance(module, DotProductAttention) for module in model.modules())
    # The keys' bias has no true gradient, so each error is held against the largest gradient.
    scale = max(expected.abs().max().item() for expected in results[0])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-6 * scale)
