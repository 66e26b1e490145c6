"""Megatron's core-attention slot, filled by `flash_attn_func`."""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint

from ..ops import flash_attn_fp8_func, flash_attn_func, flash_attn_varlen_func
from ..ops._attention import _flash_attn_varlen_fp8_func
from ._mask import is_causal, read_mask
from ._settings import refuse, require_quantizing_provider, require_settings, stays_in_bf16

_NAME = "TurboLocalAttention"

_SUPPORTED_SETTINGS = {
    "qk_clip": False,
    "log_max_attention_logit": False,
    "context_parallel_size": 1,
    "dynamic_context_parallel": False,
    "hybrid_context_parallel": False,
    "fp8_multi_head_attention": False,
    "batch_invariant_mode": False,
}


class TurboLocalAttention(torch.nn.Module):
    """Fused attention in place of Megatron's `DotProductAttention`, with the same arguments.

    What the kernels cannot honour raises NotImplementedError: here if the config asks for it, else in
    the call. Head counts and head sizes are read from the tensors, so tensor parallelism and MLA's
    `k_channels` and `v_channels` need no set-up; `cp_comm_type` means nothing without context parallelism.

    With `fp8`, which None takes from `config.fp8_dot_product_attention`, it is `flash_attn_fp8_func`,
    except in the layers that `first_last_layers_bf16` names.
    """

    _beside_quantized_linears = False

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
        *,
        fp8: bool | None = None,
    ) -> None:
        super().__init__()
        require_settings(_NAME, config, _SUPPORTED_SETTINGS)
        if fp8 is not None and not isinstance(fp8, bool):
            raise TypeError(f"fp8 is {fp8!r}; it must be True, False or None")
        self.fp8: bool = config.fp8_dot_product_attention if fp8 is None else fp8
        if fp8 is None and not self.fp8 and not self._beside_quantized_linears:
            require_quantizing_provider(_NAME, config)
        self.fp8 = self.fp8 and not stays_in_bf16(config, layer_number - 1)
        self.softmax_type: str = getattr(config, "softmax_type", "vanilla")
        if self.softmax_type not in ("vanilla", "off-by-one", "learnable"):
            refuse(
                _NAME,
                "softmax_type",
                self.softmax_type,
                "set softmax_type='vanilla', 'off-by-one' or 'learnable'",
            )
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
        self.dropout: float = config.attention_dropout if attention_dropout is None else attention_dropout
        self.softcap: float = getattr(config, "attn_logit_softcapping", None) or 0.0
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window_size = tuple(config.window_size) if has_window else (-1, -1)
        self.tp_group = getattr(pg_collection, "tp", None)
        self.softmax_offset = self._new_softmax_offset() if self.softmax_type == "learnable" else None

    def _new_softmax_offset(self) -> torch.nn.Parameter:
        """One sink for each local head, made as Megatron makes it, so that a seed gives the same."""
        config = self.config
        ranks = config.tensor_model_parallel_size if self.tp_group is None else self.tp_group.size()
        offset = torch.nn.Parameter(
            torch.empty(
                config.num_attention_heads // ranks,
                dtype=config.params_dtype,
                device=torch.cuda.current_device(),
            )
        )
        if config.perform_initialization:
            config.init_method(offset)
        tensor_parallel.set_tensor_model_parallel_attributes(offset, True, 0, 1)
        return offset

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Any:
        if self.softmax_offset is None:
            return {}
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=(metadata or {}).get("dp_cp_group"),
        )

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
        """query `[sq, b, h, d]`, key `[sk, b, hk, d]`, value `[sk, b, hk, dv]` -> `[sq, b, h * dv]`.

        With `packed_seq_params`, none of them has b.
        """
        rank, layout = (4, "sequence, batch") if packed_seq_params is None else (3, "tokens")
        if not query.dim() == key.dim() == value.dim() == rank:
            raise ValueError(
                f"query, key and value must be [{layout}, heads, head size], but have "
                f"{query.dim()}, {key.dim()} and {value.dim()} dimensions"
            )
        sq, sk, heads = query.shape[0], key.shape[0], query.shape[-2]
        dropout = self.dropout if self.training else 0.0
        causal = is_causal(self.attn_mask_type if attn_mask_type is None else attn_mask_type, sq, sk)
        options: dict[str, Any] = {
            "dropout_p": dropout,
            "softmax_scale": self.softmax_scale,
            "window_size": self.window_size,
            "deterministic": self.deterministic,
            "softcap": self.softcap,
            "sink": query.new_zeros(heads, dtype=torch.float32)
            if self.softmax_type == "off-by-one"
            else self.softmax_offset,
        }

        # Tensor-parallel ranks hold different heads, so each needs its own random numbers. Under sequence
        # parallelism Megatron's attention leaves the choice of generator to its caller.
        own_numbers = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if own_numbers else nullcontext():
            if packed_seq_params is not None:
                options |= _packing(packed_seq_params, attention_mask, attention_bias)
                out = (_flash_attn_varlen_fp8_func if self.fp8 else flash_attn_varlen_func)(
                    query, key, value, max_seqlen_q=sq, max_seqlen_k=sk, causal=causal, **options
                )
            else:
                mask = read_mask(attention_mask, (query.shape[1], heads, sq, sk))
                # The kernels follow the strides and the output keeps query's memory order: no copies.
                out = (flash_attn_fp8_func if self.fp8 else flash_attn_func)(
                    query.transpose(0, 1),
                    key.transpose(0, 1),
                    value.transpose(0, 1),
                    causal=causal or mask.causal,
                    mask=mask.visible,
                    bias=attention_bias,
                    **options,
                ).transpose(0, 1)
        return torch.flatten(out, -2)


def _packing(
    params: PackedSeqParams, mask: torch.Tensor | None, bias: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """flash_attn_varlen_func's offsets and lengths."""
    for name, given in (("attention_mask", mask), ("attention_bias", bias)):
        if given is not None:
            raise NotImplementedError(
                f"{_NAME} does not support {name} with packed_seq_params; pass {name}=None"
            )
    if params.qkv_format != "thd":
        refuse(_NAME, "packed_seq_params.qkv_format", params.qkv_format, "use 'thd', or no packed_seq_params")
    cp_group = getattr(params, "cp_group", None)
    cp_size = getattr(params, "local_cp_size", None) or (1 if cp_group is None else cp_group.size())
    if cp_size > 1:
        refuse(_NAME, "packed_seq_params.local_cp_size", cp_size, "use context_parallel_size=1")

    arguments = {}
    for side, real, padded in (
        ("q", params.cu_seqlens_q, params.cu_seqlens_q_padded),
        ("k", params.cu_seqlens_kv, params.cu_seqlens_kv_padded),
    ):
        if real is None:
            raise ValueError("packed_seq_params must have both cu_seqlens_q and cu_seqlens_kv")
        arguments[f"cu_seqlens_{side}"] = real if padded is None else padded
        if padded is not None:
            arguments[f"seqlens_{side}"] = real.diff()
    return arguments
