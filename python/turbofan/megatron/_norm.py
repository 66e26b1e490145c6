"""Megatron's norm slot, filled by Turbofan's kernels."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ..ops import add_layernorm, add_rmsnorm, layernorm, rmsnorm
from ._settings import refuse, require_settings

Hooks = Mapping[int, Callable[..., Any]]

# With overlap_param_gather, its hook on each module waits for that module's weights.
_WEIGHT_GATHERER = DistributedDataParallel.__module__


class TurboNorm(torch.nn.Module):
    """RMSNorm or LayerNorm over the last dimension, as `config.normalization` says.

    The parameters have the stock names: `weight`, and `bias` for LayerNorm. Under
    `config.layernorm_zero_centered_gamma` the gain is `1 + weight`, and the weight starts at 0.
    """

    returns_residual = False
    _ahead: tuple[Tensor, Tensor] | None = None  # a sum and its norm

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        if config.normalization not in ("RMSNorm", "LayerNorm"):
            refuse("TurboNorm", "normalization", config.normalization, "use 'RMSNorm' or 'LayerNorm'")
        require_settings("TurboNorm", config, {"memory_efficient_layer_norm": False})
        self.eps = eps
        self.zero_centered: bool = config.layernorm_zero_centered_gamma
        self.fp32_residual: bool = config.fp32_residual_connection

        is_rms = config.normalization == "RMSNorm"
        self.weight = _parameter(config, hidden_size)
        self.bias = None if is_rms else _parameter(config, hidden_size)
        # Megatron's optimizer applies rmsnorm_weight_decay_mult by this mark.
        vars(self.weight)["is_rmsnorm_weight"] = is_rms
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0.0 if self.zero_centered else 1.0)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, *, _residual: Tensor | None = None) -> Any:
        options: dict[str, Any] = {"eps": self.eps, "zero_centered": self.zero_centered}
        if _residual is not None and self.bias is None:
            return add_rmsnorm(x, _residual, self.weight, **options)
        if _residual is not None:
            return add_layernorm(x, _residual, self.weight, self.bias, **options)
        y = self._take_result(x)
        if y is None and self.bias is None:
            y = rmsnorm(x, self.weight, **options)
        elif y is None:
            y = layernorm(x, self.weight, self.bias, **options)
        # The linear layer that follows takes the parameters' dtype, not the residual stream's.
        return y.to(self.weight.dtype) if self.fp32_residual else y

    def extra_repr(self) -> str:
        kind = "RMSNorm" if self.bias is None else "LayerNorm"
        return f"{kind}, {self.weight.numel()}, eps={self.eps}, zero_centered={self.zero_centered}"

    # Running ahead, inside the residual add before the norm: see _layer.py.

    def _vectors(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def _can_run_ahead(self, x: Tensor, residual: Tensor) -> bool:
        # A sharded or offloaded parameter is whole only while its own layer runs.
        are_whole = all(
            type(vector) is torch.nn.Parameter
            and not hasattr(vector, "__fsdp_param__")
            and (vector.shape[0], vector.device) == (x.shape[-1], x.device)
            for vector in self._vectors()
        )
        return (
            are_whole
            and x.shape == residual.shape
            and residual.dtype == (torch.float32 if self.fp32_residual else x.dtype)
            and not is_observed(self)
            and not is_intercepted(self)
        )

    def _run_ahead(self, x: Tensor, residual: Tensor, leaves_layer: bool) -> Tensor:
        """`x + residual`. Its norm is kept for the call to come."""
        if leaves_layer and torch.is_inference_mode_enabled():
            # An inference tensor has no version, by which an edit would show.
            with torch.inference_mode(False), torch.no_grad():
                y, total = self(x, _residual=residual)
        else:
            y, total = self(x, _residual=residual)
        if leaves_layer:
            # That call may never come, and the result then dies with the sum.
            total._turbofan_norm = (y, self._circumstances(total))
        else:
            self._ahead = (total, y)
        return cast(Tensor, total)

    def _take_result(self, x: Tensor) -> Tensor | None:
        if self._ahead is not None:
            (total, y), self._ahead = self._ahead, None
            return y if total is x else None
        if torch.compiler.is_compiling() or "_turbofan_norm" not in vars(x):
            return None
        y, circumstances = vars(x).pop("_turbofan_norm")
        return y if circumstances == self._circumstances(x) else None

    def _circumstances(self, total: Tensor) -> object:
        """What may change between two layers, and would change the norm of `total` or a gradient."""
        return (
            id(self),
            [(id(vector), vector.is_inference() or vector._version) for vector in self._vectors()],
            total._version,
            total.requires_grad,
            total.retains_grad or bool(total._backward_hooks),
            torch.is_grad_enabled(),
            saves_through_hooks(),
        )


def is_observed(module: torch.nn.Module) -> bool:
    """Whether hooks see the module's output or its gradients. FSDP's are among those."""
    has_own = bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
    return has_own or bool(torch.nn.modules.module._has_any_global_hook())  # type: ignore[no-untyped-call]


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether hooks may change the module's input or weights just before it runs."""
    return any_intercepts(module._forward_pre_hooks)


def any_intercepts(pre_hooks: Hooks) -> bool:
    return any(hook.__module__ != _WEIGHT_GATHERER for hook in pre_hooks.values())


def saves_through_hooks() -> bool:
    """True within torch's activation checkpointing, whose recompute has to save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _parameter(config: TransformerConfig, size: int) -> torch.nn.Parameter:
    on_gpu = torch.cuda.is_available() and not config.use_cpu_initialization
    device = torch.cuda.current_device() if on_gpu else None
    parameter = torch.nn.Parameter(torch.empty(size, dtype=config.params_dtype, device=device))
    # Each tensor-parallel rank then sees only its own tokens; Megatron sums the marked gradients.
    vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return parameter
