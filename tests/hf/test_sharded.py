"""An accelerated model under FSDP2 and DDP has the untouched model's gradients, averaged over the ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import turbofan
from tests.hf.losses import Work, gradients, labelled, pair, untouched
from tests.hf.models import assert_same


def loss_of(model, device, rank, reads_logits):
    outputs = model(**labelled(device, seed=rank), use_cache=False)
    return outputs.loss + outputs.logits.square().mean() if reads_logits else outputs.loss


def whole_gradients(model, loss):
    found = gradients(model, loss)
    return {
        name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in found.items() if name != "loss"
    }


def assert_averages(ours, call, stock, device):
    """The second step would show what the first has left undone."""
    for reads_logits in (False, True, False):
        with Work() as work:
            loss = loss_of(call, device, dist.get_rank(), reads_logits)
        assert work.counts == (1, reads_logits)
        mean = sum(loss_of(stock, device, rank, reads_logits) for rank in range(2)) / 2
        assert_same(whole_gradients(ours, loss), whole_gradients(stock, mean))


def shard(model, device, units=lambda model: [], **options):
    mesh = init_device_mesh(device, (2,))
    for unit in (*model.model.layers, *units(model), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def sharded(device, name, units, is_accelerated_first):
    ours, stock = pair(name, device) if is_accelerated_first else (untouched(name, device) for _ in range(2))
    shard(ours, device, UNITS[units], reshard_after_forward=True)
    if not is_accelerated_first:
        assert turbofan.accelerate(ours).left == {}
    if name == "mixtral":
        ours.gradient_checkpointing_enable()
    assert_averages(ours, ours, stock, device)


UNITS = {
    "layers": lambda model: [],
    "head": lambda model: [model.lm_head],
    "norm and head": lambda model: [[model.model.norm, model.lm_head]],
    "tied": lambda model: [[model.model.embed_tokens, model.lm_head]],
}


@pytest.mark.parametrize(
    ("name", "units", "is_accelerated_first"),
    [
        ("qwen3", "layers", True),
        ("mixtral", "layers", True),
        ("phi", "head", True),
        ("llama", "norm and head", True),
        ("qwen3", "tied", True),
        ("gemma2", "layers", False),
    ],
)
def test_fsdp(name, units, is_accelerated_first, ranks, device):
    ranks(2, device).run(sharded, device, name, units, is_accelerated_first)


def sharded_in_bf16(device):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    models = [*pair("qwen3", device), untouched("qwen3", device)]
    for model in models[:2]:
        fully_shard(model, mesh=init_device_mesh(device, (2,)), mp_policy=policy)
    shard(models[2], device)
    with Work() as work:
        found = [whole_gradients(model, loss_of(model, device, dist.get_rank(), False)) for model in models]
    assert work.counts == (1, 2)
    actual, unfused, exact = (torch.cat([t.flatten() for t in named.values()]) for named in found)
    assert (actual - exact).norm() < 1.5 * (unfused - exact).norm()


def test_fsdp_in_bf16(ranks, device):
    ranks(2, device).run(sharded_in_bf16, device)


def replicated(device, **options):
    ours, stock = pair("gemma2", device)
    assert_averages(ours, DistributedDataParallel(ours, **options), stock, device)


@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp(finds_unused, ranks, device):
    ranks(2, device).run(replicated, device, find_unused_parameters=finds_unused)
