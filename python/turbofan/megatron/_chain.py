"""Megatron's linear layers, fused with the norms, GLU and residual adds around them.

Each function is one autograd node. It reads the layers' parameters and settings, and never calls them. A row
layer's sum over ranks stays outside, with whatever follows it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.nn import Module

from .._compat.megatron import may_be_sharded
from .._compat.megatron_linear import GATHERED_PARAMETERS
from .._compat.torch import may_be_hooked
from ..ops import layernorm, rmsnorm
from ..ops._linear.chain import Glu, Layer, Norm, run_chain
from ._linear import DTYPES, FusableLinear
from ._main_grad import main_grad_handle

__all__ = ["Glu", "Norm", "can_chain", "layer_tail", "mlp", "norm_linear", "project"]

_CAN_WAIT = GATHERED_PARAMETERS.applies and not GATHERED_PARAMETERS.missing
_wait_for = GATHERED_PARAMETERS.get(lambda parameters: None)


def can_chain(*layers: Module) -> bool:
    """Whether the functions below do all that these layers' own forwards would."""
    return all(isinstance(layer, FusableLinear) and _is_ordinary(layer) for layer in layers)


def _is_ordinary(layer: Any) -> bool:
    weight, config = layer.weight, layer.config
    if isinstance(layer, tensor_parallel.RowParallelLinear):
        has_plain_ends = layer.input_is_parallel
    else:
        has_plain_ends = not layer.gather_output and getattr(layer, "output_dtype", None) is None
    return (
        has_plain_ends
        and type(weight) is torch.nn.Parameter
        and weight.dtype in DTYPES
        and not (may_be_sharded(weight) or weight.is_meta or torch.is_autocast_enabled(weight.device.type))
        and not (layer.explicit_expert_comm or config.defer_embedding_wgrad_compute or config.cpu_offloading)
        and not getattr(config, "batch_invariant_mode", False)
        and getattr(layer, "gtp_remat_size", 1) == 1
        and (_CAN_WAIT or not may_be_hooked(layer, ""))
    )


def norm_linear(x: Tensor, norm: Norm, linear: Any) -> tuple[Tensor, Tensor]:
    """`linear(norm(x))`, and x as the residual, whose gradient the norm's backward kernel adds."""
    layer = _layer_of(linear, None if linear.skip_bias_add else linear.bias)
    return _run(x, linear, [layer], norm, returns_stream=True)


def mlp(
    x: Tensor, fc1: Any, glu: Glu, fc2: Any, *, norm: Norm | None = None, residual: bool = False
) -> Tensor:
    """`fc2(glu(fc1(norm(x))))` without fc2's bias; with `residual`, plus that bias and x."""
    if residual:
        return _residual_mlp(x, None, norm, fc1, glu, fc2)
    y, _ = _run(x, fc1, [_layer_of(fc1, fc1.bias), _layer_of(fc2, None)], norm, glu=glu)
    return _summed_over_ranks(y, fc2)


def project(context: Tensor, proj: Any, residual: Tensor) -> Tensor:
    """`residual + proj(context)`, with proj's bias."""
    if _can_add_in_gemm(residual, proj):
        return _run(context, None, [_layer_of(proj, proj.bias)], None, residual=residual, adds_stream=True)[0]
    return _added(_run(context, None, [_layer_of(proj, None)], None)[0], proj, residual)


def layer_tail(
    context: Tensor, proj: Any, residual: Tensor, norm: Norm, fc1: Any, glu: Glu, fc2: Any
) -> Tensor:
    """`mlp(residual + proj(context), ..., residual=True)`, with proj's bias."""
    if _can_add_in_gemm(residual, proj) and _can_add_in_gemm(residual, fc2):
        layers = [_layer_of(layer, layer.bias) for layer in (proj, fc1, fc2)]
        return _run(context, fc1, layers, norm, glu=glu, residual=residual, adds_stream=True)[0]
    partial, _ = _run(context, None, [_layer_of(proj, None)], None)
    x = _summed_over_ranks(partial, proj)
    if proj.bias is not None:
        x, residual = (x + proj.bias, residual) if x.dtype == residual.dtype else (x, residual + proj.bias)
    return _residual_mlp(x, residual, norm, fc1, glu, fc2)


def _residual_mlp(
    x: Tensor, residual: Tensor | None, norm: Norm | None, fc1: Any, glu: Glu, fc2: Any
) -> Tensor:
    """Of `x + residual`."""
    is_fused = _can_add_in_gemm(x if residual is None else residual, fc2)
    layers = [_layer_of(fc1, fc1.bias), _layer_of(fc2, fc2.bias if is_fused else None)]
    y, stream = _run(
        x, fc1, layers, norm, glu=glu, residual=residual, adds_stream=is_fused, returns_stream=not is_fused
    )
    return y if is_fused else _added(y, fc2, stream)


def _added(partial: Tensor, row: Any, stream: Tensor) -> Tensor:
    """`partial` is this rank's product of `row`, without the bias."""
    y = _summed_over_ranks(partial, row)
    return stream + (y if row.bias is None else y.to(stream.dtype) + row.bias)


def _can_add_in_gemm(stream: Tensor, row: Any) -> bool:
    return bool(stream.dtype == row.weight.dtype and (row.tp_group is None or row.tp_group.size() == 1))


def _summed_over_ranks(y: Tensor, row: Any) -> Tensor:
    if row.tp_group is None or row.tp_group.size() == 1:
        return y
    if row.sequence_parallel:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(y, group=row.tp_group)  # type: ignore[no-any-return]
    return tensor_parallel.reduce_from_tensor_model_parallel_region(y, group=row.tp_group)  # type: ignore[no-any-return]


def _layer_of(linear: Any, bias: Tensor | None) -> Layer:
    """With overlap_param_gather, the module's hook would have waited for its parameters."""
    weight = linear.weight
    _wait_for((weight, linear.bias))
    main_grad = main_grad_handle(weight) if linear.gradient_accumulation_fusion else None
    return linear._describe(weight, bias, main_grad)  # type: ignore[no-any-return]


def _run(
    x: Tensor,
    column: Any,
    layers: Sequence[Layer],
    norm: Norm | None,
    *,
    returns_stream: bool = False,
    **stages: Any,
) -> tuple[Tensor, Tensor]:
    """The result, and the stream if that is asked for. `column` is the layer that follows the norm."""
    stream, dtype = x, layers[0].weight.dtype
    if norm is not None:
        _wait_for((norm.weight, norm.bias))
        if x.dtype == torch.float32 != dtype:  # a norm's result has its input's dtype
            x, norm, returns_stream = _apply_norm(x, norm).to(dtype), None, False
    if column is not None and (column.allreduce_dgrad or column.sequence_parallel):
        stages |= {"group": column.tp_group, "split_tokens": column.sequence_parallel}
    # With no norm's kernel or no gradient to add, x itself does as well.
    is_sum = stages.get("residual") is not None
    returns_stream = returns_stream and norm is not None and (x.requires_grad or is_sum)
    results = run_chain(x, layers, norm=norm, returns_stream=returns_stream, **stages)
    return results[0], results[1] if returns_stream else stream


def _apply_norm(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return rmsnorm(x, norm.weight, norm.eps, zero_centered=norm.zero_centered)
    return layernorm(x, norm.weight, norm.bias, norm.eps, zero_centered=norm.zero_centered)
