"""Megatron's self attention, with the QKV split, the q and k norms and RoPE in one kernel."""

from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from .._compat.megatron import RECOMPUTED_ATTENTION
from ._mask import Mask
from ._plain import is_training_call, is_unpatched, know
from ._rope import can_split_qkv, split_qkv

Angles = Tensor | tuple[Tensor, Tensor] | None

_CAN_RECOMPUTE = not RECOMPUTED_ATTENTION.missing


class FusedSelfAttention(SelfAttention):  # type: ignore[misc]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_training_call(args, kwargs) and self.can_attend(kwargs.get("rotary_pos_emb")):
            return self._project_and_attend(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def _project_and_attend(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.linear_proj(self.attend(self.linear_qkv(hidden_states)[0], *args, **kwargs))

    def can_attend(self, rotary_pos_emb: Angles) -> bool:
        config = self.config
        return (
            not config.fine_grained_activation_offloading
            # Megatron has no angles for this layout, and says so.
            and (rotary_pos_emb is None or getattr(config, "attention_cp_layout", None) != "contiguous")
            and (_CAN_RECOMPUTE or not self.checkpoint_core_attention)
            and is_unpatched(self, FusedSelfAttention)
            and can_split_qkv(self, rotary_pos_emb)
        )

    def attend(
        self,
        mixed_qkv: Tensor,
        attention_mask: Mask = None,
        *,
        rotary_pos_emb: Angles = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        **_: object,
    ) -> Tensor:
        """All that lies between `linear_qkv` and `linear_proj`."""
        if self.config.no_rope_freq and self.config.no_rope_freq[self.layer_number - 1]:
            rotary_pos_emb = None
        # Under dynamic context parallelism, each packed microbatch names its own ranks.
        ranks = getattr(packed_seq_params, "cp_group", None) or self.pg_collection.cp
        q, k, v = split_qkv(self, mixed_qkv, rotary_pos_emb, packed_seq_params, ranks)
        is_packed = packed_seq_params is not None and packed_seq_params.qkv_format == "thd"
        if is_packed:
            q, k, v = q.squeeze(1), k.squeeze(1), v.squeeze(1)
        is_recomputed = self.checkpoint_core_attention and self.training
        context: Tensor = (RECOMPUTED_ATTENTION.of(self) if is_recomputed else self.core_attention)(
            *(q, k, v, attention_mask),
            attn_mask_type=self.attn_mask_type,
            attention_bias=attention_bias,
            packed_seq_params=packed_seq_params,
        )
        return context.reshape(context.shape[0], 1, -1) if is_packed else context


know(
    FusedSelfAttention,
    "get_query_key_value_tensors",
    "forward_pre_attn_and_core_attn",
    "forward_post_core_attn",
)
