"""HybridModel, from `hybrid_spec` and from Megatron's own spec after `install()`."""

import copy
import pickle
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core.models.hybrid.layers.utils")

from megatron.core import dist_checkpointing
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.models.hybrid import hybrid_layer_specs, hybrid_model
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.layers.utils import create_layer_config
from megatron.core.models.mamba import mamba_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net import common as delta_nets
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules, build_module
from megatron.core.transformer.experimental_attention_variant import dsa_layer_specs
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from tests.megatron import models, test_engine
from tests.megatron.hybrids import hybrid_config, make_hybrid, name_in_gpt
from tests.megatron.launcher import TINY, Launch, launch
from tests.megatron.models import (
    MLA,
    MODELS,
    MOE,
    NAMINGS,
    RMS,
    SWIGLU,
    by_expert,
    causal_mask,
    copy_through_files,
    installed,
    make_config,
    make_model,
    needs_install,
    relative_error,
    roughen,
    spec_with_names_of,
    stock_spec,
)
from tests.megatron.test_engine import selective
from tests.megatron.test_fusion import assert_same
from tests.megatron.test_install import Run
from tests.megatron.test_kept_weights import times_quantised
from tests.megatron.test_launcher import first_model
from tests.megatron.test_parallel import ALL_TO_ALL, CP, EP, EXPERTS, FUSIONS, PP, RECOMPUTE, SP, TP, check
from tests.support.cuda_on_cpu import cuda_on_cpu
from turbofan._compat import megatron_hybrid as rows
from turbofan.megatron import (
    Float8RowParallelLinear,
    TurboFloat8LocalSpecProvider,
    TurboMXFP4LocalSpecProvider,
    _mask,
    hybrid_spec,
)

on_cpu, on_device, engine_is_forbidden = models.on_cpu, models.on_device, test_engine.engine_is_forbidden

pytestmark = needs_install

SMALL = {"kv_channels": 16, "num_query_groups": 2}
QWEN = RMS | SWIGLU | SMALL | {"qk_layernorm": True}
STACKED = MOE | SMALL | {"moe_grouped_gemm": True}
FP8 = {"fp8": "e4m3", "fp8_recipe": "tensorwise"}
TOKENS = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(1))


@pytest.fixture(params=NAMINGS)
def naming(request):
    with installed() if request.param == "engine" else nullcontext():
        yield request.param


def make_gpt(spec, settings, device="cpu", dtype=torch.float32, **options):
    config = make_config(dtype, **settings)
    if config.mtp_num_layers:
        options["mtp_block_spec"] = get_gpt_mtp_block_spec(config, spec(config), spec is models.engine_spec)
    return make_model(spec, config, device, **options)


def with_weights_of(gpt, hybrid):
    weights, state = gpt.state_dict(), {}
    for name in hybrid.state_dict():
        stored = name_in_gpt(name)
        if name[-1].isdigit():  # of one expert in a grouped layer
            *path, layer, kind = stored.split(".")
            stored = ".".join([*path, "local_experts", kind[-1], layer, kind[:-1]])
        state[name] = None if name.endswith("_extra_state") else weights[stored]
    hybrid.load_state_dict(state, strict=True)
    return hybrid


def losses_of(model, mask=True):
    device = next(model.parameters()).device
    tokens, positions = TOKENS.to(device), torch.arange(12, device=device).expand(2, -1)
    mask = causal_mask(12, device=device) if mask else None
    MTPLossLoggingHelper.tracker.clear()
    return model(tokens, positions, mask, None, tokens.roll(-1, 1), loss_mask=torch.ones_like(tokens).float())


