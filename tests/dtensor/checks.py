"""Compares a function of DTensors with the same function on one device. All of it runs on the ranks."""

import functools

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

from tests.support.reference import as_tuple, largest


@functools.cache
def mesh_of(device, shape=(2, 2)):
    return init_device_mesh(device, shape)


def dtype_for(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def randn(device, *shape):
    return torch.randn(shape).to(device, dtype_for(device))


def placements(code):
    """One character for each mesh dimension: a sharded dimension, R, P, or S for dimension 0 in stripes."""
    named = {"R": Replicate(), "P": Partial(), "S": _StridedShard(0, split_factor=2)}
    return tuple(named[c] if c in named else Shard(int(c)) for c in code)


def spread(whole, code, mesh):
    """With no code, the tensor stays plain. Partial terms differ between ranks, and add up exactly."""
    if code is None:
        return whole
    shard = distribute_tensor(whole, mesh, placements(code.replace("P", "R")), src_data_rank=None).to_local()
    for mesh_dim in (i for i, c in enumerate(code) if c == "P"):
        owner = torch.arange(shard.numel(), device=shard.device).view(shard.shape) % mesh.size(mesh_dim)
        shard = shard * (owner == mesh.get_local_rank(mesh_dim))
    return DTensor.from_local(shard.clone(), mesh, placements(code), shape=whole.shape, stride=whole.stride())


def gathered(t):
    return t.full_tensor().cpu()


def assert_same(name, actual, expected):
    """Sums over ranks round differently."""
    precision = 1e-5 if expected.is_cpu else 2e-2
    actual, expected = gathered(actual), expected.cpu()
    atol = precision * largest(expected.nan_to_num(neginf=0))
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, msg=lambda text: f"{name}: {text}")


def compare(function, inputs, mesh, *, results=None, gradients=None, collectives=0, compiled=None):
    """Checks every result and gradient of `function(**tensors)`.

    Args:
        inputs: By name, the whole tensor and the code of its placements.
        results, gradients: The codes that they must have. Gradients are named.
        collectives: How many the forward and backward may start, or None for any number.
        compiled: Runs on the DTensors in place of `function`.
    """

    def run(function, tensors, grads):
        leaves = {
            name: t.requires_grad_()
            for name, t in tensors.items()
            if t.is_floating_point() and name != "alibi_slopes"
        }
        torch.manual_seed(1)
        outputs = as_tuple(function(**tensors))
        used = [i for i, output in enumerate(outputs) if output.requires_grad]
        found = torch.autograd.grad(
            [outputs[i] for i in used], list(leaves.values()), [grads(i, outputs[i]) for i in used]
        )
        return outputs, dict(zip(leaves, found, strict=True))

    def whole_grad(i, output):
        values = torch.randn(output.shape, generator=torch.Generator().manual_seed(i))
        return values.to(output.device, output.dtype)

    def sharded_grad(i, output):
        return distribute_tensor(whole_grad(i, output), mesh, output.placements, src_data_rank=None)

    expected, expected_grads = run(function, {n: t.clone() for n, (t, _) in inputs.items()}, whole_grad)
    sharded = {name: spread(whole, code, mesh) for name, (whole, code) in inputs.items()}
    if collectives is None or compiled:
        actual, actual_grads = run(compiled or function, sharded, sharded_grad)
    else:
        with CommDebugMode() as traffic:
            actual, actual_grads = run(function, sharded, sharded_grad)
        assert traffic.get_total_counts() == collectives, traffic.get_comm_counts()

    for i, (result, whole) in enumerate(zip(actual, expected, strict=True)):
        assert_same(f"result {i}", result, whole)
    for name, whole in expected_grads.items():
        assert_same(f"gradient of {name}", actual_grads[name], whole)
    if results:
        assert [result.placements for result in actual] == [placements(code) for code in results.split()]
    for name, code in (gradients or {}).items():
        assert actual_grads[name].placements == placements(code), (name, actual_grads[name].placements)
    return actual
