"""Models with experts on one rank, against the stock spec."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("megatron.core")

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from tests.megatron import models as megatron_models
from tests.megatron.models import (
    VOCABULARY,
    causal_mask,
    copy_through_files,
    engine_spec,
    installed,
    make_config,
    make_model,
    roughen,
    spec_with_names_of,
    stock_spec,
)
from tests.megatron.moe import (
    EXPERTS,
    SHARED,
    HostReads,
    assert_near,
    both_passes,
    gradients_as_in,
    gradients_of,
    load_from,
    make_layer,
    megatrons_dispatches,
    needs_own_layer,
    tokens_and_gradient,
)
from tests.megatron.test_engine import selective
from turbofan.megatron import TurboFloat8LocalSpecProvider, TurboMXFP4LocalSpecProvider, gpt_spec

on_cpu, on_device, our_spec = megatron_models.on_cpu, megatron_models.on_device, megatron_models.our_spec

pytestmark = needs_own_layer

LOSSES = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}
DEEPSEEK = SHARED | {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_topk": 4,
    "moe_router_topk_scaling_factor": 2.5,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.1,
}
GPT_OSS = {
    "add_bias_linear": True,
    "activation_func": quick_gelu,
    "activation_func_clamp_value": 0.7,
    "glu_linear_offset": 1.0,
}
CAPACITY = {"moe_expert_capacity_factor": 0.75}
FUSIONS = {"gradient_accumulation_fusion": True, "moe_permute_fusion": True, "moe_router_fusion": True}
LENGTH = 16


@pytest.fixture(autouse=True)
def fresh_tracker():
    """It has the first model's number of layers."""
    from megatron.core.transformer.moe import moe_logging

    yield
    moe_logging.destroy_moe_metrics_tracker()


def make_gpt(make_spec, device, **settings):
    config = make_config(**EXPERTS | settings)
    later = get_gpt_mtp_block_spec(config, make_spec(config), False) if config.mtp_num_layers else None
    model = make_model(make_spec, config, device, mtp_block_spec=later)
    for name, bias in model.named_buffers():
        if name.endswith("expert_bias"):
            bias.copy_(torch.linspace(-0.2, 0.2, len(bias)))
    return model


def losses_of(model, device, is_padded=False):
    """After two microbatches, so that gradients have to add up."""
    rows = torch.randint(VOCABULARY, (2, 2, LENGTH + 1), generator=torch.Generator().manual_seed(1)).to(
        device
    )
    positions, losses = torch.arange(LENGTH, device=device).expand(2, -1), []
    padding = positions >= torch.tensor([[11], [LENGTH]], device=device) if is_padded else None
    for batch in rows:
        inputs = batch[:, :-1], positions, causal_mask(LENGTH, device=device)
        losses.append(model(*inputs, labels=batch[:, 1:], padding_mask=padding))
        losses[-1].mean().backward()
    return {"losses": torch.cat(losses).detach()}


def check_model(device, naming, settings, only_ours, *, is_fused=True, is_padded=False):
    stock = roughen(make_gpt(stock_spec, device, **settings))
    expected = losses_of(stock, device, is_padded) | gradients_of(stock)
    with spec_with_names_of(naming) as spec, megatrons_dispatches() as dispatches:
        only_ours = only_ours | (FUSIONS if naming == "engine" else {})
        ours = load_from(stock, make_gpt(spec, device, **settings | only_ours))
        wrapped = DistributedDataParallel(ours.config, DistributedDataParallelConfig(), ours)
        with wrapped.no_sync():
            losses = losses_of(wrapped, device, is_padded)
    assert dispatches.called != is_fused
    assert_near(losses | gradients_as_in(stock, ours), expected, 1e-4)


@pytest.mark.parametrize("naming", ["local", "engine"])
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(LOSSES, id="softmax"),
        pytest.param(
            LOSSES | {"moe_grouped_gemm": False, "moe_token_dispatcher_type": "allgather"}, id="lists"
        ),
        pytest.param(DEEPSEEK, id="sigmoid, groups, bias, shared"),
        pytest.param(GPT_OSS, id="biases, clamped"),
        pytest.param({"gated_linear_unit": False, "activation_func": F.gelu}, id="not gated"),
        pytest.param(
            {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_apply_probs_on_input": True},
            id="weights on the input",
        ),
    ],
)
def test_losses_and_main_gradients_match_stock(on_device, naming, settings):
    check_model(on_device, naming, settings, {})