def results_of(model, rename=lambda name: name):
    """The tokens' losses, the gradients of their sum, and the logits."""
    torch.manual_seed(3)
    losses = losses_of(model)
    losses.sum().backward()
    gradients = {rename(name): weight.grad for name, weight in model.named_parameters()}
    tokens = TOKENS.to(losses.device)
    logits = model(tokens, tokens, causal_mask(12, device=losses.device), loss_mask=torch.ones_like(losses))
    return by_expert(gradients, model.config.num_moe_experts) | {"losses": losses, "logits": logits}


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        pytest.param("*-*-", QWEN, id="qwen"),
        pytest.param("*-*-", MODELS["qk_layernorm"] | SMALL, id="not gated"),
        pytest.param("*-*-", SMALL | {"gated_linear_unit": True, "softmax_type": "learnable"}, id="biases"),
        pytest.param("*-*-", QWEN | {"qk_layernorm": False, "qk_l2_norm": True}, id="l2 norm"),
        pytest.param("*-*-", QWEN | {"hidden_dropout": 0.2}, id="dropout"),
        pytest.param("*-*-", QWEN | RECOMPUTE, id="recomputed"),
        pytest.param("*-*-", QWEN | selective("core_attn", "layernorm", "mlp"), id="parts recomputed"),
        pytest.param("*-*E", MOE | SMALL, id="experts"),
        pytest.param("*-*E/*E", STACKED | {"mtp_num_layers": 1}, id="stacked experts, multi-token"),
        pytest.param("+-+E", MLA | MOE, id="mla"),
    ],
)
def test_it_computes_what_the_stock_gpt_does(on_cpu, naming, pattern, settings):
    stock = roughen(make_gpt(stock_spec, settings))
    ours = with_weights_of(stock, make_hybrid(naming, pattern, settings))
    assert_same(results_of(ours, name_in_gpt), results_of(stock))


def test_in_bf16_it_is_near_the_stock_gpt(on_device, naming):
    settings = STACKED | QWEN | {"kv_channels": 64, "init_method_std": 0.04}
    stock = roughen(make_gpt(stock_spec, settings, on_device))
    ours = with_weights_of(stock, make_hybrid(naming, "*-*E", settings, on_device, torch.bfloat16))
    actual, expected = results_of(ours, name_in_gpt), results_of(stock)
    assert [name for name in expected if not relative_error(actual[name], expected[name]) < 0.08] == []


def local_stack_spec(config):
    """Of Megatron's own modules, from the layers of its local spec."""
    dense, sparse = (layer.submodules for layer in stock_spec(make_config(**SMALL | MOE)).layer_specs)

    def layer(**slots):
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**slots))

    norm, add = dense.input_layernorm, get_bias_dropout_add
    slots = HybridStackSubmodules(
        attention_layer=layer(input_layernorm=norm, self_attention=dense.self_attention, self_attn_bda=add),
        mlp_layer=layer(pre_mlp_layernorm=norm, mlp=dense.mlp, mlp_bda=add),
        moe_layer=layer(pre_mlp_layernorm=norm, mlp=sparse.mlp, mlp_bda=add),
        final_norm=norm,
    )
    return ModuleSpec(HybridStack, submodules=slots)


def test_a_pattern_that_no_gpt_has_matches_megatrons_own_modules(on_cpu, naming, tmp_path):
    pattern, settings = "-**E-*", STACKED | {"window_size": (3, 0), "window_attn_skip_freq": 3}
    with cuda_on_cpu():  # for the stock attention's window
        stock = roughen(make_hybrid(local_stack_spec, pattern, settings))
        expected = results_of(stock)
    ours = copy_through_files(stock, make_hybrid(naming, pattern, settings), tmp_path / "there")
    assert_same(results_of(ours), expected)
    back = copy_through_files(ours, make_hybrid(local_stack_spec, pattern, settings), tmp_path / "back")
    torch.testing.assert_close(list(back.parameters()), list(stock.parameters()), rtol=0, atol=0)


def test_packed_sequences_give_what_each_gives_alone(on_cpu, naming):
    stock = roughen(make_gpt(stock_spec, STACKED))
    ours, offsets = (
        with_weights_of(stock, make_hybrid(naming, "*-*E", STACKED)),
        torch.tensor([0, 5, 12]).int(),
    )
    packing = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=7, max_seqlen_kv=7)
    alone = [stock(part, None, causal_mask(part.shape[1])) for part in TOKENS[:1].split([5, 7], 1)]
    assert relative_error(ours(TOKENS[:1], None, None, packed_seq_params=packing), torch.cat(alone, 1)) < 2e-5


def test_an_fp32_residual_stream_stays_in_fp32(on_cpu, naming):
    settings = QWEN | {"fp32_residual_connection": True, "num_layers": 1}
    exact, x = roughen(make_gpt(stock_spec, QWEN | {"num_layers": 1})), 4096 * torch.randn(8, 2, 64)
    layers = with_weights_of(exact, make_hybrid(naming, "*-", settings, dtype=torch.bfloat16)).decoder.layers
    y = layers[1](layers[0](x, None)[0], None)[0]
    assert y.dtype == torch.float32
    assert relative_error(y - x, exact.decoder.layers[0](x, causal_mask(8))[0] - x) < 0.05


