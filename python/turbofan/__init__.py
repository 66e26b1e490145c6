"""Fused transformer operators for PyTorch training."""

import importlib
from typing import TYPE_CHECKING

from . import _dtensor, _flops, nn  # noqa: F401
from .ops import (
    Float8QuantConfig,
    Format,
    ScaleDtype,
    ScalingGranularity,
    ScalingStrategy,
    add_layernorm,
    add_rmsnorm,
    allgather_dual_rmsnorm,
    allreduce_residual_rmsnorm,
    attention_backend,
    dequantize_fp8,
    dequantize_mxfp4,
    dual_rmsnorm,
    enable_peer_memory,
    flash_attn_fp8_func,
    flash_attn_fp8_usp_func,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_usp_func,
    flash_attn_varlen_func,
    flash_attn_varlen_usp_func,
    fp8_linear,
    fused_add_rmsnorm,
    gemma_add_rmsnorm,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    mxfp4_linear,
    quantize_fp8,
    quantize_mxfp4,
    reducescatter_residual_rmsnorm,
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
    "add_layernorm",
    "add_rmsnorm",
    "allgather_dual_rmsnorm",
    "allreduce_residual_rmsnorm",
    "attention_backend",
    "dequantize_fp8",
    "dequantize_mxfp4",
    "dual_rmsnorm",
    "enable_peer_memory",
    "flash_attn_fp8_func",
    "flash_attn_fp8_usp_func",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_usp_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_usp_func",
    "fp8_linear",
    "fused_add_rmsnorm",
    "gemma_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "mxfp4_linear",
    "nn",
    "quantize_fp8",
    "quantize_mxfp4",
    "reducescatter_residual_rmsnorm",
    "rmsnorm",
    "scaled_softmax",
]

if TYPE_CHECKING:
    from . import hf as hf
else:

    def __getattr__(name):
        """`turbofan.hf` imports transformers, so it waits for its first use."""
        if name == "hf":
            return importlib.import_module(".hf", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