@pytest.mark.parametrize(
    "only_ours",
    [
        pytest.param({}, id="plain"),
        pytest.param({"moe_shared_expert_overlap": True}, id="overlap"),
        pytest.param(selective("moe", "layernorm"), id="moe"),
        pytest.param(selective("moe_act", "shared_experts"), id="moe_act, shared_experts"),
        pytest.param(
            {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
            id="full",
        ),
    ],
)
def test_recompute_and_overlap_change_nothing_under_a_padding_mask(on_device, only_ours):
    check_model(on_device, "engine", SHARED | LOSSES, only_ours, is_padded=True)


def test_multi_token_prediction_matches_stock(on_cpu):
    check_model("cpu", "local", LOSSES | {"mtp_num_layers": 1}, {})


@pytest.mark.parametrize("naming", ["local", "engine"])
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(CAPACITY, id="capacity"),
        pytest.param(CAPACITY | {"moe_pad_expert_input_to_capacity": True}, id="padded to capacity"),
        pytest.param(CAPACITY | {"moe_token_dispatcher_type": "allgather"}, id="capacity, all-gather"),
        pytest.param({"moe_router_load_balancing_type": "sinkhorn"}, id="sinkhorn"),
        pytest.param({"moe_router_dtype": "fp64"}, id="fp64"),
    ],
)
def test_routing_that_is_not_ours_takes_megatrons_steps(on_device, naming, settings):
    check_model(on_device, naming, settings, {}, is_fused=False)


def test_a_pack_gives_what_its_sequences_give_alone(on_cpu, our_spec):
    stock = make_gpt(stock_spec, "cpu")
    ours = load_from(stock, make_gpt(our_spec, "cpu"))
    tokens, offsets = torch.randint(VOCABULARY, (1, 12)), torch.tensor([0, 6, 12], dtype=torch.int32)
    expected = stock(tokens.view(2, 6), None, causal_mask(6)).view(1, 12, -1)
    for tokens_per_sample, shape in ((None, (12, 1, 64)), (6, (6, 2, 64))):
        pack = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=6, max_seqlen_kv=6)
        pack.tokens_per_sample, seen = tokens_per_sample, mock.Mock(return_value=None)
        with ours.decoder.layers[0].mlp.register_forward_pre_hook(seen, with_kwargs=True):
            assert_near({"logits": ours(tokens, None, None, packed_seq_params=pack)}, {"logits": expected})
        _, (x,), options = seen.call_args.args
        assert x.shape == shape
        assert options["packed_seq_params"] is pack


# ---- The layer alone, whose input is the same in every precision, and so its routing


def check_layer(ours, stock, device, allowed=2e-5, function=None):
    x, dy = tokens_and_gradient(device)
    expected = both_passes(stock, x, dy) | gradients_of(stock)
    actual = both_passes(load_from(stock, ours), x, dy, function) | gradients_as_in(stock, ours)
    assert_near(actual, expected, allowed)
    return actual, expected


@pytest.mark.parametrize(
    ("settings", "provider", "is_fused"),
    [
        pytest.param(
            {"fp8": "e4m3", "fp8_recipe": "blockwise"} | selective("moe"), None, True, id="blockwise"
        ),
        pytest.param(
            {"fp8": "hybrid", "fp8_recipe": "tensorwise"} | selective("moe_act"), None, True, id="tensorwise"
        ),
        pytest.param({}, TurboFloat8LocalSpecProvider("rowwise"), True, id="rowwise, by the provider"),
        pytest.param({"fp8": "e4m3", "moe_router_padding_for_quantization": True}, None, False, id="delayed"),
        pytest.param({}, TurboMXFP4LocalSpecProvider(), False, id="mxfp4"),
    ],
)
def test_low_precision_is_near_stock(on_device, settings, provider, is_fused):
    stock = make_layer(stock_spec, on_device, **SHARED)
    with installed(), megatrons_dispatches() as dispatches:
        config = make_config(torch.bfloat16, **EXPERTS | SHARED | FUSIONS | settings)
        spec = partial(gpt_spec, provider=provider) if provider else engine_spec
        ours = make_model(spec, config, on_device).decoder.layers[0].mlp
        allowed = 0.5 if isinstance(provider, TurboMXFP4LocalSpecProvider) else 0.2
        actual, expected = check_layer(ours, stock, on_device, allowed)
    assert (mock.call(ours) in dispatches.mock_calls) != is_fused
    name = "experts.local_experts.0.linear_fc1.weight"
    assert megatron_models.relative_error(actual[name], expected[name]) > 0.02, "it is not quantised"


