"""turbofan.megatron against the real Megatron Core and its stock local modules."""

import os
import subprocess
import sys
from contextlib import nullcontext
from importlib.metadata import version

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import get_num_layers_to_build

import megatron_models
from megatron_models import (
    SEQUENCE,
    causal_mask,
    forward_and_backward,
    is_gain,
    logits_and_gradients,
    make_config,
    make_model,
    megatron_running,
    roughen,
    stock_spec,
)
from turbofan.megatron import (
    TurboLocalAttention,
    TurboLocalSpecProvider,
    TurboNorm,
    _mask,
    _spec,
    allow_cpu,
    gpt_spec,
)

RMS = {"normalization": "RMSNorm"}
SWIGLU = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "add_bias_linear": False}
# Every token goes to every expert, so that rounding cannot change the routing.
MOE = (
    RMS
    | SWIGLU
    | {
        "num_moe_experts": 2,
        "moe_router_topk": 2,
        "moe_layer_freq": [0, 1],
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "allgather",
        "moe_shared_expert_intermediate_size": 64,
    }
)
MLA = (
    RMS
    | SWIGLU
    | {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_head_dim": 48,
        "qk_pos_emb_head_dim": 16,
        "v_head_dim": 64,
        "rope_type": "rope",
    }
)
MODELS = {
    "layernorm": {},
    "rmsnorm": RMS | SWIGLU,
    "gqa": RMS | {"num_query_groups": 2, "kv_channels": 128},
    "qk_layernorm": {"qk_layernorm": True},
    "qk_rmsnorm": RMS | {"qk_layernorm": True, "num_query_groups": 1},
    "zero_centered_layernorm": {"layernorm_zero_centered_gamma": True},
    "zero_centered_rmsnorm": RMS | {"layernorm_zero_centered_gamma": True, "qk_layernorm": True},
    "scaled": {"softmax_scale": 0.05, "apply_query_key_layer_scaling": True, "layernorm_epsilon": 1e-2},
    "full_recompute": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
    "selective_recompute": {"recompute_granularity": "selective"},
    "moe": MOE,
    "mla": MLA,
}


@pytest.fixture(autouse=True)
def skip_models_that_megatron_cannot_run(request):
    model = request.node.callspec.params.get("model") if hasattr(request.node, "callspec") else None
    if model in ("moe", "mla") and version("megatron-core").startswith("0.16."):
        pytest.skip("megatron-core 0.16 needs Transformer Engine for MoE and MLA")
    if model == "mla" and _spec._MLA_NEEDS_TRANSFORMER_ENGINE:
        pytest.skip("this megatron-core needs Transformer Engine for MLA")


@pytest.fixture
def on_device(device):
    with megatron_running(device):
        yield device


@pytest.fixture
def on_cpu():
    with megatron_running("cpu"):
        yield


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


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


# Whole models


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


@pytest.mark.parametrize("model", ["qk_layernorm", "rmsnorm", "moe", "mla"])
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
    folder = tmp_path_factory.mktemp("tensor_parallel")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, megatron_models.__file__, str(rank), folder], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_tensor_parallel_ranks_hold_the_unsplit_gradients(tensor_parallel_results, sequence_parallel):
    for results in tensor_parallel_results:
        assert "decoder.final_layernorm.weight" in results[sequence_parallel]
        for name, (actual, expected) in results[sequence_parallel].items():
            assert relative_error(actual, expected) < 2e-5, name


# The provider, the spec and the norms


def test_provider_works_alone():
    provider, config = TurboLocalSpecProvider(), make_config(**RMS)
    assert isinstance(provider, LocalSpecProvider)
    assert provider.core_attention() is TurboLocalAttention
    assert provider.column_parallel_linear() is LocalSpecProvider().column_parallel_linear()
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


# Attention alone


def make_attention(config=None, mask_type=AttnMaskType.causal, **arguments):
    arguments = {"layer_number": 1, "attention_type": "self"} | arguments
    return TurboLocalAttention(config=config or make_config(), attn_mask_type=mask_type, **arguments)


