"""Megatron's core-attention slot, filled by `flash_attn_func`."""

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention

from ..ops import flash_attn_func
from ._mask import resolve_causal
from ._settings import refuse, require_settings

_NAME = "TurboLocalAttention"

_SUPPORTED_SETTINGS = {
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "qk_clip": False,
    "log_max_attention_logit": False,
    "context_parallel_size": 1,
    "dynamic_context_parallel": False,
    "hybrid_context_parallel": False,
    "fp8": None,
    "fp4": None,
    "fp8_dot_product_attention": False,
    "fp8_multi_head_attention": False,
    "batch_invariant_mode": False,
}


class TurboLocalAttention(torch.nn.Module):
    """Fused attention in place of Megatron's `DotProductAttention`, with the same arguments.

    What the kernels cannot honour raises NotImplementedError: here if the config asks for it, else in
    the call. Head counts and head sizes are read from the tensors, so tensor parallelism and MLA's
    `k_channels` and `v_channels` need no set-up; `cp_comm_type` means nothing without context parallelism.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
    ) -> None:
        super().__init__()
        require_settings(_NAME, config, _SUPPORTED_SETTINGS)
        dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        if dropout != 0:
            refuse(_NAME, "attention_dropout", dropout, "set attention_dropout=0.0 (the default is 0.1)")
        if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number):
            refuse(_NAME, "window_size", config.window_size, "set window_size=None in the config")
        cp_group = getattr(pg_collection, "cp", None)
        if cp_group is not None and cp_group.size() > 1:
            refuse(_NAME, "pg_collection.cp.size()", cp_group.size(), "use context_parallel_size=1")

        self.config = config
        self.layer_number = layer_number
        self.attn_mask_type = attn_mask_type
        self.attention_type = attention_type
        # apply_query_key_layer_scaling divides by the layer number and multiplies back: no net effect.
        self.softmax_scale = softmax_scale
        self.deterministic: bool = config.deterministic_mode

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> torch.Tensor:
        """query `[sq, b, h, d]`, key `[sk, b, hk, d]`, value `[sk, b, hk, dv]` -> `[sq, b, h * dv]`."""
        if packed_seq_params is not None:
            raise NotImplementedError(f"{_NAME} does not support packed_seq_params; pass unpacked batches")
        if attention_bias is not None:
            raise NotImplementedError(f"{_NAME} does not support attention_bias; pass attention_bias=None")
        if self.deterministic and query.is_cuda:
            refuse(f"On a GPU, {_NAME}", "deterministic_mode", True, "set deterministic_mode=False")
        if not query.dim() == key.dim() == value.dim() == 4:
            raise ValueError(
                "query, key and value must be [sequence, batch, heads, head size], but have "
                f"{query.dim()}, {key.dim()} and {value.dim()} dimensions"
            )

        sq, batch, heads, _ = query.shape
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
        causal = resolve_causal(attention_mask, mask_type, (batch, heads, sq, key.shape[0]))
        # The kernels follow the strides and the output keeps query's memory order: no transpose copies.
        out: torch.Tensor = flash_attn_func(
            query.transpose(0, 1),
            key.transpose(0, 1),
            value.transpose(0, 1),
            softmax_scale=self.softmax_scale,
            causal=causal,
            deterministic=self.deterministic,
        )
        return out.transpose(0, 1).flatten(2)
