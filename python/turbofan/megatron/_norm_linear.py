"""A norm and the linear layer after it: as one module, which is Transformer Engine's way, or as two."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor
from torch.nn import Module

from . import _linear
from ._chain import Norm, can_chain, norm_linear
from ._norm import TurboNorm, is_whole, normalize
from ._plain import is_plain, know


class NormLinear(Module):
    """Goes ahead of a column layer. Its parameters have Transformer Engine's names and order."""

    layer_norm_weight: torch.nn.Parameter
    layer_norm_bias: torch.nn.Parameter | None

    def __init__(
        self, input_size: int, output_size: int, *, config: TransformerConfig, **kwargs: Any
    ) -> None:
        super().__init__(input_size, output_size, config=config, **kwargs)
        norm = TurboNorm(config, input_size, config.layernorm_epsilon)
        self.eps, self.zero_centered, self.fp32_residual = norm.eps, norm.zero_centered, norm.fp32_residual
        ordered: dict[str, Any] = {"layer_norm_weight": norm.weight, "layer_norm_bias": norm.bias}
        ordered |= {"weight": self.weight, "bias": self.bias}
        del self.weight, self.bias
        for name, parameter in ordered.items():
            self.register_parameter(name, parameter)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm = self._as_norm()
        if args or kwargs or not (can_chain(self) and is_whole(norm, x)):
            return super().forward(normalize(x, norm, self.fp32_residual), *args, **kwargs)
        return norm_linear(x, norm, self)[0], self.bias if self.skip_bias_add else None

    def _as_norm(self) -> Norm:
        return Norm(self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered)


class TurboNormLinear(NormLinear, _linear.TurboColumnParallelLinear):
    pass


class Float8NormLinear(NormLinear, _linear.Float8ColumnParallelLinear):
    pass


class MXFP4NormLinear(NormLinear, _linear.MXFP4ColumnParallelLinear):
    pass


for _kind in (
    *(TurboNormLinear, Float8NormLinear, MXFP4NormLinear),
    *(_linear.TurboColumnParallelLinear, _linear.TurboRowParallelLinear),
    *(_linear.Float8ColumnParallelLinear, _linear.Float8RowParallelLinear),
    *(_linear.MXFP4ColumnParallelLinear, _linear.MXFP4RowParallelLinear),
):
    know(_kind)


def are_fusable(*linears: Module) -> bool:
    return all(is_plain(linear, _linear.FusableLinear) for linear in linears) and can_chain(*linears)


def norm_before(slot: Module | None, linear: Module, x: Tensor) -> Norm | None:
    """The one norm between x and the product, in the layer's `slot` or in `linear`, if it can be fused."""
    norm: Norm
    if isinstance(linear, NormLinear) and (slot is None or is_plain(slot, IdentityOp)):
        norm = linear._as_norm()
    elif isinstance(slot, TurboNorm) and is_plain(slot, TurboNorm) and not isinstance(linear, NormLinear):
        norm = slot._as_norm()
    else:
        return None
    return norm if is_whole(norm, x) else None
