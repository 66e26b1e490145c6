"""The operators. All are differentiable unless they write in place, and work under torch.compile."""

from ._attention import (
    attention_backend,
    flash_attn_fp8_func,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)
from ._fp8_config import Float8QuantConfig, Format, ScaleDtype, ScalingGranularity, ScalingStrategy
from ._norm import (
    add_rmsnorm,
    dual_rmsnorm,
    fused_add_rmsnorm,
    gemma_add_rmsnorm,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
)
from ._softmax import scaled_softmax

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
    "rmsnorm",
    "scaled_softmax",
]
