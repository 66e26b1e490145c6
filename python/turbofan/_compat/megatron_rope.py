"""Megatron's rotary embeddings: where it applies them, and where it calls Transformer Engine for that."""

import inspect

from . import Name, Patch, Row, look_up
from .megatron import MEGATRON

_EMBEDDINGS = "megatron.core.models.common.embeddings"
_APPLY = f"{_EMBEDDINGS}.rope_utils:apply_rotary_pos_emb"
_ATTENTION = "megatron.core.transformer.attention"
_MLA = "megatron.core.transformer.multi_latent_attention"

YARN_FACTOR = Name(
    MEGATRON,
    f"{_EMBEDDINGS}.yarn_rotary_pos_embedding:_yarn_get_concentration_factor_from_config",
    symptom="The fused QKV split leaves out YaRN's scale.",
    if_gone="Megatron splits and turns q and k itself.",
)
TABLE_KIND_BY_MAX_SEQLEN = Row(
    MEGATRON,
    _APPLY,
    when=lambda: "max_seqlen" in inspect.signature(look_up(_APPLY, lambda: None)).parameters,
    symptom="A table that is longer than the longest packed sequence, but not as long as all, is misread.",
)

# ---- For install()

APPLY_ROPE = Patch(
    MEGATRON,
    _APPLY,
    everywhere=True,
    symptom="apply_rope_fusion leaves YaRN, mRoPE and tables with a row for each packed token unfused.",
)
FUSED_ROPE = Patch(
    MEGATRON,
    f"{_EMBEDDINGS}.rope_utils:fused_apply_rotary_pos_emb",
    symptom="A config with apply_rope_fusion asks for Transformer Engine.",
)
FUSED_PACKED_ROPE = Patch(
    MEGATRON,
    f"{_EMBEDDINGS}.rope_utils:fused_apply_rotary_pos_emb_thd",
    symptom="apply_rope_fusion on packed sequences asks for Transformer Engine.",
)
INTERLEAVED_ROPE_CHECK = Patch(
    MEGATRON,
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    symptom="A config with apply_rope_fusion and rotary_interleaved asks for Transformer Engine's version.",
)
MLA_QUERY_ROPE = Patch(
    MEGATRON, f"{_MLA}:fused_apply_mla_rope_for_q", symptom="MLA's fused RoPE of the queries needs Triton."
)
MLA_KEY_ROPE = Patch(
    MEGATRON, f"{_MLA}:fused_apply_mla_rope_for_kv", symptom="MLA's fused RoPE of the keys needs Triton."
)
QKV_ROPE = Patch(
    MEGATRON,
    f"{_ATTENTION}:apply_fused_qkv_rotary_pos_emb",
    adds=True,
    symptom="fused_single_qkv_rope calls Transformer Engine.",
)
QKV_NORM_ROPE = Patch(
    MEGATRON,
    f"{_ATTENTION}:fused_qkv_qknorm_rope",
    since=(0, 21),
    symptom="fused_single_qkv_rope with q and k norms needs Triton.",
)
CAN_FUSE_QKV = Patch(
    MEGATRON,
    f"{_ATTENTION}:Attention._can_fuse_qk_norm_rope",
    since=(0, 21),
    needs=QKV_NORM_ROPE,
    symptom="fused_single_qkv_rope is refused without Transformer Engine's norms.",
)
ENGINES_QKV_ROPE = Patch(
    MEGATRON,
    f"{_ATTENTION}:HAVE_FUSED_QKV_ROPE",
    symptom="With Transformer Engine, fused_single_qkv_rope ignores YaRN and rotary_interleaved.",
)