# ---- The same work as a GPT's


def kernels_of(model):
    """How often a step runs each of our kernels, a product, and an add of two residual streams."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as run:
        losses_of(model).sum().backward()
    names = Counter()
    for event in run.events():
        if event.name in ("aten::mm", "aten::addmm"):
            names["product"] += 1
        elif event.name.startswith("aten::add") and event.input_shapes[:2] == [[12, 2, 64]] * 2:
            names["add"] += 1
        elif event.name.startswith("turbofan::_"):
            names[event.name.removeprefix("turbofan::_")] += 1
    del names["linear_chain"], names["quantized_mm"]  # which only call others
    return names


@pytest.mark.parametrize(
    ("pattern", "settings", "more"),
    [
        pytest.param("*-*-", QWEN, {}, id="dense"),
        # The MLP's norm cannot quantise the gradient of the projection, which is in another layer.
        pytest.param(
            "*-*-", QWEN | FP8, {"norm_quantize_bwd": -2, "norm_bwd": 2, "quantize_operand": 2}, id="fp8"
        ),
        # HybridModel itself takes the decoder's output once more.
        pytest.param("*-*-/*-", QWEN | {"mtp_num_layers": 1}, {"add": 1}, id="multi-token"),
        # A norm with no add before it leaves the residual's gradient to autograd.
        pytest.param("*-*E", STACKED, {"add": 1}, id="experts"),
    ],
)
@pytest.mark.parametrize("naming", NAMINGS)
def test_it_runs_a_gpts_kernels(on_cpu, naming, pattern, settings, more):
    with spec_with_names_of(naming) as spec:
        gpt, hybrid = kernels_of(make_gpt(spec, settings)), kernels_of(make_hybrid(naming, pattern, settings))
    assert {name: hybrid[name] - gpt[name] for name in hybrid | gpt if hybrid[name] != gpt[name]} == more
    assert hybrid["megatron_rope"] == pattern.count("*")
    assert hybrid["head_loss"] == (naming == "engine") * (1 + pattern.count("/"))


def test_a_pass_reads_the_mask_once(on_cpu, naming):
    model = make_hybrid(naming, "*-*-/*-", QWEN | RECOMPUTE | {"recompute_num_layers": 1})
    with mock.patch.object(_mask, "_judge", wraps=_mask._judge) as reads:
        losses_of(model).sum().backward()
    assert reads.call_count == 1


@pytest.mark.parametrize("settings", [STACKED | QWEN, QWEN | FP8], ids=["16-bit", "fp8"])
def test_each_layer_compiles_as_one_graph(on_device, fresh_compiler, naming, settings):
    dtype, backend = (torch.float32, "aot_eager") if on_device == "cpu" else (torch.bfloat16, "inductor")
    pattern = "*-" if "fp8" in settings or on_device == "cuda" else "*-E"
    model = make_hybrid(naming, pattern, settings | {"init_method_std": 0.04}, on_device, dtype)
    x, angles = torch.randn(64, 2, 64).to(on_device, dtype).requires_grad_(), model.rotary_pos_emb(64)
    for layer in model.decoder.layers:

        def results(function, layer=layer):
            y, _ = function(x, rotary_pos_emb=angles)
            return [y, *torch.autograd.grad(y, [x, *layer.parameters()], x.detach())]

        with torch.compiler.set_stance("default"):
            actual = results(torch.compile(layer, fullgraph=True, backend=backend))
        allowed = 1e-5 if on_device == "cpu" else 0.15 if "fp8" in settings else 0.03
        assert max(map(relative_error, actual, results(layer))) < allowed


# ---- Low precision


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
@pytest.mark.parametrize(
    "settings",
    [RECOMPUTE | {"recompute_num_layers": 1}, selective("mlp") | {"first_last_layers_bf16": True}],
    ids=["recomputed", "bf16 ends"],
)
def test_fp8_keeps_the_engine_out_and_is_near_stock(on_cpu, engine_is_forbidden, naming, recipe, settings):
    settings = MOE | SMALL | {"mtp_num_layers": 1, "init_method_std": 0.04} | settings
    stock = roughen(make_gpt(stock_spec, settings))

    def spec(config):  # after the config's own checks, some of which want Transformer Engine
        vars(config).update(fp8="hybrid", fp8_recipe=recipe)
        return hybrid_spec(config) if naming == "local" else None

    ours = with_weights_of(stock, make_hybrid(spec, "*-*E/*E", settings))
    actual, expected = results_of(ours, name_in_gpt), results_of(stock)
    errors = [relative_error(actual[name], expected[name]) for name in expected]
    assert 0.01 < max(errors) < 0.4


def quantised_layers(stack):
    return [any(hasattr(module, "recipe") for module in layer.modules()) for layer in stack.layers]


def test_the_first_and_last_layers_stay_in_bf16(on_cpu, naming):
    ends = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 2, "num_layers_at_end_in_bf16": 1}
    model = make_hybrid(with_toy_mixer(naming), "M*-M*-/*-", QWEN | FP8 | ends)
    assert quantised_layers(model.decoder) == [False, False, True, True, True, False]
    assert quantised_layers(model.mtp.layers[0].mtp_model_layer) == [True, True]


@pytest.mark.parametrize(
    "provider", [TurboFloat8LocalSpecProvider("blockwise"), TurboMXFP4LocalSpecProvider()]
)
def test_a_providers_weights_are_kept_through_a_step(on_cpu, provider):
    model = make_hybrid(partial(hybrid_spec, provider=provider), "*-", QWEN | {"kv_channels": 32})
    model.set_is_first_microbatch()
    shape = model.decoder.layers[0].self_attention.linear_proj.weight.shape
    assert times_quantised(shape, lambda: [losses_of(model).sum().backward() for _ in range(2)]) == 1


def test_each_layer_may_have_a_config_of_its_own(on_cpu, naming):
    plain = hybrid_config("**", QWEN | {"qk_layernorm": False})
    layers = [create_layer_config(plain, "*"), create_layer_config(hybrid_config("**", QWEN | FP8), "*")]
    build = partial(
        make_hybrid, naming, "**", QWEN, hybrid_layer_pattern=None, hybrid_layer_config_list=layers
    )
    if naming == "local":
        with pytest.raises(
            NotImplementedError, match=r"qk_layernorm=True does not support qk_layernorm=False"
        ):
            build()
        return
    first, second = (layer.self_attention for layer in build().decoder.layers)
    assert [isinstance(part.linear_proj, Float8RowParallelLinear) for part in (first, second)] == [
        False,
        True,
    ]
    assert [part.q_layernorm is None for part in (first, second)] == [True, False]


# ---- Other kinds of layer


class ToyMixer(MegatronModule):
    """Megatron's mixer needs a package that runs only on a GPU. This one has its two slots."""

    def __init__(self, config, submodules, d_model, **_):
        super().__init__(config)
        options = {"config": config, "init_method": config.init_method, "bias": False}
        self.in_proj = build_module(submodules.in_proj, d_model, 32, gather_output=False, **options)
        self.out_proj = build_module(
            submodules.out_proj, 32, d_model, input_is_parallel=True, skip_bias_add=True, **options
        )

    def forward(self, x, **_):
        return self.out_proj(self.in_proj(x)[0].cumsum(0).tanh())


