"""The routed experts, stacked or with parameters of their own, beside Megatron's loop over them."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

pytest.importorskip("megatron.core")

from megatron.core import activations
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from tests.megatron import models as megatron_models
from tests.megatron.chains import assert_near, in_ddp, uncoalesced
from tests.megatron.experts import (
    COUNTS,
    EXPERTS,
    inputs_of,
    make_experts,
    needs_stacks,
    passes,
    results_of,
    step_of,
    with_biases,
)
from tests.megatron.linears import PROVIDERS
from tests.megatron.models import by_expert, megatron_on_group, relative_error
from tests.support.cuda_on_cpu import cuda_on_cpu
from tests.support.watcher import Watcher

on_cpu, on_device = megatron_models.on_cpu, megatron_models.on_device

KINDS = [pytest.param("stacked", marks=needs_stacks), "separate"]
BIASES = {"add_bias_linear": True}
CLAMPED = {"activation_func": quick_gelu, "activation_func_clamp_value": 0.7, "glu_linear_offset": 1.0}
TOP_1 = {"moe_router_topk": 1, "moe_router_pre_softmax": True}
UNGATED = {"gated_linear_unit": False}
ACTIVATIONS = {
    "swiglu": {},
    "gpt-oss": CLAMPED | BIASES,
    "geglu": {"activation_func": F.gelu},
    "reglu": {"activation_func": F.relu, "glu_linear_offset": 0.5},
    "gelu": UNGATED | BIASES | {"activation_func": F.gelu},
    "squared relu": UNGATED | {"activation_func": activations.squared_relu},
    "probs on input": BIASES | TOP_1 | {"moe_apply_probs_on_input": True},
}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def stock_results(counts=COUNTS, **settings):
    return results_of(with_biases(make_experts("stock", **settings)), counts=counts)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_activation_matches_stock(on_device, kind, activation):
    settings = ACTIVATIONS[activation] | {"device": on_device}
    experts = with_biases(make_experts(kind, **settings))
    assert experts.is_grouped()
    assert experts.takes_routes() == (activation in ("swiglu", "gpt-oss", "geglu"))
    actual = results_of(experts)
    assert_near(actual, stock_results(**settings), 2e-5)
    assert not actual["local_experts.1.linear_fc1.weight"].any()


def test_the_launchers_default_gelu_is_a_dense_layers_approximation(on_cpu):
    experts = with_biases(make_experts("separate", **ACTIVATIONS["gelu"], bias_activation_fusion=True))
    approximation = {"activation_func": torch.nn.GELU("tanh").forward}
    assert_near(results_of(experts), stock_results(**ACTIVATIONS["gelu"] | approximation), 2e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_routes_in_any_order_match_stock(on_device, kind):
    experts = with_biases(make_experts(kind, device=on_device, **CLAMPED | BIASES))
    order = torch.randperm(sum(COUNTS), device=on_device)

    def shuffled(rows, counts, probs):
        chosen = torch.stack([torch.repeat_interleave(counts), torch.full_like(order, -1)], 1)
        y = experts.forward_routes(rows[order], chosen[order].int(), probs[order, None].expand(-1, 2))
        return y[order.argsort()], None

    assert_near(results_of(experts, shuffled), stock_results(device=on_device, **CLAMPED | BIASES), 2e-5)


@pytest.mark.parametrize("activation", ["gpt-oss", "gelu"])
@pytest.mark.parametrize("kind", KINDS)
def test_with_no_tokens_each_gradient_is_zero(on_device, kind, activation):
    found = results_of(make_experts(kind, device=on_device, **ACTIVATIONS[activation]), counts=(0,) * EXPERTS)
    assert len(found) == 3 + 4 * EXPERTS
    assert not any(t.any() for t in found.values())


@pytest.mark.parametrize("activation", ["gpt-oss", "gelu"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_compiles_as_one_graph_that_reads_no_count(on_device, fresh_compiler, kind, activation):
    experts = with_biases(make_experts(kind, device=on_device, **ACTIVATIONS[activation]))
    compiled = torch.compiler.set_stance("default")(
        torch.compile(experts.forward, fullgraph=True, backend="eager")
    )
    for counts in (COUNTS, COUNTS[::-1]):
        assert_same(results_of(experts, compiled, counts), results_of(experts, counts=counts))


@pytest.mark.parametrize("counts", [(5, -1, 20, 9), (5, 1, 19, 9), (5, 19, 9)])
def test_bad_counts_are_named(on_cpu, counts):
    experts = make_experts("stacked")
    rows, _, probs = inputs_of(experts)
    with pytest.raises(ValueError, match=r"tokens_per_expert is .* 33 rows among 4 experts"):
        experts(rows, torch.tensor(counts), probs)


@pytest.mark.parametrize("kind", KINDS)
def test_initial_values_and_marks_are_the_local_specs(on_device, kind):
    settings = BIASES | {"device": on_device, "use_cpu_initialization": on_device == "cpu"}
    ours, stock = (dict(make_experts(each, **settings).named_parameters()) for each in (kind, "stock"))
    assert_same(by_expert(ours, EXPERTS), by_expert(stock, EXPERTS))
    assert (list(ours) == list(stock)) == (kind == "separate")


def split_experts():
    """Where Megatron's marks say that a rank's part lies, the whole parameter has it."""
    with megatron_on_group():
        whole = dict(make_experts("stacked").named_parameters())
    sizes = {"tensor_model_parallel_size": 1, "expert_tensor_parallel_size": 2}
    with megatron_on_group(**sizes):
        assert_near(results_of(make_experts("stacked", **sizes)), stock_results(**sizes), 2e-5)
        for name, part in make_experts("stacked", **sizes).named_parameters():
            assert part.tensor_model_parallel
            assert not part.allreduce
            chunks = whole[name].chunk(2 * part.partition_stride, part.partition_dim)
            assert_same(part, torch.cat(chunks[dist.get_rank() :: 2], part.partition_dim))


@needs_stacks
def test_experts_split_over_tensor_ranks(ranks):
    ranks(2).run(split_experts)


def adam_of(ddp, **options):
    distributed = {"use_distributed_optimizer": ddp.ddp_config.use_distributed_optimizer}
    return get_megatron_optimizer(OptimizerConfig(lr=1e-2, **distributed | options), [ddp])


@needs_stacks
def test_a_stacked_bias_is_a_vector_that_does_not_decay(on_cpu):
    with cuda_on_cpu():
        groups = adam_of(in_ddp(make_experts("stacked", **BIASES))).param_groups
    decays = sorted((weight.dim(), group["wd_mult"]) for group in groups for weight in group["params"])
    assert decays == [(1, 0.0), (1, 0.0), (3, 1.0), (3, 1.0)]


@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize("activation", ["gpt-oss", "gelu"])
@pytest.mark.parametrize("kind", KINDS)
def test_main_grad_has_every_microbatch(on_device, kind, activation, fusion):
    settings = ACTIVATIONS[activation] | {"device": on_device}
    ours = in_ddp(with_biases(make_experts(kind, gradient_accumulation_fusion=fusion, **settings)))
    with uncoalesced():
        expected = step_of(in_ddp(with_biases(make_experts("stock", **settings))))
        for _ in range(2):
            assert_near(step_of(ours), expected, 2e-5)
    assert next(ours.parameters()).grad_added_to_main_grad == (fusion and kind == "stacked")


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_in_bf16_matches_stock_and_never_waits_for_the_gpu(on_device, kind):
    is_gpu = on_device == "cuda"
    counts = (300, 0, 1, 723) if is_gpu else COUNTS
    settings = BIASES | ({"hidden_size": 512, "moe_ffn_hidden_size": 384} if is_gpu else {})
    settings |= {"device": on_device, "dtype": torch.bfloat16, "init_method_std": 0.05}
    ours, stock = (
        in_ddp(
            with_biases(make_experts(each, gradient_accumulation_fusion=each != "stock", **settings)),
            grad_reduce_in_fp32=True,
        )
        for each in (kind, "stock")
    )
    with uncoalesced():
        assert_near(step_of(ours, counts=counts), step_of(stock, counts=counts), 0.04)
    if is_gpu:
        inputs = inputs_of(ours.module, counts)
        torch.cuda.set_sync_debug_mode("error")
        try:
            ours(*inputs)[0].sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def overlapped_steps():
    def trained(kind):
        experts = with_biases(make_experts(kind, gradient_accumulation_fusion=kind != "stock", **BIASES))
        overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True}
        ddp = in_ddp(experts, use_distributed_optimizer=True, bucket_size=5000, **overlaps)
        optimizer = adam_of(ddp, adam_eps=1e-2, overlap_param_gather=True)
        for _ in range(3):
            found = step_of(ddp, counts=COUNTS[dist.get_rank() :] + COUNTS[: dist.get_rank()])
            optimizer.step()
        ddp.start_param_sync(force_sync=True)
        return {"y": found["y"]} | by_expert(dict(experts.named_parameters()), EXPERTS)

    with megatron_on_group(), cuda_on_cpu():
        expected = trained("stock")
        for kind in ("stacked", "separate"):
            assert_near(trained(kind), expected, 1e-4)


def test_overlapped_reductions_and_gathers_give_stocks_steps(ranks):
    ranks(2).run(overlapped_steps)


@megatron_on_group()
def experts_under_fsdp():
    expected = stock_results(**BIASES)
    for kind in ("stacked", "separate"):
        experts = with_biases(make_experts(kind, **BIASES))
        fully_shard(experts, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
        found = passes(experts)
        gradients = {name: weight.grad.full_tensor() for name, weight in experts.named_parameters()}
        assert_near(found | by_expert(gradients, EXPERTS), expected, 2e-5)


def test_sharded_experts_match_stock(ranks):
    ranks(2).run(experts_under_fsdp)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("kind", KINDS)
def test_fp8_is_as_near_as_each_experts_own_layers(on_device, kind, activation, recipe):
    settings = ACTIVATIONS[activation] | {"device": on_device, "dtype": torch.bfloat16}
    exact = stock_results(**settings | {"dtype": torch.float32})
    looped = stock_results(provider=PROVIDERS[recipe], **settings)
    grouped = results_of(with_biases(make_experts(kind, PROVIDERS[recipe], **settings)))
    for name in (name for name in exact if exact[name].any()):
        errors = [relative_error(found[name], exact[name]) for found in (grouped, looped)]
        assert errors[0] < 1.6 * errors[1] + 0.01, name
    assert relative_error(grouped["y"], exact["y"]) > 0.02


@needs_stacks
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_a_stack_is_quantised_once_in_a_step_to_the_same_bits(on_device, recipe):
    keeps, does_not = (
        in_ddp(make_experts("stacked", PROVIDERS[recipe], on_device, torch.bfloat16)) for _ in range(2)
    )
    for _ in range(2):
        with Watcher() as watcher, uncoalesced():
            actual = step_of(keeps)
        assert sum("quantize_stack" in str(op) for op, *_ in watcher.turbofan_calls) == 2
        with uncoalesced():
            assert_same(actual, step_of(does_not, signals=False))
        for ddp in (keeps, does_not):
            ddp.module.linear_fc1.weight.data *= 1.3


@pytest.mark.parametrize("recipe", ["delayed", "mxfp4"])
def test_delayed_and_mxfp4_experts_keep_their_own_layers(on_cpu, recipe):
    ours, looped = (
        make_experts(kind, PROVIDERS[recipe], dtype=torch.bfloat16) for kind in ("stacked", "stock")
    )
    assert not ours.is_grouped()
    assert_same(results_of(ours), results_of(looped))
    assert_same(ours.state_dict(), looped.state_dict())


class Doubled(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args):
        y, bias = self.layer(*args)
        return 2 * y, bias


def double_by_hook(owner, name):
    getattr(owner, name).register_forward_hook(lambda module, args, result: (2 * result[0], result[1]))


def double_by_wrapper(owner, name):
    setattr(owner, name, Doubled(getattr(owner, name)))


@pytest.mark.parametrize("double", [double_by_hook, double_by_wrapper])
@pytest.mark.parametrize("kind", KINDS)
def test_hooks_and_wrappers_on_the_linear_layers_are_honoured(on_cpu, kind, double):
    ours, stock = make_experts(kind), make_experts("stock")
    double(ours if kind == "stacked" else ours.local_experts[2], "linear_fc1")
    for expert in stock.local_experts if kind == "stacked" else [stock.local_experts[2]]:
        double(expert, "linear_fc1")
    assert not ours.takes_routes()
    assert_near(passes(ours), passes(stock), 2e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_on_the_module_stops_routes(on_cpu, kind):
    experts = make_experts(kind)
    experts.register_forward_hook(lambda *_: None)
    assert experts.is_grouped()
    assert not experts.takes_routes()
