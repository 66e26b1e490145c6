"""Layers of experts, whole or split over ranks, beside the stock one."""

import re
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch.overrides import TorchFunctionMode

from tests.megatron.models import RMS, SWIGLU, local_name, make_config, relative_error, roughen
from turbofan.megatron._moe import HAS_OWN_LAYER

needs_own_layer = pytest.mark.skipif(not HAS_OWN_LAYER, reason="older releases keep Megatron's layer")

EXPERTS = (
    RMS
    | SWIGLU
    | {
        "num_layers": 1,
        "kv_channels": 16,
        "num_moe_experts": 8,
        "moe_router_topk": 2,
        "moe_ffn_hidden_size": 48,
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": True,
        "moe_token_dispatcher_type": "alltoall",
    }
)
SHARED = {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_gate": True}


def make_layer(make_spec, device="cpu", dtype=torch.float32, **settings):
    config = make_config(dtype, **EXPERTS | settings)
    torch.manual_seed(0)
    layer = make_spec(config).layer_specs[0].submodules.mlp(config=config, layer_number=1)
    return roughen(layer).to(device, dtype)


def tokens_and_gradient(device, length=24):
    """Values that every dtype holds, so that all layers route alike."""
    return (torch.randn(2, length, 2, 64, generator=torch.Generator().manual_seed(1)) * 16).round().to(
        device
    ) / 16


def shards_of(whole, split):
    """For each parameter of `split`, its values in the stock module `whole`, with their history."""
    experts = next(m for m in split.modules() if isinstance(m, MoELayer)).local_expert_indices

    def shard(name):
        weight = whole.get_parameter(name)
        if not (found := re.search(r"(local_experts|shared_experts)\..*linear_fc(\d)\.weight", name)):
            return weight
        is_routed = found[1] == "local_experts"
        state = parallel_state
        group = (
            state.get_expert_tensor_parallel_group() if is_routed else state.get_tensor_model_parallel_group()
        )
        if found[2] == "2":
            return weight.chunk(group.size(), 1)[group.rank()]
        halves = weight.chunk(1 + split.config.gated_linear_unit)
        return torch.cat([half.chunk(group.size())[group.rank()] for half in halves])

    for name, weight in split.named_parameters():
        if stack := re.fullmatch(r"(.*\bexperts\.)(linear_fc.*)", name):
            yield torch.stack([shard(f"{stack[1]}local_experts.{e}.{stack[2]}") for e in experts]).view_as(
                weight
            )
        else:
            yield shard(
                re.sub(r"(?<=local_experts\.)\d+", lambda e: str(experts[int(e[0])]), local_name(name))
            )


def load_from(whole, split):
    with torch.no_grad():
        for weight, values in zip(split.parameters(), shards_of(whole, split), strict=True):
            weight.copy_(values)
    return split


def gradients_as_in(whole, split):
    """Those of `split`, in the names and shapes of `whole`. What other ranks hold is 0."""
    names, weights = zip(*whole.named_parameters(), strict=True)
    given = [getattr(weight, "main_grad", weight.grad).float() for weight in split.parameters()]
    found = torch.autograd.grad(list(shards_of(whole, split)), weights, given, materialize_grads=True)
    return dict(zip(names, found, strict=True))


def gradients_of(whole):
    return {name: weight.grad for name, weight in whole.named_parameters()}


def both_passes(layer, x, dy, function=None, **options):
    x = x.to(layer.config.params_dtype, copy=True).requires_grad_()
    y, bias = (layer if function is None else function)(x, **options)
    assert bias is None
    y.backward(dy.to(y.dtype))
    return {"y": y.detach(), "dx": x.grad}


def assert_near(actual, expected, allowed=2e-5):
    assert actual.keys() == expected.keys()
    errors = {
        name: relative_error(actual[name], e) for name, e in expected.items() if e.any() or actual[name].any()
    }
    assert {name: error for name, error in errors.items() if not error < allowed} == {}


@contextmanager
def megatrons_dispatches():
    """Counts the passes that take Megatron's steps, by a method that only those call."""
    with mock.patch.object(MoELayer, "select_token_dispatcher", autospec=True) as spy:
        yield spy


class HostReads(TorchFunctionMode):
    """Counts the places where Python would wait for a GPU."""

    WAITS = ("tolist", "item", "cpu", "numpy", "__int__", "__index__", "nonzero", "masked_select")

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.update({getattr(function, "__name__", None)}.intersection(self.WAITS))
        return function(*args, **kwargs or {})
