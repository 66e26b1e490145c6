"""Runs operators on each rank's shards. A family registers its own here, from its `dtensor.py`.

This takes the place of DTensor's own dispatch, which refuses plain tensors (the dropout seed is one), does
not reshard keyword arguments, and hides the type of an error.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from .._compat.torch import DTENSOR_KEY
from .._tracing import is_fake
from ..ops._dispatch import by_name
from .plan import Arguments, Layout, Placements, Plan, Rule, as_list, make_plan

# Calls an operator on one rank. It is given the operator, the shards, the whole arguments and the plan.
LocalCall = Callable[[Any, Arguments, Arguments, Plan], Any]

remembered_plan = functools.lru_cache(maxsize=1024)(make_plan)


def shared_mesh(arguments: Arguments, may_be_plain: Collection[str]) -> DeviceMesh:
    first, mesh = next((name, t.device_mesh) for name, t in arguments.items() if isinstance(t, DTensor))
    for name, value in arguments.items():
        if isinstance(value, DTensor):
            if value.device_mesh != mesh:
                raise ValueError(f"{name} is on {value.device_mesh}; it must be on {mesh}, like {first}")
        elif isinstance(value, Tensor) and name not in may_be_plain:
            raise TypeError(f"{name} is a plain tensor; it must be a DTensor, like {first}")
    return mesh


def describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Layout(value.shape, value.stride(), value.dtype, getattr(value, "placements", ()))
    return tuple(value) if isinstance(value, list) else value


def plan_for(op: Any, rule: Rule, arguments: Arguments, mesh: DeviceMesh) -> Plan:
    described = tuple((name, describe(value)) for name, value in arguments.items())
    try:
        hash(described)
    except TypeError:  # symbolic sizes
        return make_plan(op, rule, mesh, described)
    return remembered_plan(op, rule, mesh, described)


def shard_of(tensor: Any, mesh: DeviceMesh, placements: Placements) -> Tensor:
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor.detach(), mesh, [Replicate()] * mesh.ndim)
    if tensor.placements != placements:
        tensor = tensor.detach().redistribute(mesh, placements)
    shard: Tensor = tensor.to_local()
    return shard


def in_memory_order(shard: Tensor, stride: tuple[int, ...]) -> Tensor:
    """A redistributed input can lose its memory order, which DTensor's views count on in the result."""
    dims = list(range(len(stride)))
    order = sorted(dims, key=lambda dim: -stride[dim])
    if order == dims:
        return shard.contiguous()
    if shard.permute(order).is_contiguous():
        return shard
    return shard.permute(order).contiguous().permute([order.index(dim) for dim in dims])


def local_results(
    op: Any, call: LocalCall, arguments: Arguments, mesh: DeviceMesh, plan: Plan
) -> list[Tensor | None]:
    if mesh.get_coordinate() is None:  # this rank is outside the mesh, and holds nothing
        return [t and torch.empty(0, dtype=t.dtype, device=mesh.device_type) for t in plan.results]
    local = {
        name: shard_of(value, mesh, plan.inputs[name]) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
    return [
        None if shard is None or whole is None else in_memory_order(shard, whole.stride)
        for shard, whole in zip(as_list(call(op, local, arguments, plan)), plan.results, strict=True)
    ]


def handles(name: str, handler: Callable[[Any, Any, Any], Any]) -> None:
    """`handler(op, args, kwargs)` gets the operator's calls that have a DTensor."""
    torch.library.register_torch_dispatch(
        f"turbofan::{name}", DTensor, lambda _subclass, op, _types, args, kwargs: handler(op, args, kwargs)
    )


def shards(
    name: str,
    rule: Rule,
    may_be_plain: Collection[str] = (),
    call: LocalCall = lambda op, local, *_: op(**local),
) -> None:
    """Gives an operator below autograd its rule.

    `may_be_plain` are arguments that have no gradient, so that a plain tensor can stand for a replicated one.
    """

    def run_on_shards(op: Any, args: Any, kwargs: Any) -> Any:
        arguments = by_name(op, args, kwargs)
        if DTENSOR_KEY.missing and any(is_fake(t) for t in arguments.values() if isinstance(t, DTensor)):
            DTENSOR_KEY.refuse()
        mesh = shared_mesh(arguments, may_be_plain)
        plan = plan_for(op, rule, arguments, mesh)
        with torch.no_grad():
            results = tuple(
                None
                if shard is None or whole is None
                else DTensor.from_local(shard, mesh, whole.placements, shape=whole.shape, stride=whole.stride)
                for shard, whole in zip(
                    local_results(op, call, arguments, mesh, plan), plan.results, strict=True
                )
            )
        return results if len(results) > 1 else next(iter(results), None)

    # Dynamo takes that refusal for a graph break, and would then compile the pieces of this function.
    handles(name, torch.compiler.disable(run_on_shards) if DTENSOR_KEY.missing else run_on_shards)  # type: ignore[no-untyped-call]


def composites(*names: str) -> None:
    """Operators that autograd takes apart into those with rules, except in inference mode."""

    def decompose(op: Any, args: Any, kwargs: Any) -> Any:
        with torch.overrides.enable_reentrant_dispatch():  # keeps autocast on
            return op.decompose(*args, **kwargs)

    for name in names:
        handles(name, decompose)


def with_rank(torchs_key: Callable[[DTensor], str]) -> Callable[[DTensor], str]:
    """A graph holds its rank's cut of the mask and the seed, but torch tells ranks apart only by their
    device's name. That is one name for ranks on the CPU, or that each see one GPU."""

    def key(tensor: DTensor) -> str:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        return f"{torchs_key(tensor)}-rank{rank}"

    return key


DTENSOR_KEY.wrap(with_rank)