def test_first_and_last_layers_keep_their_experts_in_bf16(on_cpu):
    x = tokens_and_gradient("cpu")[0].bfloat16()
    with installed():
        settings = EXPERTS | {"num_layers": 3}
        fp8 = {"fp8": "e4m3", "fp8_recipe": "blockwise", "first_last_layers_bf16": True}
        plain = make_model(gpt_spec, make_config(torch.bfloat16, **settings)).decoder.layers
        for spec in (gpt_spec, engine_spec):
            mixed = make_model(spec, make_config(torch.bfloat16, **settings | fp8)).decoder.layers
            alike = [torch.equal(a.mlp(x)[0], b.mlp(x)[0]) for a, b in zip(mixed, plain, strict=True)]
            assert alike == [True, False, True]


def test_latent_experts_match_their_formula_and_are_saved(on_cpu, tmp_path):
    settings = {"moe_latent_size": 32, "moe_use_norm_before_up_proj": True, "moe_grouped_gemm": False}
    model = roughen(make_gpt(gpt_spec, "cpu", **settings | SHARED))
    layer, (x, dy) = model.decoder.layers[0].mlp, tokens_and_gradient("cpu")

    def formula(x):
        logits, chosen = F.linear(x, layer.router.weight).topk(2)
        latent, total = F.linear(x, layer.fc1_latent_proj.weight), 0
        for index, expert in enumerate(layer.experts.local_experts):
            gate, up = F.linear(latent, expert.linear_fc1.weight).chunk(2, -1)
            weight = (logits.softmax(-1) * (chosen == index)).sum(-1, keepdim=True)
            total = total + weight * F.linear(F.silu(gate) * up, expert.linear_fc2.weight)
        normed = F.rms_norm(total, [32], layer.fc2_norm.weight, layer.config.layernorm_epsilon)
        return F.linear(normed, layer.fc2_latent_proj.weight) + layer.shared_experts(x), None

    def results(function):
        layer.zero_grad()
        return both_passes(layer, x, dy, function) | gradients_of(layer)

    expected = results(formula)
    assert_near(results(layer), expected)
    assert_near(results(partial(MoELayer.forward, layer)), expected)
    loaded = copy_through_files(model, make_gpt(gpt_spec, "cpu", **settings | SHARED), tmp_path)
    torch.testing.assert_close(list(loaded.parameters()), list(model.parameters()), rtol=0, atol=0)


def hooked(module):
    seen = mock.Mock(return_value=None)
    module.register_forward_hook(seen)
    return nullcontext(seen)


