"""Our router beside Megatron's own: results, gradients, buffers and logs."""

from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("turbofan.megatron")

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter

from tests.megatron import models
from tests.megatron.models import make_config, megatron_on_group, regroup
from tests.promises.calls import waves
from tests.support.watcher import Watcher
from turbofan.megatron._router import Router, router_class

pytestmark = pytest.mark.skipif(router_class() is None, reason="the router needs megatron-core 0.21")
on_cpu, on_device = models.on_cpu, models.on_device

LENGTH, BATCH, EXPERTS = 12, 3, 12
ALL_LOSSES = {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [3.0, 5.0, 7.0],
    "moe_z_loss_coeff": 0.5,
}
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2}
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
PER_TOKEN = {"calculate_per_token_loss": True}
FUSED = {
    "plain": {},
    "no loss": {"moe_router_load_balancing_type": "none"},
    "z-loss alone": {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": 0.5},
    "all losses": ALL_LOSSES,
    "per token": ALL_LOSSES | PER_TOKEN,
    "groups of logits": GROUPS | {"add_bias_linear": True},
    "pre-softmax": GROUPS | {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 2.5},
    "deepseek": BIASED | GROUPS | ALL_LOSSES | {"moe_router_topk_scaling_factor": 2.5},
    "loads alone": BIASED | {"moe_aux_loss_coeff": 0.0},
    "one sigmoid": {"moe_router_score_function": "sigmoid", "moe_router_topk": 1},
    "sqrtsoftplus": BIASED | ALL_LOSSES | {"moe_router_score_function": "sqrtsoftplus"},
    "jitter": {"moe_input_jitter_eps": 0.3},
    "forced": {"moe_router_force_load_balancing": True},
    "forced bias": {"moe_router_force_biased": 0.5},
}
MEGATRONS = {
    "capacity": {"moe_expert_capacity_factor": 0.5},
    "sinkhorn": {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
    "fp64": {"moe_router_dtype": "fp64"},
    "replay": {"moe_enable_routing_replay": True},
    "unranked groups": GROUPS | {"moe_router_topk": 1, "moe_router_pre_softmax": True},
}


def make_router(kind, device, settings, dtype=torch.float32, is_mtp_layer=False):
    usual = {"num_moe_experts": EXPERTS, "moe_router_topk": 4, "moe_aux_loss_coeff": 3.0}
    config = make_config(dtype, **usual | {"add_bias_linear": False} | settings)
    # Only ours has to do without Transformer Engine.
    config.moe_router_fusion = config.moe_router_aux_loss_fusion = kind is Router
    torch.manual_seed(0)
    router = kind(config, ProcessGroupCollection.use_mpu_process_groups(), is_mtp_layer).to(device, dtype)
    router.set_layer_number(2)
    if router.expert_bias is not None:
        router.expert_bias.copy_(torch.randn(EXPERTS) / 4)
    return router


def densely(router, *arguments):
    return router(*arguments)


def sparsely(router, *arguments):
    weights, experts = router(*arguments, sparse=True)
    assert (weights.dtype, experts.dtype) == (torch.float32, torch.int32)
    zeros = weights.new_zeros(len(weights), EXPERTS)
    return zeros.scatter(1, experts.long(), weights), zeros.scatter(1, experts.long(), 1).bool()


def two_microbatches(router, call=densely, is_padded=False):
    """All that they give or change. Each rank has its own tokens."""
    device, found = router.weight.device, {}
    torch.manual_seed(1 + dist.get_rank())
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    tracker = moe_utils.get_moe_metrics_tracker()
    with (
        mock.patch.dict(tracker.metrics, clear=True),
        mock.patch.object(moe_utils.MoEAuxLossAutoScaler, "main_loss_backward_scale", None),
    ):
        for step in range(2):
            x = torch.randn(LENGTH, BATCH, 64).to(router.weight).requires_grad_()
            padding = (torch.rand(BATCH, LENGTH) < 0.3).to(device).T if is_padded else None
            probs, chosen = call(router, x, padding)
            moe_utils.MoEAuxLossAutoScaler.set_loss_scale(torch.tensor([2.0 + step], device=device))
            if probs.requires_grad:
                probs.backward(waves(probs) / 8)
            found |= {f"probs {step}": probs.detach(), f"map {step}": chosen, f"dx {step}": x.grad}
        for name, entry in tracker.metrics.items():
            found[name] = entry.values
            found[f"{name}'s reduction"] = [id(entry.reduce_group), id(entry.avg_group), entry.needs_dp_avg]
    return found | dict(router.named_buffers()) | {name: t.grad for name, t in router.named_parameters()}


def compare(device, settings, calls=(densely, sparsely), prepare=lambda router: router, **options):
    for is_padded in (False, True):
        stock = prepare(make_router(TopKRouter, device, settings, **options))
        expected = two_microbatches(stock, calls[0], is_padded)
        for call in calls:
            ours = prepare(make_router(Router, device, settings, **options))
            found = two_microbatches(ours, call, is_padded)
            assert found.keys() == expected.keys()
            assert ours.state_dict().keys() == stock.state_dict().keys()
            for name, value in expected.items():
                assert_close(name, found[name], value)
    return ours


def assert_close(name, found, expected):
    if not torch.is_tensor(expected):
        assert found == expected, name
    else:
        error = max(torch.finfo(expected.dtype).eps, 4e-6) if expected.is_floating_point() else 0
        allowed = error * expected.abs().max().item() if error else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=allowed, msg=lambda why: f"{name}: {why}")


@pytest.mark.parametrize("settings", FUSED)
def test_fused_routing_is_megatrons(on_device, settings):
    compare(on_device, FUSED[settings])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_logits_of_a_16_bit_model(on_device, dtype):
    settings = {"moe_router_dtype": "fp32", "moe_z_loss_coeff": 0.5, "add_bias_linear": True}
    compare(on_device, settings, dtype=dtype)
    router = compare(on_device, BIASED | {"moe_router_dtype": "fp32"}, dtype=dtype)
    assert router.expert_bias.dtype == torch.float32


def test_16_bit_logits(on_device):
    """Megatron would break their ties in its own way, so all experts are chosen."""
    compare(on_device, {"moe_router_topk": EXPERTS}, [densely], dtype=torch.bfloat16)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_layer_of_multi_token_prediction(on_cpu, is_repeated):
    settings = ALL_LOSSES | {"mtp_num_layers": 3, "mtp_use_repeated_layer": is_repeated}
    compare("cpu", settings, is_mtp_layer=True)


def test_only_a_recompute_counts_and_evaluation_has_no_loss(on_cpu):
    def recomputed(router, x, padding):
        return tensor_parallel.checkpoint(lambda x: router(x, padding)[0], False, x), None

    router = compare("cpu", FUSED["deepseek"], [recomputed])
    assert router.ga_steps == 2
    assert 0 < router.local_tokens_per_expert.sum() < 2 * LENGTH * BATCH * router.topk
    compare("cpu", FUSED["deepseek"], prepare=Router.eval)
    compare("cpu", FUSED["deepseek"], prepare=lambda router: router.requires_grad_(False))


@pytest.mark.parametrize("settings", MEGATRONS)
def test_what_is_not_fused_runs_in_megatrons_code(on_cpu, settings):
    router = compare("cpu", MEGATRONS[settings], [densely])
    assert router.config.moe_router_fusion
    assert not router.routes_sparsely()
    with pytest.raises(ValueError, match="routes_sparsely"):
        router(torch.zeros(2, 1, 64), sparse=True)


def test_patches_observers_and_dynamic_context_parallelism_get_megatrons_code(on_cpu):
    from megatron.core.tensor_observation import capture_tensor_observations

    router = make_router(Router, "cpu", {})
    assert router.routes_sparsely(SimpleNamespace(local_cp_size=None))
    assert not router.routes_sparsely(SimpleNamespace(local_cp_size=1))
    with mock.patch.object(TopKRouter, "routing", return_value=("probs", "map")):
        assert router(torch.zeros(2, 1, 64)) == ("probs", "map")
    with capture_tensor_observations(observer := mock.Mock(), frozenset(["router_logits"])):
        router(torch.zeros(2, 1, 64))
    observer.assert_called_once()


def test_the_usual_forward_is_a_product_and_one_operator(on_device):
    router = make_router(Router, on_device, {"moe_router_dtype": "fp32"}, torch.bfloat16)
    x = torch.randn(LENGTH, BATCH, 64).to(router.weight)
    with mock.patch.dict(moe_utils.get_moe_metrics_tracker().metrics, clear=True), Watcher() as watcher:
        router(x, sparse=True)
    assert [call[0].name() for call in watcher.turbofan_calls] == [
        "turbofan::_quantized_mm",
        "turbofan::_balanced_route",
    ]
    assert x.is_cpu or "_to_copy" not in watcher.names


def on_two_ranks(device):
    with megatron_on_group(device):
        for sizes in ({}, {"context_parallel_size": 2}, {"tensor_model_parallel_size": 2}):
            regroup(**sizes)
            sizes |= {"sequence_parallel": "tensor_model_parallel_size" in sizes}
            global_alone = {"moe_router_load_balancing_type": "global_aux_loss"} | PER_TOKEN
            for settings in (FUSED["deepseek"], FUSED["per token"], global_alone):
                compare(device, settings | sizes, [densely])


def test_sums_over_data_context_and_sequence_parallel_ranks(ranks, device):
    ranks(2, device).run(on_two_ranks, device)