def with_toy_mixer(naming, provider=None):
    def edited(layer):
        slots = replace(layer.submodules, mixer=replace(layer.submodules.mixer, module=ToyMixer))
        params = {name: edited(value) if name == "in_bf16" else value for name, value in layer.params.items()}
        return replace(layer, submodules=slots, params=params)

    def spec(config):
        stack = hybrid_spec(config, provider) if naming == "local" else hybrid_layer_specs.hybrid_stack_spec
        mamba = edited(stack.submodules.mamba_layer)
        return replace(stack, submodules=replace(stack.submodules, mamba_layer=mamba))

    return spec


def test_a_mamba_layer_gets_our_linear_layers_and_norm(on_cpu, naming):
    stock = roughen(make_hybrid(with_toy_mixer("local", LocalSpecProvider()), "M-M*", QWEN))
    ours = make_hybrid(with_toy_mixer(naming), "M-M*", QWEN)
    ours.load_state_dict(stock.state_dict(), strict=True)
    assert all(
        type(part).__module__.startswith("turbofan.") for part in ours.decoder.layers[0].mixer.children()
    )
    actual = results_of(ours, lambda name: name.replace("mixer.in_proj.layer_norm_", "norm."))
    assert_same(actual, results_of(stock))


def test_a_gated_delta_net_gets_our_linear_layers_and_norms(on_cpu, monkeypatch, tmp_path, naming):
    monkeypatch.setattr(delta_nets, "HAVE_FLA", True)  # whose kernels deterministic_mode does without
    settings = QWEN | {"deterministic_mode": True, "gdn_kernel_backend": "torch", "is_hybrid_model": True}
    settings |= {
        "experimental_attention_variant": "gdn",
        "linear_attention_freq": 1,
        "linear_conv_kernel_dim": 4,
    }
    settings |= {f"linear_{side}_head_dim": 16 for side in ("key", "value")}
    settings |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    stock = roughen(make_hybrid(partial(hybrid_spec, provider=LocalSpecProvider()), "G-G", settings))
    ours = copy_through_files(stock, make_hybrid(naming, "G-G", settings), tmp_path)
    net = ours.decoder.layers[0].self_attention
    assert all(
        type(part).__module__.startswith("turbofan.") for part in (net.in_proj, net.out_norm, net.out_proj)
    )
    actual = results_of(
        ours, lambda name: name.replace("self_attention.in_proj.layer_norm_", "input_layernorm.")
    )
    expected = results_of(stock)
    assert [name for name in expected if not relative_error(actual[name], expected[name]) < 1e-4] == []


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(hybrid_model, "LanguageModelEmbedding", lambda **_: pytest.fail("made weights"))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*K|D-", r"'K' \(Kimi delta attention\), 'D' \(DeepSeek sparse attention\).*kda_layer, dsa_layer"),
        ("*-/C", r"'C' \(compressed sparse attention\)"),
    ],
)
def test_other_kinds_are_refused_by_name_before_any_weights(on_cpu, no_weights, naming, pattern, message):
    with pytest.raises(NotImplementedError, match=message):
        make_hybrid(naming, pattern, QWEN)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (dsa_layer_specs.dsa_stack_spec, r"'\*' \(attention\) with this HybridModel's spec"),
        (hybrid_layer_specs.hybrid_inference_stack_spec, "InferenceColumnParallelLinear"),
    ],
    ids=["sparse", "inference"],
)
def test_megatrons_other_specs_are_refused(on_cpu, no_weights, spec, message):
    with installed(), pytest.raises(NotImplementedError, match=message):
        make_hybrid(lambda _: spec, "*-", QWEN)


