"""Megatron's transformer layer, with each residual add inside the kernel of the norm that follows it.

The layer's forward stays Megatron's. Where that asks for an add, the norm is run ahead: one kernel gives the
sum and its norm. The sum goes on as the ordinary tensor that every caller expects, and `TurboNorm` hands
out the other result when it is called with that very tensor. So nothing depends on the fusion: if anything
else reaches the norm, it does its own work.

A graph cannot tell whether its input has been edited since. So `layer.compile()` keeps the layer's first norm
and its last add out of the graph, and the kernel that joins two layers runs eagerly.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron.core.utils import make_viewless_tensor
from torch import Tensor
from torch.nn import Module

from ._norm import Hooks, TurboNorm, any_intercepts, is_intercepted, is_observed, saves_through_hooks

Branch = tuple[Tensor, Tensor | None]  # a sublayer's output, and the bias that it has not added

# Under these Megatron captures, schedules or offloads the parts of a layer one by one.
_SPLITTING_SETTINGS = (
    "overlap_moe_expert_parallel_comm",
    "cpu_offloading",
    "fine_grained_activation_offloading",
    "inference_fuse_tp_communication",
)


def fuses_residual_adds(config: TransformerConfig) -> bool:
    is_split = any(getattr(config, setting, False) for setting in _SPLITTING_SETTINGS)
    return config.cuda_graph_impl == "none" and not is_split


class Chain:
    """Introduces each layer of a block to the norm after it. Megatron builds them in order, from one spec."""

    def __init__(self) -> None:
        self._newest: weakref.ref[FusedResidualLayer] | None = None

    def append(self, layer: "FusedResidualLayer") -> None:
        newest = self._newest and self._newest()
        if newest and newest.index_in_stage + 1 == layer.index_in_stage:
            self._link(None if layer.recompute_input_layernorm else layer.input_layernorm, layer.config)
            # Not the layer itself, or a copy of one layer would be a copy of all after it.
            newest.next_pre_hooks = layer._forward_pre_hooks
        self._newest = weakref.ref(layer)

    def close(self, final_norm: Module, config: TransformerConfig) -> None:
        self._link(final_norm, config)
        self._newest = None

    def _link(self, norm: Module | None, config: TransformerConfig) -> None:
        newest = self._newest and self._newest()
        if newest and newest.config is config:
            # Not a submodule: the norm's parameters belong to its own layer.
            object.__setattr__(newest, "next_norm", norm)


class FinalNorm:
    """Gives the norm that `build` makes, as the chain's end. Older releases of Megatron want a class here."""

    def __new__(
        cls, *, chain: Chain, build: Callable[..., Any], config: TransformerConfig, **options: Any
    ) -> Any:
        norm = build(config=config, **options)
        chain.close(norm, config)
        return norm


class _PendingAdd:
    """What a compiled layer's graph returns for the sum. Code that takes it for a tensor fails at once."""

    # All that Megatron asks of the sum before it returns it.
    _base, requires_grad = None, False

    def __init__(self, x: Tensor, residual: Tensor) -> None:
        self.x, self.residual = x, residual