def wrapped(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize(
    "watch",
    [
        pytest.param(lambda layer: hooked(layer.router), id="router"),
        pytest.param(lambda layer: hooked(layer.experts), id="experts"),
        pytest.param(lambda layer: hooked(layer.shared_experts), id="shared experts"),
        pytest.param(lambda layer: wrapped(layer, "combine"), id="a step"),
        pytest.param(lambda layer: wrapped(MoELayer, "route"), id="a step of the class"),
        pytest.param(lambda layer: wrapped(layer.token_dispatcher, "token_dispatch"), id="dispatcher"),
    ],
)
def test_what_watches_a_part_of_the_layer_is_called(on_cpu, watch):
    ours, stock = (make_layer(spec, **SHARED) for spec in (gpt_spec, stock_spec))
    with watch(ours) as spy:
        ours(tokens_and_gradient("cpu")[0])
        assert spy.call_count == 1
        check_layer(ours, stock, "cpu")


def test_the_forward_in_three_parts_matches_stock(on_cpu):
    """As Megatron's graphs of the router run it."""
    ours, stock = (make_layer(spec, **SHARED) for spec in (gpt_spec, stock_spec))

    def in_parts(x):
        ours.fwd_execution_map = "route"
        routed, probs, shared = ours(x, intermediate_tensors=())
        ours.fwd_execution_map = "expert_compute"
        y, _ = ours(None, intermediate_tensors=(routed, probs))
        ours.fwd_execution_map = "postprocess"
        return ours(None, intermediate_tensors=(y, shared)), None

    check_layer(ours, stock, "cpu", function=in_parts)


QUIET = [
    pytest.param(LOSSES, id="softmax"),
    pytest.param(DEEPSEEK | {"fp8": "e4m3", "fp8_recipe": "blockwise"}, id="sigmoid, FP8"),
    pytest.param({"gated_linear_unit": False, "activation_func": F.gelu}, id="not gated"),
]


@pytest.mark.parametrize("settings", QUIET)
def test_the_host_waits_for_nothing(on_device, request, settings):
    with installed():
        config = make_config(torch.bfloat16, **EXPERTS | FUSIONS | settings)
        layer = make_model(engine_spec, config, on_device).decoder.layers[0].mlp
    x, dy = tokens_and_gradient(on_device)
    both_passes(layer, x, dy)
    if on_device == "cuda":
        request.addfinalizer(partial(torch.cuda.set_sync_debug_mode, "default"))
        torch.cuda.set_sync_debug_mode("error")
    with HostReads() as reads:
        both_passes(layer, x, dy)
    assert reads.calls == {}


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", QUIET)
def test_a_graph_replays_with_other_routing(on_device, settings):
    with installed():
        config = make_config(torch.bfloat16, **EXPERTS | settings)
        layer = make_model(engine_spec, config, on_device).decoder.layers[0].mlp
    x, dy = tokens_and_gradient(on_device, 200)

    def step():
        layer.zero_grad()
        return both_passes(layer, x, dy) | gradients_of(layer)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for other in (torch.randn_like(x), x[:1, :1].clone()):  # the second leaves most experts empty
        x.copy_(other)
        graph.replay()
        actual = copy.deepcopy(replayed)
        torch.testing.assert_close(actual, step(), rtol=0, atol=0)


@pytest.mark.parametrize("has_losses", [False, True], ids=["one graph", "auxiliary losses"])
def test_a_compiled_transformer_layer_matches_eager(on_device, fresh_compiler, monkeypatch, has_losses):
    settings = LOSSES if has_losses else DEEPSEEK | {"moe_aux_loss_coeff": 0.0}
    layer = make_gpt(gpt_spec, on_device, **settings).decoder.layers[0]
    x, dy = tokens_and_gradient(on_device)
    monkeypatch.setattr(MoEAuxLossAutoScaler, "main_loss_backward_scale", torch.ones((), device=on_device))

    def results(function):
        def as_in_a_schedule(x):
            output = function(x, None)
            MoEAuxLossAutoScaler.set_loss_scale(torch.tensor(64.0))
            return output

        layer.zero_grad()
        return both_passes(layer, x, dy, as_in_a_schedule) | gradients_of(layer)

    backend = "inductor" if on_device == "cuda" else "aot_eager"
    with torch.compiler.set_stance("default"):
        actual = results(torch.compile(layer, fullgraph=not has_losses, backend=backend))
    assert_near(actual, results(layer), 1e-4)


def test_an_observer_sees_the_router_of_a_compiled_layer(on_cpu, fresh_compiler):
    from megatron.core.tensor_observation import capture_tensor_observations

    layer, seen = torch.compile(make_layer(gpt_spec), backend="eager"), []
    with torch.compiler.set_stance("default"):
        layer(x := tokens_and_gradient("cpu")[0])
        with capture_tensor_observations(
            lambda *report: seen.append(report[2]), frozenset({"router_logits"})
        ):
            layer(x)
    assert seen == ["router_logits"]
