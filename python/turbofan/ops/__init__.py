"""The operators. All work under torch.compile, and have gradients unless they write in place or quantise."""

from ._attention import (
    attention_backend,
    flash_attn_fp8_func,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)
from ._collective import allgather_dual_rmsnorm, allreduce_residual_rmsnorm, reducescatter_residual_rmsnorm
from ._collective.peer_memory import enable_peer_memory
from ._fp8_config import Float8QuantConfig, Format, ScaleDtype, ScalingGranularity, ScalingStrategy
from ._linear import fp8_linear, mxfp4_linear
from ._norm import (
    add_layernorm,
    add_rmsnorm,
    dual_rmsnorm,
    fused_add_rmsnorm,
    gemma_add_rmsnorm,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
)
from ._quantize import dequantize_fp8, dequantize_mxfp4, quantize_fp8, quantize_mxfp4
from ._softmax import scaled_softmax
from ._usp import flash_attn_fp8_usp_func, flash_attn_usp_func, flash_attn_varlen_usp_func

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
    "quantize_fp8",
    "quantize_mxfp4",
    "reducescatter_residual_rmsnorm",
    "rmsnorm",
    "scaled_softmax",
]
