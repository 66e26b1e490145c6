"""Megatron's embedding, with a backward that adds only its tokens' rows to `main_grad`.

Megatron's own does that for an untied weight and 3073 to 8192 tokens, and else makes a dense gradient.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._compat import Function
from .._compat.megatron_linear import EMBEDDING_FUSION, FUSED_EMBEDDING
from .._compat.torch import may_have_gradient_hook
from ..ops._dispatch import operator
from ._handles import find_handle
from ._linear import DTYPES
from ._main_grad import main_grad_handle

_embedding: Callable[..., Tensor] = operator("_embedding")


def install() -> None:
    FUSED_EMBEDDING.wrap(_on_our_kernels)
    EMBEDDING_FUSION.wrap(_also_if_tied)


def _handle_of(weight: Any) -> Tensor | None:
    """None if the lookup is not for us."""
    if torch.compiler.is_compiling() or type(weight) is not torch.nn.Parameter or weight.dtype not in DTYPES:
        return None
    number, handle = main_grad_handle(weight), find_handle(weight)
    return number if handle is not None and handle.is_in_ddp and not may_have_gradient_hook(weight) else None


def _on_our_kernels(stock: Any) -> object:
    def apply(tokens: Tensor, weight: Tensor) -> Any:
        handle = _handle_of(weight)
        return stock.apply(tokens, weight) if handle is None else _embedding(weight, tokens, handle)

    return SimpleNamespace(apply=apply)


def _also_if_tied(fuses: Function) -> Function:
    """Megatron's hook adds a tied weight's placeholder, so it still adds the gradients of other uses."""

    @functools.wraps(fuses)
    def wrapper(embedding: Any, weight: Tensor) -> bool:
        return fuses(embedding, weight) or (
            embedding.config.gradient_accumulation_fusion
            and weight is embedding.weight
            and _handle_of(weight) is not None
        )

    return wrapper
