"""Fused transformer operators for PyTorch training."""

from . import nn
from .ops import (
    add_rmsnorm,
    dual_rmsnorm,
    flash_attn_func,
    fused_add_rmsnorm,
    gemma_add_rmsnorm,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
    scaled_softmax,
)

__version__ = "0.1.0"

__all__ = [
    "add_rmsnorm",
    "dual_rmsnorm",
    "flash_attn_func",
    "fused_add_rmsnorm",
    "gemma_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "nn",
    "rmsnorm",
    "scaled_softmax",
]
