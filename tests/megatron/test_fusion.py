"""The fused layer, under both namings: that it is four calls, and that other code gets what stock gives."""

import copy
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("megatron.core")

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    MOE,
    RMS,
    SWIGLU,
    causal_mask,
    local_name,
    logits_and_gradients,
    make_config,
    make_model,
    needs_install,
    relative_error,
    roughen,
    stock_spec,
)
from turbofan.megatron import _layer, _mlp, _self_attention

on_cpu, our_spec = megatron_models.on_cpu, megatron_models.our_spec

QWEN = RMS | SWIGLU | {"num_layers": 1, "kv_channels": 16, "num_query_groups": 2, "qk_layernorm": True}
BIASES = {"normalization": "LayerNorm", "add_bias_linear": True, "qk_layernorm": False}
CLAMPED = {"activation_func": quick_gelu, "activation_func_clamp_value": 0.7, "glu_linear_offset": 1.0}
FUSIONS = {"norm_linear": _layer, "split_qkv": _self_attention, "layer_tail": _layer}


def fusions_in(call, fusions=FUSIONS):
    with ExitStack() as patches:
        spies = {
            name: patches.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
            for name, module in fusions.items()
        }
        return call(), {name for name, spy in spies.items() if spy.called}


def ours_and_stock(spec, settings):
    stock = roughen(make_model(stock_spec, make_config(**QWEN | settings)))
    ours = make_model(spec, make_config(**QWEN | settings))
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def seeded_results(model):
    torch.manual_seed(3)
    return logits_and_gradients(model)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if (actual[name] is None) != (expected[name] is None)] == []
    given = [name for name in expected if expected[name] is not None]
    assert [name for name in given if not relative_error(actual[name], expected[name]) < 2e-5] == []


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        pytest.param({}, [], id="plain"),
        pytest.param(BIASES, [], id="biases"),
        pytest.param(BIASES | CLAMPED, [], id="clamped"),
        pytest.param({"activation_func": F.gelu, "glu_linear_offset": 0.5}, [], id="gelu"),
        pytest.param({"activation_func": F.gelu, "bias_activation_fusion": True}, [], id="gelu by tanh"),
        pytest.param({"rotary_interleaved": True, "no_rope_freq": [0, 1], "num_layers": 2}, [], id="RoPE"),
        pytest.param({"recompute_granularity": "selective"}, [], id="attention recomputed"),
        pytest.param({"activation_func": F.relu}, ["layer_tail"], id="another activation"),
        pytest.param({"gated_linear_unit": False}, ["layer_tail"], id="not gated"),
        pytest.param(BIASES | {"hidden_dropout": 0.2}, ["layer_tail"], id="dropout"),
        pytest.param(MOE | {"moe_layer_freq": 1}, ["layer_tail"], id="experts"),
        pytest.param({"attention_output_gate": True}, list(FUSIONS), id="gated attention"),
        pytest.param(
            {"recompute_granularity": "selective", "recompute_modules": ["layernorm", "mlp"]},
            ["norm_linear", "layer_tail"],
            id="norms and MLP recomputed",
        ),
    ],
)
def test_a_layer_is_fused_as_far_as_it_can_be_and_matches_stock(on_cpu, our_spec, settings, left_out):
    ours, stock = ours_and_stock(our_spec, settings)
    actual, fused = fusions_in(lambda: seeded_results(ours))
    assert fused == FUSIONS.keys() - left_out
    assert_same(actual, seeded_results(stock))


@pytest.mark.parametrize("fp8", [None, "hybrid"])
def test_a_plain_layer_calls_no_module_but_the_attentions_core(on_cpu, our_spec, fp8):
    layer, calls = make_model(our_spec, make_config(**QWEN, fp8=fp8)).decoder.layers[0], Counter()
    call = torch.nn.Module._call_impl
    with mock.patch.object(
        torch.nn.Module, "_call_impl", lambda m, *a, **k: calls.update([m]) or call(m, *a, **k)
    ):
        layer(torch.randn(8, 2, 64), None, rotary_pos_emb=torch.randn(8, 1, 1, 16))
    assert calls == {layer: 1, layer.self_attention.core_attention: 1}


