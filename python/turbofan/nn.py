"""Modules. The norms both serve and train.

Only `FusedRMSNorm` overwrites an input without being told to. A call that is told to raises if a gradient
is needed. Results are always returned. With `elementwise_affine=False` a norm has no parameters.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from . import ops
from ._compat.torch import CONVERT, LOAD_STATE, keep_if_unused
from ._float8_linear import Float8Linear
from ._self_attention import SelfAttention
from .ops._checks import check_eps, check_size, optional_dtype, wrong_type
from .ops._dispatch import operator, overload
from .ops._group import Group, name_group

__all__ = ["Float8Linear", "FusedRMSNorm", "GemmaRMSNorm", "LayerNorm", "RMSNorm", "SelfAttention"]

Device = torch.device | str | int | None


keep_if_unused(overload("_refuse_custom_function"))
_refuse_custom_function = operator("_refuse_custom_function")
_in_custom_function = operator("_in_custom_function")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _in_reentrant_checkpoint() -> bool:
    return bool(_in_custom_function())


def _serving(x: Tensor) -> bool:
    """Whether inputs may be overwritten without being asked."""
    if torch.is_grad_enabled() or _in_reentrant_checkpoint():
        return False
    if torch.compiler.is_compiling():
        # The compiler has no guard for that state, so the graph checks it each time it runs.
        _refuse_custom_function(x)
    return True


class _Norm(Module):
    _initial_weight = 1.0
    weight: Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("hidden_size", hidden_size)
        check_eps("eps", eps)
        if not (optional_dtype(dtype) or torch.float32).is_floating_point:
            raise wrong_type("dtype", dtype, "float32, bfloat16 or float16")
        if not isinstance(elementwise_affine, bool):
            raise wrong_type("elementwise_affine", elementwise_affine, "True or False")
        initial = torch.full((hidden_size,), self._initial_weight, device=device, dtype=dtype)
        self.register_parameter("weight", Parameter(initial) if elementwise_affine else None)
        self._hidden_size = hidden_size
        self.variance_epsilon = eps

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, self._initial_weight)

    def extra_repr(self) -> str:
        affine = ", elementwise_affine=False" if self.weight is None else ""
        return f"{self._width()}, eps={self.variance_epsilon}{affine}"

    def _width(self) -> int:
        return self._hidden_size if self.weight is None else self.weight.shape[0]

    def _weight_for(self, x: Tensor) -> Parameter | None:
        """The operators check x's width against a weight. Without one, only the module knows it."""
        weight = self.weight
        if weight is None and isinstance(x, Tensor) and x.shape[-1:] != (self._hidden_size,):
            raise ValueError(f"x has shape {list(x.shape)}; its last dimension must be {self._hidden_size}")
        return weight