def attend(mask, mask_type=AttnMaskType.causal, *, sq=4, device="cpu", attention=None):
    """With equal scores, each query gets the mean of the values that it sees, out of [1, 3, 5, 7]."""
    value = (
        torch.tensor([1, 3, 5, 7], dtype=torch.bfloat16, device=device).view(4, 1, 1, 1).repeat(1, 2, 1, 64)
    )
    query = value.new_zeros(sq, 2, 2, 64)
    # The type that it is built with is wrong on purpose: the call's must win.
    attention = attention or make_attention(mask_type=AttnMaskType.arbitrary)
    out = attention(query, torch.zeros_like(value), value, mask, attn_mask_type=mask_type)
    assert out.shape == (sq, 2, 128)
    return out[:, 0, 0].float().round(decimals=1).tolist()


CAUSAL, FULL = [1, 2, 3, 4], [4, 4, 4, 4]


def document_mask(device="cpu"):
    """Two documents of two tokens."""
    mask = causal_mask(4, device=device)
    mask[..., 2:, :2] = True
    return mask


@pytest.mark.parametrize("mask_type", AttnMaskType)
def test_mask_type_and_tensor_hide_their_union(device, mask_type):
    by_type = CAUSAL if "causal" in mask_type.name else FULL
    no_padding = torch.zeros(2, 1, 1, 4, dtype=torch.bool, device=device)
    assert attend(None, mask_type, device=device) == by_type
    assert attend(no_padding, mask_type, device=device) == by_type
    assert attend(causal_mask(4, device=device).expand(2, 1, 4, 4), mask_type, device=device) == CAUSAL


def test_cached_keys_align_bottom_right(device):
    assert attend(None, AttnMaskType.causal_bottom_right, sq=2, device=device) == [3, 4]
    assert attend(causal_mask(2, 4, device), AttnMaskType.no_mask, sq=2, device=device) == [3, 4]
    assert attend(None, AttnMaskType.causal, sq=1, device=device) == [4]


def test_mask_type_defaults_to_the_constructors():
    assert attend(None, None, attention=make_attention(mask_type=AttnMaskType.causal)) == CAUSAL
    assert attend(None, None, attention=make_attention(mask_type=AttnMaskType.no_mask)) == FULL


def test_value_heads_may_be_narrower_than_key_heads():
    query, value = torch.zeros(4, 1, 2, 48), torch.arange(1.0, 8, 2).view(4, 1, 1, 1).expand(4, 1, 2, 32)
    out = make_attention(k_channels=48, v_channels=32)(query, query, value, None)
    torch.testing.assert_close(out, torch.arange(1.0, 5).view(4, 1, 1).expand(4, 1, 64))


def test_gpt_datasets_mask_works_unless_it_separates_documents():
    def dataset_mask(reset_attention_mask):
        tokens, end_of_document = torch.tensor([5, 0, 6, 7]), 0
        masks = _get_ltor_masks_and_position_ids(
            tokens, end_of_document, False, reset_attention_mask, False, True
        )
        return masks[0][None]

    assert attend(dataset_mask(False)) == CAUSAL
    with pytest.raises(NotImplementedError, match="reset_attention_mask=False"):
        attend(dataset_mask(True))


@pytest.fixture
def mask_reads(monkeypatch):
    """Grows by one entry each time that a mask's contents are looked at."""
    reads, compare = [], _mask._compare
    monkeypatch.setattr(_mask, "_compare", lambda *arguments: reads.append(None) or compare(*arguments))
    return reads


@pytest.mark.parametrize("model", ["layernorm", "full_recompute", "selective_recompute"])
def test_mask_is_read_once_for_all_layers_and_steps(on_cpu, mask_reads, model):
    gpt = make_model(gpt_spec, make_config(**MODELS[model]))
    tokens, mask = torch.zeros(1, SEQUENCE, dtype=torch.long), causal_mask(SEQUENCE)
    for _ in range(2):
        gpt(tokens, torch.arange(SEQUENCE)[None], mask).sum().backward()
    assert len(mask_reads) == 1


