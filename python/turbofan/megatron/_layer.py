"""Megatron's transformer layer, with attention's residual add inside the kernel of the MLP's norm.

The layer's forward stays Megatron's. Where that asks for the add, one kernel gives the sum and its norm, and
`TurboNorm` hands the latter out when it is next called. Gradients through the norm then bypass the sum, so
this is done only where no other code can get hold of the sum.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.nn import Module

from .._compat.megatron import LAYER_HALVES
from .._compat.torch import GLOBAL_HOOKS, may_be_hooked
from ._norm import TurboNorm

Branch = tuple[Tensor, Tensor | None]  # a sublayer's output, and the bias that it has not added

# Under these Megatron captures, schedules or offloads the parts of a layer one by one.
_SPLITTING_SETTINGS = (
    "overlap_moe_expert_parallel_comm",
    "cpu_offloading",
    "fine_grained_activation_offloading",
    "inference_fuse_tp_communication",
)

# The sum passes from one to the other.
_HALVES = dict(zip(LAYER_HALVES.names, LAYER_HALVES.get_all(), strict=True))
# The modules that Megatron calls with the sum, and the classes that do nothing else with it.
_READERS_OF_THE_SUM = {
    "pre_cross_attn_layernorm": IdentityOp,
    "cross_attention": IdentityOp,
    "cross_attn_bda": IdentityFuncOp,
    "pre_mlp_layernorm": TurboNorm,
}

# With overlap_param_gather, its hook on each module waits for that module's weights.
_WEIGHT_GATHERER = DistributedDataParallel.__module__
_has_global_hooks = GLOBAL_HOOKS.get(lambda: True)


def fuses_residual_add(config: TransformerConfig) -> bool:
    is_split = any(getattr(config, setting, False) for setting in _SPLITTING_SETTINGS)
    return config.cuda_graph_impl == "none" and not is_split


class FusedResidualLayer(TransformerLayer):  # type: ignore[misc]
    _is_called_whole = False  # from the start of `forward` until the add

    def __init__(self, *args: Any, chain: "Chain | None" = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # This slot hid the method below, and still does if the spec has been given an add of its own.
        if fuses_residual_add(self.config) and vars(self).get("self_attn_bda") is get_bias_dropout_add:
            delattr(self, "self_attn_bda")
            # Megatron would turn gradients on around the add, and the norm's weight would then ask for one.
            self.bias_dropout_add_exec_handler = nullcontext

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._is_called_whole = True
        return super().forward(*args, **kwargs)

    def self_attn_bda(self, training: bool, jit: bool) -> Callable[[Branch, Tensor, float], Tensor]:
        is_whole, self._is_called_whole = self._is_called_whole, False
        if is_whole and not self.recompute_pre_mlp_layernorm and self._keeps_the_sum_to_itself():
            return partial(_add_and_norm, self.pre_mlp_layernorm, training, jit)
        return get_bias_dropout_add(training, jit)  # type: ignore[no-any-return]

    def _keeps_the_sum_to_itself(self) -> bool:
        has_stock_halves = all(
            getattr(type(self), name, None) is half and name not in vars(self)
            for name, half in _HALVES.items()
        )
        return (
            has_stock_halves
            and all(_is_plain(getattr(self, slot), kind) for slot, kind in _READERS_OF_THE_SUM.items())
            and not _has_global_hooks()
        )


def _is_plain(module: Module, kind: type[Module]) -> bool:
    """Whether calling `module` runs `kind`'s forward, and no hook sees its tensors. FSDP has such hooks."""
    return (
        type(module) is kind and "forward" not in vars(module) and not may_be_hooked(module, _WEIGHT_GATHERER)
    )


def _add_and_norm(
    norm: TurboNorm, training: bool, jit: bool, branch: Branch, residual: Tensor, dropout: float
) -> Tensor:
    """Megatron's `residual + dropout(x + bias)`, in `norm`'s kernel if that saves one."""
    x, bias = branch
    is_bare = bias is None and not (training and dropout > 0)
    # With `jit`, Megatron has the add in one kernel with the bias and the dropout.
    if not (norm._can_add(x, residual) and (is_bare or not jit)):
        total: Tensor = get_bias_dropout_add(training, jit)(branch, residual, dropout)
        return total
    if not is_bare:
        x = x.to(residual.dtype)
        x = torch.nn.functional.dropout(x if bias is None else x + bias, dropout, training)
    return norm._add(x, residual)


# ---- Named by the specs that 0.1.0 pickled, which also give each layer a `chain`


class Chain:
    """Is ignored."""


class FinalNorm:
    def __new__(cls, *, chain: Chain, build: Callable[..., Any], **options: Any) -> Any:
        return build(**options)
