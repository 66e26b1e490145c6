"""Fused transformer operators for PyTorch training."""

from . import nn
from .ops import (
    Float8QuantConfig,
    Format,
    ScaleDtype,
    ScalingGranularity,
    ScalingStrategy,
    add_rmsnorm,
    attention_backend,
    dual_rmsnorm,
    flash_attn_fp8_func,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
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
    "Float8QuantConfig",
    "Format",
    "ScaleDtype",
    "ScalingGranularity",
    "ScalingStrategy",
    "add_rmsnorm",
    "attention_backend",
    "dual_rmsnorm",
    "flash_attn_fp8_func",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "fused_add_rmsnorm",
    "gemma_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "nn",
    "rmsnorm",
    "scaled_softmax",
]