def test_it_names_its_floor(monkeypatch):
    monkeypatch.setattr(rows.HYBRID_PATTERN, "applies", False)
    with pytest.raises(RuntimeError, match=r"HybridModel of megatron-core 0\.21 or later.*gpt_spec"):
        hybrid_spec(make_config())


# ---- Names and checkpoints


def test_every_name_of_megatrons_spec_builds_ours_and_stays_as_it_was(on_cpu):
    stock = hybrid_layer_specs.hybrid_stack_spec
    before = repr(stock)
    with installed():
        default = make_hybrid("engine", "*-E", STACKED)
        for spec in (
            stock,
            mamba_layer_specs.mamba_stack_spec,
            hybrid_layer_specs.gated_delta_product_stack_spec,
        ):
            named = make_hybrid(lambda _, spec=spec: spec, "*-E", STACKED)
            assert list(map(type, named.modules())) == list(map(type, default.modules()))
    assert repr(stock) == before
    names = [name for name in default.decoder.state_dict() if not name.endswith("_extra_state")]
    assert [name.removeprefix("layers.") for name in names] == [
        "0.self_attention.linear_proj.weight",
        *(f"0.self_attention.linear_qkv.{name}" for name in ("layer_norm_weight", "weight")),
        *(
            f"1.mlp.{name}"
            for name in ("linear_fc1.layer_norm_weight", "linear_fc1.weight", "linear_fc2.weight")
        ),
        *("2.pre_mlp_layernorm.weight", "2.mlp.router.weight"),
        *(f"2.mlp.experts.linear_fc{layer}.weight{expert}" for layer in (1, 2) for expert in (0, 1)),
        *(f"2.mlp.shared_experts.linear_fc{layer}.weight" for layer in (1, 2)),
        "final_norm.weight",
    ]


def test_a_spec_can_be_copied_and_pickled():
    spec = hybrid_spec(make_config(**STACKED))
    assert repr(pickle.loads(pickle.dumps(spec))) == repr(copy.deepcopy(spec)) == repr(spec)


def weights_keys(folder):
    return set(dist_checkpointing.load_tensors_metadata(str(folder)))


