"""Linear layers as stages of a chain, and several with one input as a single product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import Linear, Module

from .._float8_linear import Float8Linear
from ..ops._linear.chain import Layer, join_stack
from .plain import autocast_dtype, is_ordinary, is_unobserved

_FORWARD, _FP8_FORWARD = Linear.forward, Float8Linear.forward


def is_stock_linear(module: Module) -> bool:
    return type(module) is Linear and Linear.forward is _FORWARD


def layer_of(module: Any, x: Tensor) -> Layer | None:
    """What a call of the module would do, or None if it has to be called: for a hook or an adapter, say."""
    is_fp8 = type(module) is Float8Linear and Float8Linear.forward is _FP8_FORWARD
    if not (is_fp8 or is_stock_linear(module)) or not is_unobserved(module):
        return None
    weight, bias = module.weight, module.bias
    if not (is_ordinary(weight) and (bias is None or is_ordinary(bias))):
        return None
    return module._describe(x) if is_fp8 else Layer(weight, bias)


def layers_of(modules: Sequence[Module], x: Tensor) -> list[Layer] | None:
    """Only if all can be described, and have x's device and, but for autocast, its dtype."""
    if not is_ordinary(x):
        return None
    layers, casts = [], autocast_dtype(x) is not None
    for module in modules:
        layer = layer_of(module, x)
        if layer is None or layer.weight.device != x.device or not (casts or layer.weight.dtype == x.dtype):
            return None
        layers.append(layer)
    return layers


def cast(layer: Layer, dtype: torch.dtype) -> Layer:
    if layer.weight.dtype == dtype:
        return layer
    return layer._replace(
        weight=layer.weight.to(dtype), bias=None if layer.bias is None else layer.bias.to(dtype)
    )


def gains_from_stacking(layers: Sequence[Layer], x: Tensor) -> bool:
    """One product spares the adds of x's gradients, but copies the weights in each pass.

    So they must be at most half of x's size, unless each call copies them anyway, to cast or quantise them.
    """
    first = layers[0]
    if any(_traits(layer) != _traits(first) for layer in layers) or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    if first.recipe != "none":
        return True
    size = sum([layer.weight.numel() for layer in layers])
    is_cast = autocast_dtype(x) not in (None, first.weight.dtype)
    return bool(statically_known_true(x.numel() >= (size if is_cast else 2 * size)))


def outweighs(module: Module, x: Tensor) -> bool:
    """Rules out `gains_from_stacking` at once for a few tokens, whose time is the host's."""
    if type(module) is not Linear or torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    return x.numel() < module.in_features * module.out_features


def _traits(layer: Layer) -> tuple[object, ...]:
    delay = layer.history is None, layer.most_recent, layer.margin  # a stack has its first layer's history
    return layer.recipe, layer.variant, *delay, layer.bias is None, layer.weight.requires_grad


def stack(layers: Sequence[Layer], dtype: torch.dtype, groups: int = 1) -> Layer:
    """The layer whose result has, for each group in turn, that group's share of each layer's features."""
    if len(layers) == 1:
        return cast(layers[0], dtype)
    weights = [layer.weight for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return layers[0]._replace(
        weight=join_stack(weights, groups, dtype),
        bias=join_stack(biases, groups, dtype) if biases else None,
        stack=(weights, groups),
    )
