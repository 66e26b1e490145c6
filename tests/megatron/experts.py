"""Routed experts on their own, outside a layer."""

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP

from tests.megatron.models import SWIGLU, by_expert, make_config
from turbofan._compat.megatron_stacks import PARAMETER_GROUPS
from turbofan.megatron import TurboLocalSpecProvider
from turbofan.megatron._experts import RoutedExperts

needs_stacks = pytest.mark.skipif(not PARAMETER_GROUPS.applies, reason="stacks need megatron-core 0.19")
EXPERTS = 4
COUNTS = (5, 0, 19, 9)


def make_experts(kind, provider=None, device="cpu", dtype=torch.float32, **settings):
    """`kind` is "stock", "stacked" or "separate"."""
    sizes = {"hidden_size": 32, "moe_ffn_hidden_size": 48, "num_moe_experts": EXPERTS}
    config = make_config(dtype, **SWIGLU | sizes | settings)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    count = EXPERTS // config.expert_model_parallel_size
    torch.manual_seed(0)
    if not config.use_cpu_initialization:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    provider = provider or (LocalSpecProvider() if kind == "stock" else TurboLocalSpecProvider())
    column, row = provider.column_parallel_linear(), provider.row_parallel_linear()
    layers = MLPSubmodules(linear_fc1=column, linear_fc2=row)
    if kind == "stock":
        return SequentialMLP(count, config, layers, groups).to(device)
    return RoutedExperts(count, config, layers, groups, stacked=kind == "stacked").to(device)


@torch.no_grad()
def with_biases(experts):
    """The same for each kind."""
    for name, bias in by_expert(dict(experts.named_parameters()), experts.num_local_experts).items():
        if name.endswith("bias"):
            seed = sum(map(ord, name)) + 100 * int(name.split(".")[1])
            bias.copy_(torch.randn(len(bias), generator=torch.Generator().manual_seed(seed)) / 4)
    return experts


def inputs_of(experts, counts=COUNTS, seed=0):
    weight, generator = next(experts.parameters()), torch.Generator().manual_seed(seed)
    rows = torch.randn(sum(counts), experts.config.hidden_size, generator=generator).to(weight)
    probs = torch.rand(sum(counts), generator=generator).to(weight.device)
    return rows.requires_grad_(), torch.tensor(counts, device=weight.device), probs.requires_grad_()


def passes(experts, function=None, counts=COUNTS, seed=0):
    rows, counts, probs = inputs_of(experts, counts, seed)
    y, bias = (function or experts)(rows, counts, probs)
    assert bias is None
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    return {"y": y.detach(), "rows": rows.grad, "probs": probs.grad}


def results_of(experts, function=None, counts=COUNTS):
    experts.zero_grad()
    found = passes(experts, function, counts)
    gradients = {name: weight.grad for name, weight in experts.named_parameters() if weight.requires_grad}
    return found | by_expert(gradients, experts.num_local_experts)


def step_of(ddp, signals=True, counts=COUNTS):
    """Two microbatches. The last one's results, and the main_grads."""
    experts = ddp.module
    ddp.zero_grad_buffer()
    if signals:
        experts.set_is_first_microbatch()
    with ddp.no_sync():
        passes(experts, ddp, counts[::-1], seed=1)
    found = passes(experts, ddp, counts)
    ddp.finish_grad_sync()
    main_grads = {name: weight.main_grad.clone() for name, weight in experts.named_parameters()}
    return found | by_expert(main_grads, experts.num_local_experts)
