"""Megatron's Adam, and its gradients' norm, clipping and count of zeros, on our kernels."""

import functools
from collections.abc import Sequence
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
from ..optim import AdamW
from . import _fused_step
from ._fused_step import deferred, scaling_of


class Adam(AdamW):
    """Takes the place of Megatron's, and saves what that would: torch's has a step for each parameter, and
    Transformer Engine's and Apex's have one for each group. It loads either."""

    def __init__(self, stock: torch.optim.Optimizer, config: Any) -> None:
        super().__init__(stock.param_groups)
        self.defaults |= stock.defaults
        self.defaults["decoupled_weight_decay"] = config.decoupled_weight_decay
        self._follow_config()
        if config.optimizer_cuda_graph:  # the scheduler fills a tensor, which a replay then reads
            for group in self.param_groups:
                group["lr"] = torch.tensor(float(group["lr"]), device=torch.cuda.current_device())

    def _follow_config(self) -> None:
        for group in self.param_groups:
            group.update(
                self.defaults | group, decoupled_weight_decay=self.defaults["decoupled_weight_decay"]
            )
            group.pop("step", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._follow_config()

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        states = saved["state"] = {number: dict(state) for number, state in saved["state"].items()}
        for group in saved["param_groups"]:
            stepped = [states[number] for number in group["params"] if "step" in states.get(number, ())]
            for state in stepped:
                state["step"] = state["step"].cpu()
            if stepped and "bias_correction" in self.defaults:  # which torch's does not have
                group["step"] = int(max([state.pop("step") for state in stepped]))
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = dict(state_dict["state"])
        for group in state_dict["param_groups"]:
            for number in filter(states.get, group["params"]):
                states[number] = states[number] | {"step": group.get("step", states[number].get("step", 0))}
        super().load_state_dict(state_dict | {"state": states})

    def _scaling_of(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> Scaling:
        return scaling_of(grads)

    def _copies_of(self, params: Sequence[Tensor]) -> Sequence[Tensor] | None:
        step = deferred.get()
        return None if step is None else [step.copies.get(param, param) for param in params]


def _with_our_adam(build: Function) -> Function:
    """Offloading, the precision-aware optimiser and Megatron's FSDP each reach into the stock one."""

    @functools.wraps(build)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        built = build(*args, **kwargs)
        config = built.config
        if (
            type(built) in _fused_step.WRAPPERS
            and not built.is_stub_optimizer
            and config.optimizer == "adam"
            and not (config.optimizer_cpu_offload or config.use_precision_aware_optimizer)
            and not (hasattr(built, "ddp_config") and built.ddp_config.use_megatron_fsdp)
            and all(param.dtype == torch.float32 for param in built.get_parameters())
        ):
            built.optimizer = Adam(built.optimizer, config)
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
        dist.all_reduce(squares, group=grad_stats_parallel_group)
        return squares.sqrt()

    return wrapper


def _clip(parameters: Any, max_norm: float, total_norm: Any, use_decoupled_grad: bool = False) -> None:
    name = "decoupled_grad" if use_decoupled_grad else "grad"
    grads = [grad for param in _listed(parameters) if (grad := getattr(param, name, None)) is not None]
    norm = torch.as_tensor(total_norm, dtype=torch.float32)
    if (step := deferred.get()) is None:
        scale_in_place(shards.local(grads), Scaling((), [norm], [max_norm]))
    else:
        step.clips |= dict.fromkeys(grads, (norm, max_norm))


def _our_count(stock: Function) -> Function:
    """Of what the gradients would hold by now, in which clipping may have left more zeros."""
    padding_of = rows.PADDING_ZEROS.get()

    @functools.wraps(stock)
    def wrapper(parameters: Any, grad_stats_parallel_group: Any, *args: Any, **options: Any) -> Any:
        if deferred.get() is None:
            return stock(parameters, grad_stats_parallel_group, *args, **options)
        tensor_groups = options["tp_group"], options["expert_tp_group"]
        weight_groups = options["gtp_group"], options["expert_gtp_group"]
        counted = [
            param
            for param in parameters
            if param.grad is not None
            and param_is_not_shared(param)
            and tensor_parallel.param_is_not_tensor_parallel_duplicate(param, *tensor_groups)
            and tensor_parallel.param_is_not_gtp_duplicate(param, *weight_groups)
        ]
        grads = [param.grad for param in counted]
        _, zeros = squares_and_zeros(grads, scaling_of(grads), torch.cuda.current_device())
        zeros -= sum(map(padding_of, counted, grads))
        dist.all_reduce(zeros, group=grad_stats_parallel_group)
        return zeros.item()

    return wrapper


def install() -> None:
    """For optimisers that are built from now on."""
    rows.ADAM_BUILDER.wrap(_with_our_adam)
    if not rows.GRADIENT_CLIP.missing:  # the stock one may not take our norm
        rows.GRADIENT_NORM.wrap(_our_norm)
    rows.GRADIENT_CLIP.replace(_clip)
    rows.ZERO_COUNT.wrap(_our_count)
    rows.GRADIENT_COPY.wrap(_fused_step.lending_gradients)
    rows.GRADIENT_UNSCALE.wrap(_fused_step.only_finding_overflow)
    rows.WEIGHT_COPY.wrap(_fused_step.unless_adam_has_copied)
    rows.OPTIMIZER_STEPS.wrap(functools.partial(_fused_step.deferring_to, Adam))
