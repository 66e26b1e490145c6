"""AdamW on DTensors, against one process with the whole tensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.optim.reference import Reference, assert_near, draw_gradients, parameters
from turbofan.optim import AdamW


def replicas_and_experts(device):
    mesh = init_device_mesh(device, (2,))
    grads = [
        DTensor.from_local(torch.tensor([value], device=device), mesh, [placement])
        for value, placement in ((3.0, Replicate()), ((4.0, 12.0)[dist.get_rank()], Shard(0)))
    ]
    params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    params[0].grad, params[1].grad = grads
    optimizer = AdamW(params, betas=(0.0, 0.9), max_grad_norm=1.0)
    optimizer.step()
    with pytest.raises(ValueError, match="sharded or replicated"):
        AdamW([DTensor.from_local(torch.ones(1, device=device), mesh, [Partial()])])
    return optimizer.grad_norm.item(), optimizer.state[params[0]]["exp_avg"].to_local().item()


def test_the_norm_counts_a_replica_once_and_every_expert(ranks, device):
    assert ranks(2, device).run(replicas_and_experts, device) == [pytest.approx((13, 3 / 13))] * 2


def placements_match_whole(device):
    grid = init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "inner"))
    line = DeviceMesh.from_group(dist.group.WORLD, device)
    places = [
        (grid, [Shard(0), Shard(1)]),
        (grid, [Replicate(), Shard(0)]),
        (grid, [Shard(1), Replicate()]),
        (grid["inner"], [Shard(1)]),
        (line, [Shard(0)]),  # the last rank has no row
        (line, [Replicate()]),
    ]
    whole = parameters([(3, 5)] * (len(places) + 1), torch.bfloat16, device)

    def spread(tensors):
        pairs = zip(tensors, places, strict=False)
        return [
            *(distribute_tensor(t.clone(), *at, src_data_rank=None) for t, at in pairs),
            tensors[-1].clone(),
        ]

    params = [torch.nn.Parameter(t) for t in spread([p.data for p in whole])]
    reference, optimizer = (
        Reference(AdamW(whole, 0.1, max_grad_norm=1.0)),
        AdamW(params, 0.1, max_grad_norm=1.0),
    )
    for step in range(2):
        draw_gradients(whole)
        for param, grad in zip(params, spread([p.grad for p in whole]), strict=True):
            param.grad = grad
        params[-2].grad = DTensor.from_local(whole[-2].grad * (dist.get_rank() == 1), line, [Partial()])
        if step:
            whole[0].grad = params[0].grad = None
        reference.step()
        optimizer.step()
        assert_near(optimizer.grad_norm, reference.norm)
    for param, twin in zip(params[:-1], reference.twins.values(), strict=False):
        state = optimizer.state[param]
        assert_near(state["master_param"].full_tensor(), twin)
        assert_near(state["exp_avg"].full_tensor(), reference.theirs.state[twin]["exp_avg"])
        assert torch.equal(param.to_local(), state["master_param"].to_local().bfloat16())


def test_placements(ranks, device):
    ranks(4, device).run(placements_match_whole, device)


def fsdp_trains_and_resumes(device):
    whole = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).to(device)
    model = fully_shard(copy.deepcopy(whole), mesh=init_device_mesh(device, (2,)))
    reference = Reference(AdamW(whole.parameters(), 0.1, eps=1e-2, max_grad_norm=0.1))
    options, saved = StateDictOptions(full_state_dict=True), None
    for x in torch.randn(3, 2, 6, 4).to(device):
        optimizer = AdamW(model.parameters(), 0.1, eps=1e-2, max_grad_norm=0.1)
        if saved:
            set_optimizer_state_dict(model, optimizer, saved, options=options)
        whole(x).square().mean().backward()
        model(x[dist.get_rank()]).square().mean().backward()
        reference.step_both()
        optimizer.step()
        whole.zero_grad(), model.zero_grad()
        saved = get_optimizer_state_dict(model, optimizer, options=options)
    torch.testing.assert_close([p.full_tensor() for p in model.parameters()], list(whole.parameters()))


def test_fsdp(ranks, device):
    ranks(2, device).run(fsdp_trains_and_resumes, device)