@needs_install
def test_shared_experts_and_an_mlp_on_its_own_are_fused(on_cpu, our_spec):
    dense, sparse = make_model(our_spec, make_config(**MOE)).decoder.layers
    for module in (dense.mlp, sparse.mlp.shared_experts):
        assert fusions_in(lambda module=module: module(torch.randn(4, 2, 64)), {"mlp": _mlp})[1]


def test_packed_sequences_give_what_each_gives_alone(on_cpu, our_spec):
    ours, stock = ours_and_stock(our_spec, {})
    tokens, offsets = torch.randint(64, (1, 12)), torch.tensor([0, 5, 12], dtype=torch.int32)
    packing = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=7, max_seqlen_kv=7)
    actual, fused = fusions_in(lambda: ours(tokens, None, None, packed_seq_params=packing))
    alone = [stock(part, None, causal_mask(part.shape[1])) for part in tokens.split([5, 7], 1)]
    assert fused == FUSIONS.keys()
    assert relative_error(actual, torch.cat(alone, 1)) < 2e-5


@torch.no_grad()
def test_cached_keys_give_the_logits_of_the_whole_sequence(on_cpu, our_spec):
    ours, stock = (model.eval() for model in ours_and_stock(our_spec, {}))
    tokens, cache = torch.randint(64, (2, 8)), StaticInferenceContext(max_batch_size=2, max_sequence_length=8)
    for part in tokens.split([7, 1], 1):
        logits = ours(part, None, None, inference_context=cache, runtime_gather_output=True)
        cache.sequence_len_offset += part.shape[1]
    assert relative_error(logits[:, -1], stock(tokens, None, causal_mask(8))[:, -1]) < 2e-5


def test_an_fp32_residual_stream_stays_in_fp32(on_cpu, our_spec):
    settings = QWEN | {"fp32_residual_connection": True}
    layer = make_model(our_spec, make_config(torch.bfloat16, **settings)).decoder.layers[0]
    # bf16 would lose the sublayers' outputs beside this.
    x, exact = 4096 * torch.randn(8, 2, 64), make_model(stock_spec, make_config(**QWEN)).decoder.layers[0]
    (y, _), fused = fusions_in(lambda: layer(x, None))
    assert (y.dtype, fused) == (torch.float32, FUSIONS.keys())
    assert relative_error(y - x, exact(x, causal_mask(8))[0] - x) < 0.05


