"""Megatron's layer of experts, with a forward of its own.

With one expert rank it is two calls, the router and the experts, and the host waits for nothing. Megatron's
forward takes whatever this one does not know, and runs wherever other code could tell the difference.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor

from .._compat import megatron_layer as rows
from .._compat.megatron_graphs import GRAPHED_CALLS
from ._dispatch import DISPATCHERS, run_local_experts, through_all_gather, through_all_to_all
from ._experts import TurboExperts
from ._norm import TurboNorm
from ._plain import is_plain, is_unpatched, know
from ._router import Router
from ._settings import setting_of
from ._whole_linear import WholeLinear

HAS_OWN_LAYER = rows.RECOMPUTED_EXPERTS.applies and not rows.RECOMPUTED_EXPERTS.missing
_checkpoint = rows.RECOMPUTED_EXPERTS.get()
# Values of cuda_graph_impl under which Megatron does not take a layer apart.
GRAPHS_OF_OUR_FORWARDS = ("none", "full_iteration", *["local"] * GRAPHED_CALLS.applies)

# Under these Megatron runs the layer in pieces, or in other kernels.
_FOREIGN_SETTINGS = (
    "overlap_moe_expert_parallel_comm",
    "overlap_dispatch_backward_with_experts_wgrad",
    "moe_megakernel_backend",
    "moe_training_matches_inference",
)


def _may_fuse(config: TransformerConfig) -> bool:
    return (
        config.moe_token_dispatcher_type in ("allgather", "alltoall")
        and config.cuda_graph_impl in GRAPHS_OF_OUR_FORWARDS
        and not any(getattr(config, setting, False) for setting in _FOREIGN_SETTINGS)
    )


def may_wait(config: TransformerConfig) -> bool:
    """Whether the settings show that these layers make the host wait, before any is built."""
    ranks = config.expert_model_parallel_size * config.expert_tensor_parallel_size
    balancing = config.moe_router_load_balancing_type
    return bool(
        not _may_fuse(config)
        or (ranks > 1 and config.moe_token_dispatcher_type != "allgather")
        # These take Megatron's router or its loop over the experts, and with them its dispatcher.
        or "sinkhorn" in balancing
        or "quantile_balancing" in balancing
        or config.moe_expert_capacity_factor is not None
        or config.moe_router_dtype == "fp64"
        or config.moe_enable_routing_replay
        or setting_of(config, "fp4")
        or (setting_of(config, "fp8") and config.fp8_recipe == "delayed")
    )


class FusedMoELayer(MoELayer):  # type: ignore[misc]
    def __init__(
        self, config: TransformerConfig, submodules: MoESubmodules, *args: Any, **kwargs: Any
    ) -> None:
        may_fuse = _may_fuse(config) and submodules.router is Router
        with ExitStack() as undo:
            if config.moe_latent_size:
                rows.LATENT_ENGINE.replace(True, undo)
            # Beside experts with Transformer Engine's names, install()'s modules are in place.
            if config.moe_latent_size and "engines_names" not in getattr(submodules.experts, "keywords", ()):
                rows.LATENT_LINEAR.replace(WholeLinear, undo)
                rows.LATENT_NORM.replace(TurboNorm, undo)
            if may_fuse and config.moe_shared_expert_overlap:  # which takes them apart, for a dispatcher
                undo.callback(setattr, config, "moe_shared_expert_overlap", True)
                config.moe_shared_expert_overlap = False
            super().__init__(config, submodules, *args, **kwargs)
        self._may_fuse = may_fuse
        # Under local graphs Megatron leaves it to a cut of the layer that we do not use.
        self.moe_layer_recompute = (
            config.recompute_granularity == "selective" and "moe" in config.recompute_modules
        )
        self._lacks_sequence_parallelism = self.attn_tp_group.size() > 1 and not config.sequence_parallel
        self._exchange: Callable[..., Tensor] | None = None
        if may_fuse and self.token_dispatcher.ep_size * self.token_dispatcher.tp_size > 1:
            gathers = config.moe_token_dispatcher_type == "allgather"
            self._exchange = through_all_gather if gathers else through_all_to_all

    def forward(
        self,
        hidden_states: Tensor,
        intermediate_tensors: object = None,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if intermediate_tensors is not None or args or kwargs or not self._can_fuse(packed_seq_params):
            given = (hidden_states, intermediate_tensors, padding_mask, input_ids, packed_seq_params)
            return super().forward(*given, *args, **kwargs)
        options = {"padding_mask": padding_mask, "packed_seq_params": packed_seq_params}
        if self.moe_layer_recompute and self.training:
            return _checkpoint(self._fused, self.config, self.tp_group, hidden_states, **options), None
        return self._fused(hidden_states, padding_mask, packed_seq_params), None

    def _can_fuse(self, packed_seq_params: PackedSeqParams | None) -> bool:
        dispatcher, router, experts = self.token_dispatcher, self.router, self.experts
        return (
            self._may_fuse
            and not (self.training and self._lacks_sequence_parallelism)  # which Megatron refuses
            and is_unpatched(self, FusedMoELayer)
            and type(dispatcher) in DISPATCHERS
            and is_unpatched(dispatcher, type(dispatcher))
            and is_plain(router, Router)
            and router.routes_sparsely(packed_seq_params)
            and isinstance(experts, TurboExperts)
            and experts.is_grouped()
        )

    def never_waits(self) -> bool:
        """Whether a call now would make the host wait for nothing."""
        return self._exchange is None and self._can_fuse(None)

    def route_and_share(
        self, x: Tensor, padding_mask: Tensor | None, packed_seq_params: PackedSeqParams | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The router's results and the shared experts', which a CUDA graph can take before any exchange."""
        shared = self.shared_experts_compute(x)
        padding = None if padding_mask is None else padding_mask.T.bool()
        is_sparse = self._exchange is not through_all_gather
        weights, routes = self.router(x, padding, packed_seq_params=packed_seq_params, sparse=is_sparse)
        return weights, routes, shared

    def _fused(
        self, x: Tensor, padding_mask: Tensor | None, packed_seq_params: PackedSeqParams | None
    ) -> Tensor:
        weights, routes, shared = self.route_and_share(x, padding_mask, packed_seq_params)
        exchange, is_latent = self._exchange, self.config.moe_latent_size
        if is_latent:
            x, _ = self.fc1_latent_proj(x)
        if exchange is None:
            y = run_local_experts(self.experts, x.flatten(0, -2), routes, weights)
        else:
            y = exchange(self.token_dispatcher, self.experts, x.flatten(0, -2), routes, weights)
        y = y.view(x.shape)
        if is_latent:
            y, _ = self.fc2_latent_proj(self.fc2_norm(y) if self.config.moe_use_norm_before_up_proj else y)
        return y if shared is None else y + shared


know(FusedMoELayer, "route", "preprocess", "dispatch", "routed_experts_compute", "combine", "postprocess")
