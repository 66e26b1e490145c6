"""Megatron's MLP, with a gated activation and its bias in one kernel, between products that it feeds."""

from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from ..ops._glu import packed_glu
from ._chain import Glu, mlp
from ._norm_linear import NormLinear, are_fusable, norm_before
from ._plain import is_unpatched, know

_QUICK_GELU_ALPHA = 1.702


def glu_of(module: MLP) -> Glu | None:
    """What Megatron's MLP computes between its two layers, or None if `glu` does not do that."""
    config, activation = module.config, module.activation_func
    if (
        not config.gated_linear_unit
        or activation is not config.activation_func
        or config.activation_func_fp8_input_store
        or getattr(config, "activation_func_tanh_clamp_scale", None) is not None
    ):
        return None
    limit, offset = config.activation_func_clamp_value, config.glu_linear_offset
    if activation is F.silu:
        return Glu("silu", 1.0, limit, offset)
    # Megatron has compiled these, and to Dynamo such a function is never itself.
    if getattr(activation, "__name__", "") == "quick_gelu" and activation.__module__.startswith("megatron."):
        return Glu("silu", _QUICK_GELU_ALPHA, limit, offset)
    if activation is F.gelu:
        # Megatron's fused kernel has the approximation, and no clamp.
        return Glu("gelu_tanh") if config.bias_activation_fusion else Glu("gelu", 1.0, limit, offset)
    return None


class FusedMLP(MLP):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **kwargs: Any) -> Any:
        glu, fc1, fc2 = glu_of(self), self.linear_fc1, self.linear_fc2
        if glu is None or per_token_scale is not None or not is_unpatched(self, FusedMLP):
            return super().forward(hidden_states, per_token_scale, **kwargs)
        if are_fusable(fc1, fc2):
            norm = norm_before(None, fc1, hidden_states)
            if norm is not None or not isinstance(fc1, NormLinear):
                return mlp(hidden_states, fc1, glu, fc2, norm=norm), fc2.bias
        h, bias = fc1(hidden_states)
        return fc2(packed_glu(h, bias, glu.activation, alpha=glu.alpha, limit=glu.limit, offset=glu.offset))


class FusedSharedExperts(SharedExpertMLP, FusedMLP):  # type: ignore[misc]
    """Megatron's forward calls the next class's, and then applies its gate."""


know(MLP)  # which is what releases with no slot for the MLP build
know(FusedMLP)