@pytest.mark.parametrize(
    ("pattern", "settings"), [("M*-E/*E", STACKED | QWEN), ("+-", MLA)], ids=["all", "mla"]
)
def test_either_naming_loads_the_others_weights_and_saves_the_same_keys(on_cpu, tmp_path, pattern, settings):
    with installed():
        settings = settings | {"transformer_impl": "transformer_engine"}
        build = {
            name: partial(make_hybrid, with_toy_mixer(name), pattern, settings)
            for name in ("local", "engine")
        }
        first = roughen(build["local"]())
        for route, copy_weights in {
            "state dict": lambda source, target, _: target.load_state_dict(source.state_dict(), strict=True),
            "files": copy_through_files,
        }.items():
            second, third = build["engine"](), build["local"]()
            copy_weights(first, second, tmp_path / route / "there")
            copy_weights(second, third, tmp_path / route / "back")
            torch.testing.assert_close(list(third.parameters()), list(first.parameters()), rtol=0, atol=0)
        torch.testing.assert_close(losses_of(second), losses_of(first))
    assert weights_keys(tmp_path / "files" / "there") == weights_keys(tmp_path / "files" / "back")


def test_optimizer_state_resumes_in_its_own_order_only(on_cpu, tmp_path):
    def run(naming, stacked=True):
        return Run(make_hybrid(naming, "*-E", STACKED | {"moe_grouped_gemm": stacked}, dtype=torch.bfloat16))

    def moments(run):
        return by_expert(run.moments(), 2)

    with installed(), cuda_on_cpu():
        for writer, other in (("engine", "local"), ("local", "engine")):
            (folder := tmp_path / writer).mkdir()
            expected = moments(run(writer).step_and_save(folder))
            reader = run(writer, stacked=writer == "engine")
            torch.testing.assert_close(moments(reader.load(folder)), expected, rtol=0, atol=0)
            with pytest.raises(NotImplementedError, match="positions"):
                run(other).load(folder)


# ---- Over ranks

LLAMA = RMS | SWIGLU | SMALL | {"qk_layernorm": True, "init_method_std": 0.04}
ROUTED = EXPERTS | LLAMA | {"moe_router_topk": 4}  # to every expert, whatever the rounding


@pytest.mark.parametrize(
    ("naming", "pattern", "settings", "sizes", "only_split"),
    [
        pytest.param("local", "*-*-", LLAMA | {"add_bias_linear": True}, TP, {}, id="tensor"),
        pytest.param("engine", "*-*-", LLAMA, TP, SP | RECOMPUTE | FUSIONS, id="sequence"),
        pytest.param("engine", "*-*-", LLAMA, CP, FUSIONS, id="context"),
        pytest.param("engine", "*E*E", ROUTED, EP, ALL_TO_ALL | FUSIONS, id="expert"),
        pytest.param("local", "*-*|-", LLAMA, PP, {}, id="pipeline"),
    ],
)
def test_split_model_matches_the_stock_gpt(ranks, device, naming, pattern, settings, sizes, only_split):
    options = {"naming": naming, "pattern": pattern, "device": device, "has_labels": naming == "engine"}
    check(ranks, 2, settings, sizes, only_split, **options)


# ---- Under the launcher


@pytest.mark.programs
def test_the_launcher_trains_saves_and_resumes_it(device, tmp_path):
    flags = f"""{TINY} --hybrid-layer-pattern '*-|*E/*E' --pipeline-model-parallel-size 2 --num-experts 4
        --moe-ffn-hidden-size 128 --qk-layernorm --fp8-format hybrid --fp8-recipe tensorwise
        --untie-embeddings-and-output-weights --cross-entropy-loss-fusion --save-interval 2"""
    named = "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
    first, resumed = launch(
        Launch(f"{flags} --save {tmp_path}", 2, device, probe=first_model),
        Launch(f"{flags} {named} --load {tmp_path} --ckpt-step 2", 2, device),
    )
    classes = {kind for probe in first.probes for kind in probe["classes"].values()}
    assert {"HybridModel", "FusedResidualLayer", "Float8NormLinear", "StackedExperts"} <= classes
    assert first.losses[4] < first.losses[1]
    later = {step: first.losses[step] for step in (3, 4)}
    assert resumed.losses == pytest.approx(later, rel=0 if device == "cpu" else 0.02)


@pytest.mark.programs
def test_the_launcher_refuses_other_kinds_among_its_other_flags():
    (run,) = launch(Launch(f"{TINY} --hybrid-layer-pattern 'K-D-' --qk-clip"), check=False)
    assert run.failed
    assert all(
        name in run.log for name in ("Kimi delta attention", "DeepSeek sparse attention", "--qk-clip:")
    )
