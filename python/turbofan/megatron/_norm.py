"""Megatron's norm slot, filled by Turbofan's kernels."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from .._compat.megatron import may_be_sharded
from ..ops import add_layernorm, add_rmsnorm, layernorm, rmsnorm
from ._chain import Norm
from ._checkpoints import DropsEnginesState
from ._flags import supported_by
from ._plain import know
from ._settings import refuse, require_settings


class TurboNorm(DropsEnginesState):
    """RMSNorm or LayerNorm over the last dimension, as `config.normalization` says.

    The parameters have the stock names: `weight`, and `bias` for LayerNorm. Under
    `config.layernorm_zero_centered_gamma` the gain is `1 + weight`, and the weight starts at 0.
    """

    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        if config.normalization not in ("RMSNorm", "LayerNorm"):
            refuse("TurboNorm", "normalization", config.normalization, "use 'RMSNorm' or 'LayerNorm'")
        require_settings("TurboNorm", config, supported_by("norm"))
        self.eps = eps
        self.zero_centered: bool = config.layernorm_zero_centered_gamma
        self.fp32_residual: bool = config.fp32_residual_connection

        is_rms = config.normalization == "RMSNorm"
        self.weight = replicated_parameter(config, hidden_size)
        self.bias = None if is_rms else replicated_parameter(config, hidden_size)
        # Megatron's optimizer applies rmsnorm_weight_decay_mult by this mark.
        vars(self.weight)["is_rmsnorm_weight"] = is_rms
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0.0 if self.zero_centered else 1.0)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, *, _residual: Tensor | None = None) -> Any:
        """With `_residual`, the norm of the sum, and the sum."""
        if _residual is None:
            return normalize(x, self._as_norm(), self.fp32_residual)
        options: dict[str, Any] = {"eps": self.eps, "zero_centered": self.zero_centered}
        if self.bias is None:
            y, total = add_rmsnorm(x, _residual, self.weight, **options)
        else:
            y, total = add_layernorm(x, _residual, self.weight, self.bias, **options)
        return y.to(self.weight.dtype) if self.fp32_residual else y, total

    def extra_repr(self) -> str:
        kind = "RMSNorm" if self.bias is None else "LayerNorm"
        return f"{kind}, {self.weight.numel()}, eps={self.eps}, zero_centered={self.zero_centered}"

    def is_whole(self, x: Tensor) -> bool:
        return is_whole(self._as_norm(), x)

    def _as_norm(self) -> Norm:
        return Norm(self.weight, self.bias, self.eps, self.zero_centered)


know(TurboNorm)


def normalize(x: Tensor, norm: Norm, fp32_residual: bool) -> Tensor:
    options: dict[str, Any] = {"eps": norm.eps, "zero_centered": norm.zero_centered}
    if norm.bias is None:
        y = rmsnorm(x, norm.weight, **options)
    else:
        y = layernorm(x, norm.weight, norm.bias, **options)
    # The linear layer that follows takes the parameters' dtype, not the residual stream's.
    return y.to(norm.weight.dtype) if fp32_residual else y


def is_whole(norm: Norm, x: Tensor) -> bool:
    """A sharded or offloaded parameter may be whole only while its own module runs."""
    return all(
        type(vector) is torch.nn.Parameter
        and not may_be_sharded(vector)
        and (vector.shape[0], vector.device) == (x.shape[-1], x.device)
        for vector in (norm.weight, norm.bias)
        if vector is not None
    )


def replicated_parameter(config: TransformerConfig, *shape: int) -> torch.nn.Parameter:
    on_gpu = torch.cuda.is_available() and not config.use_cpu_initialization
    device = torch.cuda.current_device() if on_gpu else None
    parameter = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
    # Each tensor-parallel rank then sees only its own tokens; Megatron sums the marked gradients.
    vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return parameter