def doubled(output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


class Adapter(torch.nn.Module):
    """As LoRA does, it holds the module, and passes its attributes on."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = [inner], getattr(inner, "weight", None)
        for name, child in (*inner.named_children(), *inner.named_parameters(recurse=False)):
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return doubled(self.inner[0](*args, **kwargs))


def hooked(layer, path):
    layer.get_submodule(path).register_forward_hook(lambda _, __, output: doubled(output))


def gradient_hooked(layer, path):
    layer.get_submodule(path).register_full_backward_pre_hook(lambda _, gradients: doubled(gradients))


def forward_wrapped(layer, path):
    module = layer.get_submodule(path)
    forward = module.forward
    module.forward = lambda *args, **kwargs: doubled(forward(*args, **kwargs))


def subclassed(layer, path):
    module = layer.get_submodule(path)
    kind = type(module)
    forward = lambda *args, **kwargs: doubled(kind.forward(*args, **kwargs))  # noqa: E731
    module.__class__ = type("Sub", (kind,), {"forward": forward})


def replaced(layer, path):
    layer.set_submodule(path, Adapter(layer.get_submodule(path)))


def frozen(layer, path):
    for name, weight in layer.get_submodule(path).named_parameters():
        weight.requires_grad_("layer_norm" in name)


@pytest.mark.parametrize("change", [hooked, gradient_hooked, forward_wrapped, subclassed, replaced, frozen])
def test_a_changed_submodule_gives_what_stock_gives(on_cpu, our_spec, change):
    models = ours_and_stock(our_spec, {})
    groups = {id(group): group for group in torch.distributed.distributed_c10d._world.pg_map}
    attention = ["", ".linear_qkv", ".q_layernorm", ".k_layernorm", ".core_attention", ".linear_proj"]
    for path in (*(f"self_attention{part}" for part in attention), "mlp", "mlp.linear_fc1", "mlp.linear_fc2"):
        twins = [copy.deepcopy(model, dict(groups)) for model in models]
        for twin in twins:
            change(twin.decoder.layers[0], path)
        assert_same(*map(seeded_results, twins))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (RowParallelLinear, "forward"),
        (MLP, "forward"),
        (SelfAttention, "forward"),
        (SelfAttention, "get_query_key_value_tensors"),
        pytest.param(SelfAttention, "forward_pre_attn_and_core_attn", marks=needs_install),
        pytest.param(SelfAttention, "forward_post_core_attn", marks=needs_install),
        (_layer.TransformerLayer, "forward"),
    ],
)
def test_a_patch_of_megatrons_class_counts(on_cpu, our_spec, kind, method):
    models, original = ours_and_stock(our_spec, {}), getattr(kind, method)
    with mock.patch.object(kind, method, lambda *args, **kwargs: doubled(original(*args, **kwargs))):
        assert_same(*map(seeded_results, models))


def test_every_weight_is_read_only_after_its_gather(on_cpu, our_spec):
    ours, stock = ours_and_stock(our_spec, {})
    overlap = dict.fromkeys(
        ["use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"], True
    )
    wrapped = DistributedDataParallel(
        ours.config, DistributedDataParallelConfig(bucket_size=1, **overlap), ours
    )
    for group in wrapped.bucket_groups:  # a weight is NaN until somebody waits for it
        (bucket,) = group.buckets
        values = bucket.param_data.clone()
        bucket.param_data.fill_(torch.nan)
        group.finish_param_sync = lambda data=bucket.param_data, values=values, **_: data.copy_(values)
    tokens, mask = torch.randint(64, (2, 8)), causal_mask(8)
    with torch.no_grad():
        actual, fused = fusions_in(lambda: wrapped(tokens, None, mask))
    assert relative_error(actual, stock(tokens, None, mask)) < 2e-5
    assert fused == FUSIONS.keys() or not megatron_models.CAN_INSTALL


@pytest.mark.parametrize("setting", ["fine_grained_activation_offloading", "cuda_graph_impl"])
def test_a_layer_that_megatron_takes_apart_runs_its_forward(on_cpu, our_spec, setting):
    config = make_config(**QWEN, offload_modules=[])
    setattr(config, setting, "transformer_engine" if setting == "cuda_graph_impl" else True)
    stock = make_model(stock_spec, make_config(**QWEN)).decoder.layers[0]
    layer, x = make_model(our_spec, config).decoder.layers[0], torch.randn(8, 2, 64)
    (y, _), fused = fusions_in(lambda: layer(x, None))
    is_switched_off = (
        our_spec is megatron_models.engine_spec and setting == "fine_grained_activation_offloading"
    )
    assert ("layer_tail" in fused) == is_switched_off  # by install()
    assert relative_error(y, stock(x, causal_mask(8))[0]) < 2e-5


@needs_install
@pytest.mark.parametrize("fp8", [None, "hybrid"])
def test_an_installed_layer_with_main_gradients_compiles_as_one_graph(on_cpu, fresh_compiler, fp8):
    def main_gradients(is_compiled):
        config = make_config(**QWEN, fp8=fp8, gradient_accumulation_fusion=True, apply_rope_fusion=True)
        gpt = make_model(megatron_models.engine_spec, config)
        wrapped, layer = (
            DistributedDataParallel(config, DistributedDataParallelConfig(), gpt),
            gpt.decoder.layers[0],
        )
        if is_compiled:
            compiled = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
            layer.forward = torch.compiler.set_stance("default")(compiled)
        for _ in range(2):
            megatron_models.forward_and_backward(wrapped)
        return {local_name(name): weight.main_grad for name, weight in gpt.named_parameters()}

    with megatron_models.installed():
        assert_same(main_gradients(True), main_gradients(False))