def test_mask_edited_in_place_is_read_again(device):
    mask = causal_mask(4, device=device)
    assert attend(mask, AttnMaskType.arbitrary, device=device) == CAUSAL
    mask[0].zero_()
    assert attend(mask, AttnMaskType.arbitrary, device=device) == FULL
    mask.copy_(document_mask(device))
    with pytest.raises(NotImplementedError, match="attention_mask"):
        attend(mask, device=device)


def test_verdict_is_not_shared_by_views_or_by_a_reused_address():
    both = torch.cat([causal_mask(4), document_mask()])
    assert attend(both[:1]) == CAUSAL
    with pytest.raises(NotImplementedError, match="attention_mask"):
        attend(both[1:])

    memory = causal_mask(4).numpy()
    assert attend(torch.from_numpy(memory)) == CAUSAL
    memory[:] = document_mask().numpy()
    with pytest.raises(NotImplementedError, match="attention_mask"):
        attend(torch.from_numpy(memory))


@torch.inference_mode()
def test_inference_mask_has_no_version_but_edits_are_caught():
    mask = causal_mask(4)
    assert attend(mask, AttnMaskType.arbitrary) == attend(mask, AttnMaskType.arbitrary) == CAUSAL
    mask.copy_(document_mask())
    with pytest.raises(RuntimeError, match="attention_mask has changed"):
        attend(mask)
    with pytest.raises(NotImplementedError, match="attention_mask"):
        attend(document_mask())


def random_qkv(device, sequence=33):
    return [torch.randn(sequence, 2, 2, 64, dtype=torch.bfloat16, device=device) for _ in range(3)]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_known_mask_costs_no_host_sync(mode):
    with mode():
        attention, qkv, mask = make_attention(), random_qkv("cuda"), causal_mask(33, device="cuda")
        expected = attention(*qkv, mask)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = attention(*qkv, mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)


@pytest.mark.gpu
def test_cuda_graph_captures_a_mask_never_seen_before():
    attention, qkv, mask = make_attention(), random_qkv("cuda"), causal_mask(33, device="cuda")
    attention(*qkv, None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(*qkv, mask)
    qkv[2].normal_()
    graph.replay()
    assert torch.equal(out, attention(*qkv, None))


def test_compiles_as_one_graph_that_still_checks_the_mask(device, fresh_compiler):
    attention, norm = make_attention(), TurboNorm(make_config(**RMS), 64).to(device)

    def layer(query, key, value, mask, mask_type=AttnMaskType.causal):
        return attention(norm(query), key, value, mask, attn_mask_type=mask_type)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for sequence in (33, 4):
        qkv = [tensor.requires_grad_() for tensor in random_qkv(device, sequence)]
        results = []
        for function in (compiled, layer):
            out = function(*qkv, causal_mask(sequence, device=device))
            results.append((out, *torch.autograd.grad(out, qkv, qkv[2].detach().flatten(2))))
        for actual, expected in zip(*results, strict=True):
            assert relative_error(actual, expected) < 1e-2

    with pytest.raises(NotImplementedError, match="document boundaries"):
        compiled(*qkv, document_mask(device))
    with pytest.raises(NotImplementedError, match="needs attn_mask_type"):
        compiled(*qkv, causal_mask(4, device=device), AttnMaskType.arbitrary)


# Refusals


def config_with(setting, value):
    """Sets it after the config's own validation, which for some settings wants Transformer Engine."""
    config = make_config()
    setattr(config, setting, value)
    return config


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("attention_dropout", 0.1),
        ("window_size", (3, 0)),
        ("softmax_type", "off-by-one"),
        ("softmax_type", "learnable"),
        ("attn_logit_softcapping", 30.0),
        ("qk_clip", True),
        ("log_max_attention_logit", True),
        ("context_parallel_size", 2),
        ("dynamic_context_parallel", True),
        ("hybrid_context_parallel", True),
        ("fp8", "hybrid"),
        ("fp4", "e2m1"),
        ("fp8_dot_product_attention", True),
        ("fp8_multi_head_attention", True),
        ("batch_invariant_mode", True),
    ],
)
def test_attention_refuses_setting_when_built(setting, value):
    with pytest.raises(NotImplementedError, match=f"support {setting}=.*; set {setting}="):
        make_attention(config_with(setting, value))


