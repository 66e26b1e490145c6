"""Within one `optimizer.step()`, leaves unscaling, clipping and the 16-bit copies to Adam's own pass.

Megatron's step runs as written, and its parts only note here what they would have done. That is safe while
nothing else can look at the gradients or the master weights in between. Otherwise, and outside a step, each
part does its work at once.
"""

import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import (
    ChainedOptimizer,
    DistributedOptimizer,
    Float16OptimizerWithFloat16Params,
    FP32Optimizer,
)
from torch import Tensor

from .._compat import Function
from .._compat.megatron_optim import GRADIENT_SHARD
from .._compat.torch_optim import may_have_step_hooks
from ..ops._optim import Scaling, shards, squares_and_zeros

# The classes whose steps we know. A subclass may do anything.
WRAPPERS = (DistributedOptimizer, Float16OptimizerWithFloat16Params, FP32Optimizer)


class Deferred:
    """What a step has left to Adam."""

    def __init__(self, copies: dict[Tensor, Tensor]) -> None:
        self.copies = copies  # for each master weight, the model's
        self.loss_scales: dict[Tensor, Tensor] = {}  # for each gradient
        self.clips: dict[Tensor, tuple[Tensor | None, float]] = {}  # its norm, and the largest allowed
        self.borrowers: list[Any] = []

    def lend(self, master: Any, grad: Tensor | None) -> None:
        if grad is None:
            return
        if grad.dtype != master.dtype:
            master.grad_dtype = None
            self.borrowers.append(master)
        master.grad = grad

    def take_back(self) -> None:
        """torch cannot copy a tensor whose gradient has another dtype, and state dicts hold these."""
        for master in self.borrowers:
            master.grad = None


deferred: ContextVar[Deferred | None] = ContextVar("deferred", default=None)


def scaling_of(grads: Sequence[Tensor]) -> Scaling:
    """What would have been done to these by now."""
    if (step := deferred.get()) is None:
        return Scaling()
    clips = [step.clips.get(grad, (None, 0.0)) for grad in grads] if step.clips else []
    return Scaling(
        list(map(step.loss_scales.get, grads)) if step.loss_scales else (),
        [norm for norm, _ in clips],
        [max_norm for _, max_norm in clips],
    )


def gradient_of(param: Tensor, is_decoupled: bool) -> Any:
    return getattr(param, "decoupled_grad", None) if is_decoupled else param.grad


def _pairs(firsts: list[list[Tensor]], seconds: list[list[Tensor]]) -> Iterator[tuple[Any, Any]]:
    return zip(chain.from_iterable(firsts), chain.from_iterable(seconds), strict=True)


def shards_of_model(optimizer: DistributedOptimizer) -> Iterator[tuple[Any, Any]]:
    """This rank's view of a parameter, and the parameter."""
    yield from _pairs(optimizer.shard_float16_groups, optimizer.model_float16_groups)
    yield from _pairs(optimizer.shard_fp32_groups, optimizer.model_fp32_groups)


def _members(optimizer: Any) -> Iterator[Any]:
    if type(optimizer) is ChainedOptimizer:
        yield from chain.from_iterable(map(_members, optimizer.chained_optimizers))
    elif not (type(optimizer) in WRAPPERS and optimizer.is_stub_optimizer):
        yield optimizer


def _copies_of(member: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if type(member) is DistributedOptimizer and not member.optimizer.holds_masters:
        return _pairs(member.shard_fp32_from_float16_groups, member.shard_float16_groups)
    if type(member) is Float16OptimizerWithFloat16Params:
        return _pairs(member.fp32_from_float16_groups, member.float16_groups)
    return iter(())


def _can_defer(member: Any, adam: type) -> bool:
    if type(member) not in WRAPPERS or type(member.optimizer) is not adam:
        return False
    ddp = getattr(member, "ddp_config", None)
    may_quantize = ddp is not None and (ddp.fp8_param_gather or ddp.fp4_param_gather)
    return not (
        may_have_step_hooks(member.optimizer)
        or member.config.embedding_min_norm is not None  # which edits master weights after Adam
        or member.config.reuse_grad_buf_for_mxfp8_param_ag
        or (may_quantize and not all(shards.are_plain(buffer.params) for buffer in member.buffers))
    )


def _deferral_for(optimizer: Any, adam: type) -> Deferred | None:
    members = list(_members(optimizer))
    if not all(_can_defer(member, adam) for member in members):
        return None
    copies = dict(chain.from_iterable(map(_copies_of, members)))
    return Deferred(copies) if shards.are_plain([*copies.values(), *optimizer.get_parameters()]) else None


def deferring_to(adam: type, stock: Function) -> Function:
    @functools.wraps(stock)
    def wrapper(self: Any) -> Any:
        token = deferred.set(step := _deferral_for(self, adam))
        try:
            return stock(self)
        finally:
            deferred.reset(token)
            if step is not None:
                step.take_back()

    return wrapper


def _when_deferring(ours: Function) -> Function:
    """Makes a replacement for a method, which leaves the stock one in force outside a fused step."""

    def wrap(stock: Function) -> Function:
        @functools.wraps(stock)
        def wrapper(self: Any) -> Any:
            step = deferred.get()
            return stock(self) if step is None or self.is_stub_optimizer else ours(self, step)

        return wrapper

    return wrap


@_when_deferring
def lending_gradients(self: Any, step: Deferred) -> None:
    """The master weights take the model's gradients as they are, in any dtype."""
    if type(self) is DistributedOptimizer:
        shard_of = GRADIENT_SHARD.of(self)
        if self.optimizer.holds_masters:
            for shard, param in shards_of_model(self):
                shard.decoupled_grad = shard_of(param)
            return
        for master, param in _pairs(self.shard_fp32_from_float16_groups, self.model_float16_groups):
            step.lend(master, shard_of(param))
        for shard, param in _pairs(self.shard_fp32_groups, self.model_fp32_groups):
            step.lend(shard, shard_of(param))
        return
    for master, param in _pairs(self.fp32_from_float16_groups, self.float16_groups):
        step.lend(master, getattr(param, "main_grad", param.grad))
        param.grad = None
    for param in chain.from_iterable(self.fp32_from_fp32_groups):
        param.grad = param.main_grad


@_when_deferring
def only_finding_overflow(self: Any, step: Deferred) -> bool:
    is_decoupled = self.optimizer.holds_masters
    grads = [grad for p in self.get_parameters() if (grad := gradient_of(p, is_decoupled)) is not None]
    step.loss_scales |= dict.fromkeys(grads, self.grad_scaler.scale.clone())  # it moves before Adam runs
    squares, _ = squares_and_zeros(grads, scaling_of(grads), self.found_inf.device)
    self.found_inf.copy_(torch.logical_not(squares.isfinite()))
    dist.all_reduce(self.found_inf, dist.ReduceOp.MAX, self.get_grad_stats_parallel_group())
    return bool(self.found_inf.item())


def unless_adam_has_copied(stock: Function) -> Function:
    """Adam passes over a weight that has no gradient. Where it holds the masters, the stock one is idle."""

    @functools.wraps(stock)
    def wrapper(self: Any) -> None:
        if deferred.get() is None or any(param.grad is None for param in self.get_parameters()):
            stock(self)

    return wrapper