class FusedResidualLayer(TransformerLayer):  # type: ignore[misc]
    next_norm: Module | None = None
    next_pre_hooks: Hooks = MappingProxyType({})
    _leaves_last_add = False

    def __init__(
        self,
        config: TransformerConfig,
        submodules: TransformerLayerSubmodules,
        layer_number: int = 1,
        *args: Any,
        chain: Chain,
        **kwargs: Any,
    ) -> None:
        super().__init__(config, submodules, layer_number, *args, **kwargs)
        self.index_in_stage = layer_number - 1
        if fuses_residual_adds(config):
            # Megatron would turn gradients on around each add, and the norm's weight would then ask for one.
            self.bias_dropout_add_exec_handler = nullcontext
            chain.append(self)
            # These slots hid the methods below, and still do if the spec has been given adds of its own.
            for slot in ("self_attn_bda", "mlp_bda"):
                if vars(self).get(slot) is get_bias_dropout_add:
                    delattr(self, slot)

    def self_attn_bda(self, training: bool, jit: bool) -> Callable[[Branch, Tensor, float], Tensor]:
        is_next = isinstance(self.cross_attention, IdentityOp) and not self.recompute_pre_mlp_layernorm
        return partial(_add, self.pre_mlp_layernorm if is_next else None, False, training, jit)

    def mlp_bda(self, training: bool, jit: bool) -> Callable[[Branch, Tensor, float], Any]:
        if self._leaves_last_add:
            return partial(_leave_add, training, jit)
        return partial(_add, None if self._is_boundary() else self.next_norm, True, training, jit)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)
        if fuses_residual_adds(self.config):
            self._compiled_call_impl: Callable[..., Any] = partial(self._around, self._compiled_call_impl)

    def _around(self, graph: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Hooks, and wrappers of the forward, run inside the graph and expect the sum.
        if torch.compiler.is_compiling() or is_observed(self) or "forward" in vars(self):
            return graph(*args, **kwargs)
        x, norm = args[0] if args else kwargs.get("hidden_states"), self.input_layernorm
        is_next = isinstance(norm, TurboNorm) and not (self.recompute_input_layernorm or is_intercepted(self))
        if is_next and isinstance(x, Tensor) and norm._can_run_ahead(x, x):
            # Even if no layer has run it ahead, so that one graph serves all layers.
            norm._ahead = (x, norm(x))
        self._leaves_last_add = True
        try:
            output, context = graph(*args, **kwargs)
        finally:
            self._leaves_last_add = False
        if isinstance(output, _PendingAdd):
            total = self.mlp_bda(self.training, False)((output.x, None), output.residual, 0.0)
            output = make_viewless_tensor(total, requires_grad=total.requires_grad, keep_graph=True)
        return output, context

    def _is_boundary(self) -> bool:
        """Whether hooks see the sum, or the next layer may be compiled, sharded or recomputed by itself."""
        if torch.compiler.is_compiling() or is_observed(self) or saves_through_hooks():
            return True
        if any_intercepts(self.next_pre_hooks):
            return True
        if self.config.recompute_granularity != "full" or not self.training:
            return False
        layers: int = self.config.recompute_num_layers
        if self.config.recompute_method == "block":
            return self.index_in_stage < layers
        return (self.index_in_stage + 1) % layers == 0


def _is_plain(training: bool, branch: Branch, dropout: float) -> bool:
    return branch[1] is None and not (training and dropout > 0)


def _leave_add(training: bool, jit: bool, branch: Branch, residual: Tensor, dropout: float) -> Any:
    """Unless the compiler can make it one kernel with a bias or a dropout."""
    if _is_plain(training, branch, dropout):
        return _PendingAdd(branch[0], residual)
    return get_bias_dropout_add(training, jit)(branch, residual, dropout)


def _add(
    norm: Module | None,
    leaves_layer: bool,
    training: bool,
    jit: bool,
    branch: Branch,
    residual: Tensor,
    dropout: float,
) -> Tensor:
    """Megatron's `residual + dropout(x + bias)`, with `norm` run ahead if that saves a kernel."""
    x, bias = branch
    is_plain = _is_plain(training, branch, dropout)
    # With `jit`, Megatron has the add in one kernel with the bias and the dropout.
    if not (isinstance(norm, TurboNorm) and norm._can_run_ahead(x, residual) and (is_plain or not jit)):
        total: Tensor = get_bias_dropout_add(training, jit)(branch, residual, dropout)
        return total
    if not is_plain:
        x = x.to(residual.dtype)
        x = torch.nn.functional.dropout(x if bias is None else x + bias, dropout, training)
    return norm._run_ahead(x, residual, leaves_layer)