def test_attention_refuses_a_context_parallel_group_that_the_config_does_not_mention():
    groups = ProcessGroupCollection(cp=torch.distributed.ProcessGroup(0, 2))  # rank 0 of 2, with no transport
    with pytest.raises(NotImplementedError, match="context_parallel_size=1"):
        make_attention(pg_collection=groups)


def test_dropout_argument_overrides_the_config():
    assert (
        attend(None, attention=make_attention(make_config(attention_dropout=0.1), attention_dropout=0.0))
        == CAUSAL
    )
    with pytest.raises(NotImplementedError, match="attention_dropout"):
        make_attention(attention_dropout=0.2)


def test_window_is_refused_only_in_layers_that_have_it():
    config = make_config(window_size=(1, 0), window_attn_skip_freq=2)
    assert attend(None, attention=make_attention(config, layer_number=2)) == CAUSAL
    with pytest.raises(NotImplementedError, match="window_size"):
        make_attention(config, layer_number=1)


def test_deterministic_mode_runs_on_the_cpu_and_is_refused_on_a_gpu(device):
    attention = make_attention(config_with("deterministic_mode", True))
    refusal = pytest.raises(NotImplementedError, match="deterministic_mode")
    with refusal if device == "cuda" else nullcontext():
        assert attend(None, device=device, attention=attention) == CAUSAL


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"attention_bias": torch.zeros(1, 2, 4, 4)}, NotImplementedError, "attention_bias"),
        ({"packed_seq_params": PackedSeqParams(qkv_format="thd")}, NotImplementedError, "packed_seq_params"),
        ({"query": torch.zeros(2, 2, 2, 64)}, NotImplementedError, "causal_bottom_right"),
        ({"query": torch.zeros(4, 2, 64)}, ValueError, "dimensions"),
        ({"attention_mask": document_mask()}, NotImplementedError, "document boundaries"),
        ({"attention_mask": ~causal_mask(4)}, NotImplementedError, "attention_mask"),
        ({"attention_mask": torch.arange(8).view(2, 1, 1, 4) == 7}, NotImplementedError, "padding"),
        ({"attention_mask": torch.cat([causal_mask(4), document_mask()])}, NotImplementedError, "pattern"),
        ({"attention_mask": causal_mask(4).float()}, TypeError, "torch.float32"),
        ({"attention_mask": (causal_mask(4), causal_mask(4))}, TypeError, "tuple"),
        ({"attention_mask": causal_mask(5)}, ValueError, "broadcast"),
    ],
)
def test_attention_refuses_call(arguments, error, message):
    plain = dict.fromkeys(["query", "key", "value"], torch.zeros(4, 2, 2, 64)) | {"attention_mask": None}
    with pytest.raises(error, match=message):
        make_attention()(**plain | arguments)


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


def test_spec_refuses_a_provider_that_fuses_norms_into_linears():
    class Fused(TurboLocalSpecProvider):
        def fuse_layernorm_and_linear(self):
            return True

    with pytest.raises(NotImplementedError, match="provider='Fused'"):
        gpt_spec(make_config(), Fused())


@pytest.mark.skipif(not _spec._MLA_NEEDS_TRANSFORMER_ENGINE, reason="this Megatron's MLA layer runs")
def test_spec_refuses_mla_where_the_stock_model_fails_too(on_cpu):
    config = make_config(**MLA)
    with pytest.raises(TypeError, match="isinstance"):
        forward_and_backward(make_model(stock_spec, config))
    with pytest.raises(NotImplementedError, match=r"multi_latent_attention=True.*Transformer Engine"):
        gpt_spec(config)
