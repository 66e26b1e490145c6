"""Megatron's Adam, and its gradients' norm, clipping and count of zeros, on our kernels."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer.module import param_is_not_shared
from megatron.core.utils import get_data_parallel_group_if_dtensor
from torch import Tensor

from .._compat import Function
from .._compat import megatron_optim as rows
from ..ops._optim import Scaling, scale_in_place, shards, squares_and_zeros
from . import _fused_step, _precision_aware, _waits
from ._adam import Adam
from ._fused_step import deferred, gradient_of, scaling_of


def _with_our_adam(build: Function) -> Function:
    """Offloading and Megatron's FSDP each reach into the stock one."""

    @functools.wraps(build)
    def wrapper(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        is_aware = _precision_aware.is_ours(config, model_chunks)
        built = build(
            _precision_aware.for_any_adam(config) if is_aware else config, model_chunks, *args, **kwargs
        )
        built.config = config
        if (
            type(built) in _fused_step.WRAPPERS
            and not built.is_stub_optimizer
            and config.optimizer == "adam"
            and not config.optimizer_cpu_offload
            and not (hasattr(built, "ddp_config") and built.ddp_config.use_megatron_fsdp)
            and is_aware == config.use_precision_aware_optimizer
            and (is_aware or all(param.dtype == torch.float32 for param in built.get_parameters()))
        ):
            built.optimizer = Adam(built.optimizer, config)
            _precision_aware.note_shards(built)
            _waits.know_loss_scale(built)
        return built

    return wrapper


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _our_norm(stock: Function) -> Function:
    @functools.wraps(stock)
    def wrapper(grads_for_norm: Any, norm_type: float = 2, grad_stats_parallel_group: Any = None) -> Any:
        if float(norm_type) != 2:
            return stock(grads_for_norm, norm_type, grad_stats_parallel_group)
        grads, sharded_over = _listed(grads_for_norm), None
        for grad in () if shards.are_plain(grads) else grads:
            sharded_over = get_data_parallel_group_if_dtensor(grad, sharded_over)
        squares, _ = squares_and_zeros(shards.local(grads), scaling_of(grads), torch.cuda.current_device())
        if sharded_over:
            dist.all_reduce(squares, group=sharded_over)
        if dist.get_world_size(grad_stats_parallel_group) > 1:
            dist.all_reduce(squares, group=grad_stats_parallel_group)
        return squares.sqrt()

    return wrapper


def _clip(parameters: Any, max_norm: float, total_norm: Any, use_decoupled_grad: bool = False) -> None:
    grads = [grad for p in _listed(parameters) if (grad := gradient_of(p, use_decoupled_grad)) is not None]
    norm = torch.as_tensor(total_norm, dtype=torch.float32)
    if (step := deferred.get()) is None:
        scale_in_place(shards.local(grads), Scaling((), [norm], [max_norm]))
    else:
        step.clips |= dict.fromkeys(grads, (norm, max_norm))
        _waits.send_ahead(total_norm)


def _our_count(stock: Function) -> Function:
    """Of what the gradients would hold by now, in which clipping may have left more zeros."""
    padding_of = rows.PADDING_ZEROS.get()

    @functools.wraps(stock)
    def wrapper(parameters: Any, grad_stats_parallel_group: Any, *args: Any, **options: Any) -> Any:
        if deferred.get() is None:
            return stock(parameters, grad_stats_parallel_group, *args, **options)
        tensor_groups = options["tp_group"], options["expert_tp_group"]
        weight_groups = options["gtp_group"], options["expert_gtp_group"]
        is_decoupled = options["use_decoupled_grad"]
        counted = [
            param
            for param in parameters
            if gradient_of(param, is_decoupled) is not None
            and param_is_not_shared(param)
            and tensor_parallel.param_is_not_tensor_parallel_duplicate(param, *tensor_groups)
            and tensor_parallel.param_is_not_gtp_duplicate(param, *weight_groups)
        ]
        grads = [gradient_of(param, is_decoupled) for param in counted]
        _, zeros = squares_and_zeros(grads, scaling_of(grads), torch.cuda.current_device())
        zeros -= sum(map(padding_of, counted, grads))
        dist.all_reduce(zeros, group=grad_stats_parallel_group)
        return zeros.item()

    return wrapper


def install() -> None:
    """For optimisers that are built from now on."""
    rows.ADAM_BUILDER.wrap(_with_our_adam)
    _precision_aware.install()
    if not rows.GRADIENT_CLIP.missing:  # the stock one may not take our norm
        rows.GRADIENT_NORM.wrap(_our_norm)
    rows.GRADIENT_CLIP.replace(_clip)
    rows.ZERO_COUNT.wrap(_our_count)
    rows.GRADIENT_COPY.wrap(_fused_step.lending_gradients)
    rows.GRADIENT_UNSCALE.wrap(_fused_step.only_finding_overflow)
    rows.WEIGHT_COPY.wrap(_fused_step.unless_adam_has_copied)
    rows.OPTIMIZER_STEPS.wrap(functools.partial(_fused_step.deferring_to, Adam))