class LayerNorm(_Norm):
    """LayerNorm over the last dimension, with fp32 parameters by default. It overwrites nothing."""

    bias: Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(hidden_size, eps, elementwise_affine=elementwise_affine, device=device, dtype=dtype)
        self.register_parameter(
            "bias", None if self.weight is None else Parameter(torch.zeros_like(self.weight))
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layernorm(x, self._weight_for(x), self.bias, self.variance_epsilon)


def _check_rank(rank: int, group: Group, x: Tensor) -> None:
    own_rank = name_group(group, x)[1]
    if rank != own_rank:
        raise ValueError(f"rank is {rank}; it must be {own_rank}, this process's place in the group")


class _ResidualNorm(_Norm):
    """An RMSNorm with a residual add, alone or fused with a collective.

    The fusions overwrite nothing, and run their collective even without a residual. `rank` counts within
    `group`, which is a process group or the global ranks of one. `max_sm_to_use` and
    `trigger_completion_at_end` steer other libraries' scheduling, and have no effect here.
    """

    _zero_centered = False

    def forward(
        self, x: Tensor, residual: Tensor | None = None, inplace: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns `norm(x)`, or with a residual `(norm(x + residual), x + residual)`.

        With `inplace`, x gets the norm and `residual` the sum, which raises if a gradient is needed.
        """
        weight, eps, zero_centered = self._weight_for(x), self.variance_epsilon, self._zero_centered
        if residual is None:
            return ops.rmsnorm(x, weight, eps, out=x if inplace else None, zero_centered=zero_centered)
        if not inplace:
            return ops.add_rmsnorm(x, residual, weight, eps, zero_centered=zero_centered)
        (ops.gemma_fused_add_rmsnorm if zero_centered else ops.fused_add_rmsnorm)(x, residual, weight, eps)
        return x, residual

    def forward_with_allreduce_fusion(
        self,
        rank: int,
        group: Group,
        x: Tensor,
        residual: Tensor | None = None,
        fuse_block_quant_fp8: bool = False,
        residual_reduce_scattered: bool = False,
        max_sm_to_use: int | None = None,
        trigger_completion_at_end: bool = False,
        has_partial_norm_out: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """`allreduce_residual_rmsnorm`: returns `(y, residual, scale, partial_y)`."""
        _check_rank(rank, group, x)
        return ops.allreduce_residual_rmsnorm(
            *(x, residual, self._weight_for(x), group, self.variance_epsilon),
            zero_centered=self._zero_centered,
            block_quant_fp8=fuse_block_quant_fp8,
            residual_reduce_scattered=residual_reduce_scattered,
            has_partial_norm_out=has_partial_norm_out,
        )

    def forward_with_reducescatter_fusion(
        self,
        rank: int,
        group: Group,
        x: Tensor,
        residual: Tensor | None = None,
        fuse_block_quant_fp8: bool = False,
        add_in: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`reducescatter_residual_rmsnorm`: returns `(y, residual, scale)`."""
        _check_rank(rank, group, x)
        return ops.reducescatter_residual_rmsnorm(
            *(x, residual, self._weight_for(x), group, self.variance_epsilon),
            zero_centered=self._zero_centered,
            block_quant_fp8=fuse_block_quant_fp8,
            add_in=add_in,
        )


class RMSNorm(_ResidualNorm):
    """RMSNorm over the last dimension, with an optional residual add."""


def _load_weight(param: Tensor, loaded_weight: Tensor) -> None:
    if loaded_weight.shape != param.shape:
        raise ValueError(
            f"loaded_weight has shape {list(loaded_weight.shape)}; it must have {list(param.shape)}"
        )
    with torch.no_grad():
        param.copy_(loaded_weight)


class GemmaRMSNorm(_ResidualNorm):
    """RMSNorm with the gain `1 + weight`, and a weight that starts at 0.

    `weight.weight_loader(param, loaded_weight)` checks the shape and copies a checkpoint's tensor in.
    """

    _initial_weight = 0.0
    _zero_centered = True

    @property
    def gemma_weight(self) -> Tensor | None:
        """`1 + weight`, computed on each access. The forward does not use it: its kernel adds in fp32."""
        return None if self.weight is None else self.weight + 1

    # Assigning, converting, loading and copying can each make a new Parameter, which needs the loader again.

    def _attach_loader(self) -> None:
        if self.weight is not None:
            vars(self.weight).setdefault("weight_loader", _load_weight)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight":
            self._attach_loader()

    @CONVERT.override
    def _convert(self, *args: Any, **kwargs: Any) -> "GemmaRMSNorm":
        CONVERT.of(super())(*args, **kwargs)
        self._attach_loader()
        return self

    @LOAD_STATE.override
    def _load(self, *args: Any, **kwargs: Any) -> None:
        LOAD_STATE.of(super())(*args, **kwargs)
        self._attach_loader()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach_loader()


class FusedRMSNorm(Module):
    """Runs two `RMSNorm` modules, such as MLA's q and kv norms, in one launch. Each keeps its own eps."""

    def __init__(self, q_a_norm: RMSNorm, kv_a_norm: RMSNorm) -> None:
        super().__init__()
        for name, norm in (("q_a_norm", q_a_norm), ("kv_a_norm", kv_a_norm)):
            if not isinstance(norm, RMSNorm):
                raise TypeError(f"{name} is a {type(norm).__name__}; it must be a turbofan.nn.RMSNorm")
        self.q_a_norm = q_a_norm
        self.kv_a_norm = kv_a_norm

    @property
    def weight_q_a(self) -> Parameter | None:
        return self.q_a_norm.weight

    @property
    def weight_kv_a(self) -> Parameter | None:
        return self.kv_a_norm.weight

    def forward(
        self,
        input_q_a: Tensor,
        input_kv_a: Tensor,
        output_q_a: Tensor | None = None,
        output_kv_a: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the two normalised tensors.

        A given output is written and its input left alone; that raises when a gradient is needed. An
        input without an output is overwritten when grad mode is off, and left alone when it is on. The
        first pass of a reentrant checkpoint counts as on, because its inputs are used again.
        """
        if _serving(input_q_a):
            output_q_a = input_q_a if output_q_a is None else output_q_a
            output_kv_a = input_kv_a if output_kv_a is None else output_kv_a
        return ops.dual_rmsnorm(
            *(input_q_a, self.q_a_norm._weight_for(input_q_a)),
            *(input_kv_a, self.kv_a_norm._weight_for(input_kv_a)),
            eps1=self.q_a_norm.variance_epsilon,
            eps2=self.kv_a_norm.variance_epsilon,
            out1=output_q_a,
            out2=output_kv_a,
        )

    def forward_with_allgather_fusion(
        self,
        rank: int,
        group: Group,
        qkv: Tensor,
        total_num_tokens: int,
        fuse_block_quant_fp8: bool = False,
        trigger_completion_at_end: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """`allgather_dual_rmsnorm`: returns `(gathered, q, kv, scale)`, and leaves qkv alone.

        `rank` counts within `group`. `trigger_completion_at_end` has no effect.
        """
        _check_rank(rank, group, qkv)
        return ops.allgather_dual_rmsnorm(
            *(qkv, total_num_tokens, self.weight_q_a, self.weight_kv_a, group),
            eps_q=self.q_a_norm.variance_epsilon,
            eps_kv=self.kv_a_norm.variance_epsilon,
            block_quant_fp8=fuse_block_quant_fp8,
            q_size=self.q_a_norm._width(),
            kv_size=self.kv_a_norm._width(),
        )
