"""Megatron's top-k router, with its choice, its counts and all its losses in one operator."""

import copy
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat import megatron_router as rows
from .._compat.megatron_loss import BATCH_INVARIANCE
from ..ops._group import group_arguments
from ..ops._router import MOST_EXPERTS, balanced_route, gating
from ._observers import is_observed
from ._plain import is_unpatched, know

_is_batch_invariant = BATCH_INVARIANCE.get(lambda: True)

# In the order of tfan_router_loss, which ends with the z-loss: each one's setting, and its name in the log.
_BALANCES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}
_OBSERVED = ("router_logits", "router_scores", "router_diagnostics")
_HALVES = (torch.bfloat16, torch.float16)


def _name_unless_alone(group: ProcessGroup) -> str:
    return group_arguments("group", group if group.size() > 1 else None)[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attach_loss(weights: Tensor, loss: Tensor) -> Tensor:
    """Megatron's schedules set its scale between the passes, and a graph would read that in the forward."""
    return moe_utils.MoEAuxLossAutoScaler.apply(weights, loss)  # type: ignore[no-any-return]


class Router(TopKRouter):  # type: ignore[misc]
    """It has Megatron's parameters, buffers and results. What it does not fuse runs in Megatron's code."""

    def routes_sparsely(self, packed_seq_params: Any = None) -> bool:
        """Whether a call would be fused now, and so can take `sparse=True`."""
        config = self.config
        return (
            self.routing_type not in ("sinkhorn", "quantile_balancing")
            and not self.is_hash_layer
            and self.router_replay is None
            and config.moe_expert_capacity_factor is None
            and not config.moe_virtual_expert_load_balance
            and config.moe_router_dtype != "fp64"
            and self.weight.dtype != torch.float64
            and self.num_experts <= MOST_EXPERTS
            and self._groups_suffice()
            and (packed_seq_params is None or packed_seq_params.local_cp_size is None)
            and is_unpatched(self, Router)
            and not _is_batch_invariant()
            and not is_observed(*_OBSERVED)
        )

    def _groups(self) -> tuple[int, int]:
        kept = self.config.moe_router_group_topk
        return (self.config.moe_router_num_groups, kept) if kept else (1, 1)

    def _groups_suffice(self) -> bool:
        """Megatron also takes groups that are ranked by no score, or hold too few experts."""
        count, kept = self._groups()
        return bool(kept <= self.topk <= kept * (self.num_experts // count))

    def forward(
        self,
        input: Tensor,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: Any = None,
        *,
        sparse: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Megatron's probabilities and map. With `sparse`, `moe_route`'s weights and experts instead."""
        if not self.routes_sparsely(packed_seq_params):
            if sparse:
                raise ValueError("sparse is True; that needs a call for which routes_sparsely() is True")
            stock: tuple[Tensor, Tensor] = super().forward(input, padding_mask, input_ids, packed_seq_params)
            return stock

        rows.FP32_EXPERT_BIAS.of(self)()
        logits = self.gating(self.apply_input_jitter(input))
        if self.config.moe_router_force_load_balancing:
            logits = moe_utils.apply_random_logits(logits)
        if (spread := self.config.moe_router_force_biased) is not None:
            logits = moe_utils.apply_biased_logits(logits, spread, self.layer_number)
        return self._route(logits, padding_mask, sparse)

    def gating(self, input: Tensor) -> Tensor:
        """Products of 16-bit numbers are exact in fp32, so fp32 logits need no fp32 factors."""
        weight = self.weight
        is_widened = self.config.moe_router_dtype == "fp32" and input.dtype in _HALVES
        is_alike = (weight.dtype, weight.device) == (input.dtype, input.device)
        if is_alike and self.config.moe_router_dtype != "fp64" and not _is_batch_invariant():
            return (gating if is_widened else torch.nn.functional.linear)(input, weight, self.bias)
        logits: Tensor = super().gating(input)
        return logits

    def routing(self, *args: Any, **kwargs: Any) -> Any:
        """Megatron's, which would ask Transformer Engine for these two fusions."""
        config = self.config
        if config.moe_router_fusion or config.moe_router_aux_loss_fusion:
            self.config: Any = copy.copy(config)
            self.config.moe_router_fusion = self.config.moe_router_aux_loss_fusion = False
        try:
            return super().routing(*args, **kwargs)
        finally:
            self.config = config

    def _coefficients(self) -> list[float]:
        """As in Megatron, a forward that will be recomputed leaves the losses to its recompute."""
        if not (self.training and torch.is_grad_enabled()):
            return [0.0] * (len(_BALANCES) + 1)
        return [*map(self.get_aux_loss_coeff, _BALANCES), self.config.moe_z_loss_coeff or 0.0]

    def _route(self, logits: Tensor, padding_mask: Tensor | None, sparse: bool) -> tuple[Tensor, Tensor]:
        config, coefficients = self.config, self._coefficients()
        is_repeated = self.is_mtp_layer and config.mtp_use_repeated_layer
        weights, experts, chosen, loss, metrics, picks, loads, _ = balanced_route(
            logits,
            self.topk,
            self.score_function,
            config.moe_router_pre_softmax,
            None if self.score_function == "softmax" else self.expert_bias,
            *self._groups(),
            config.moe_router_topk_scaling_factor or 1.0,
            not sparse,
            padding_mask,
            self.enable_expert_bias and torch.is_grad_enabled(),
            coefficients,
            self.calculate_per_token_loss,
            (is_repeated and config.mtp_num_layers) or 1,
            _name_unless_alone(self.tp_cp_group),
            self.tp_cp_group.size(),
            "" if self.ga_steps is None else _name_unless_alone(self.tp_dp_cp_group),
            self.global_tokens_per_expert,
            self.ga_steps,
        )
        if loads is not None:
            self.local_tokens_per_expert.add_(loads)
        if picks is not None:
            self.global_tokens_per_expert.add_(picks)
            self.ga_steps.add_(1)
        if loss is not None:
            self._log(metrics, coefficients)
            weights = _attach_loss(weights, loss)
        return weights, experts if sparse else chosen

    def _log(self, metrics: Tensor, coefficients: list[float]) -> None:
        slot = rows.METRIC_SLOT.of(self)(), self.config.num_layers + (self.config.mtp_num_layers or 0)
        in_sequences = {"reduce_group": self.tp_cp_group}
        everywhere = {"reduce_group": self.tp_dp_cp_group, "needs_dp_avg": False}
        reductions = (in_sequences, in_sequences, everywhere, {"avg_group": self.tp_dp_cp_group})
        for kind, name in enumerate((*_BALANCES.values(), "z_loss")):
            if coefficients[kind]:
                moe_utils.get_moe_metrics_tracker().record(name, metrics[kind], *slot, **reductions[kind])


know(Router, "routing", "apply_z_loss", "attach_and_log_load_balancing_loss", "is_aux_loss_enabled")


def router_class() -> type[Router] | None:
    """None where the router has to stay Megatron's."""
    is_known = rows.FUSED_ROUTER.applies and not (rows.FP32_EXPERT_BIAS.missing or rows.METRIC_SLOT.missing)
    return Router if is_known else None
