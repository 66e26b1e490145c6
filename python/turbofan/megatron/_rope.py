"""Megatron's QKV split, q and k norms and rotary embeddings, on Turbofan's kernel.

Megatron's tables hold angles, `[rows, b or 1, 1, r]`. The kernel takes their cosines and sines itself, and
finds a packed token's row from the offsets, so nothing is prepared or kept here.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import attention as stock_attention
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat import Function
from .._compat import megatron_rope as rows
from .._compat.megatron_linear import GATHERED_PARAMETERS
from .._compat.torch import may_be_hooked
from ..ops._dispatch import operator
from ._norm import TurboNorm
from ._plain import is_plain, know

Angles = Tensor | tuple[Tensor, Tensor] | None

_rope: Callable[..., list[Tensor]] = operator("_megatron_rope")
_yarn_factor = rows.YARN_FACTOR.get()
_KNOWS_YARN = not rows.YARN_FACTOR.missing
_GOES_BY_MAX_SEQLEN = rows.TABLE_KIND_BY_MAX_SEQLEN.applies
_wait_for = GATHERED_PARAMETERS.get(lambda parameters: None)
_CAN_WAIT = GATHERED_PARAMETERS.applies and not GATHERED_PARAMETERS.missing

know(IdentityOp)


def _packing(angles: Tensor, offsets: Tensor, max_seqlen: int | None, group: ProcessGroup) -> dict[str, Any]:
    """A table with more rows than the longest sequence has one for each packed token."""
    continues = bool(angles.shape[0] > max_seqlen) if _GOES_BY_MAX_SEQLEN and max_seqlen is not None else None
    return {"cu_seqlens": offsets, "cp_rank": group.rank(), "cp_size": group.size(), "continues": continues}


def _pairs(interleaved: bool) -> dict[str, bool]:
    return {"reads_adjacent": interleaved, "writes_adjacent": interleaved}


# ---- The fused projection


def _is_absent(norm: torch.nn.Module | None) -> bool:
    return norm is None or is_plain(norm, IdentityOp)


def _can_skip(norm: Any, dim: int) -> bool:
    return (
        is_plain(norm, TurboNorm)
        and norm.bias is None
        and norm.weight.shape[0] == dim
        and norm.is_whole(norm.weight)
        and (_CAN_WAIT or not may_be_hooked(norm, ""))
    )


def _can_norm(attention: Any) -> bool:
    q_norm, k_norm = attention.q_layernorm, attention.k_layernorm
    if _is_absent(q_norm) and _is_absent(k_norm):
        return True
    return (
        _can_skip(q_norm, attention.hidden_size_per_attention_head)
        and _can_skip(k_norm, attention.hidden_size_per_attention_head)
        and (q_norm.eps, q_norm.zero_centered) == (k_norm.eps, k_norm.zero_centered)
    )


def _can_turn(angles: Angles) -> bool:
    if isinstance(angles, tuple):
        return angles[0] is angles[1] and _can_turn(angles[0])
    return angles is None or (
        angles.dim() == 4
        and angles.shape[2] == 1
        and angles.dtype == torch.float32
        and not angles.requires_grad
        # Vision-language models put a function of their own there.
        and stock_attention.apply_rotary_pos_emb is rope_utils.apply_rotary_pos_emb
    )


def can_split_qkv(attention: Any, rotary_pos_emb: Angles) -> bool:
    """Whether `split_qkv` gives what this `SelfAttention` would make, outside inference."""
    config = attention.config
    return (
        _KNOWS_YARN
        and not (config.attention_output_gate or config.test_mode)
        and config.num_query_groups >= attention.world_size
        and _can_turn(rotary_pos_emb)
        and _can_norm(attention)
    )


def _offsets(padded: Tensor | None, real: Tensor) -> Tensor:
    return real if padded is None else padded


def split_qkv(
    attention: Any,
    mixed_qkv: Tensor,
    rotary_pos_emb: Angles,
    packed_seq_params: PackedSeqParams | None,
    cp_group: ProcessGroup,
) -> tuple[Tensor, Tensor, Tensor]:
    """`linear_qkv`'s output to q, k and v, each `[s, b, heads, d]`, with their norms and RoPE."""
    config, groups = attention.config, attention.num_query_groups_per_partition
    queries, dim = (
        attention.num_attention_heads_per_partition // groups,
        attention.hidden_size_per_attention_head,
    )
    qkv = mixed_qkv.view(*mixed_qkv.shape[:2], groups, (queries + 2) * dim)
    split: dict[str, Any] = {"group_queries": queries}
    if isinstance(norm := attention.q_layernorm, TurboNorm):
        gains = {"q_weight": norm.weight, "k_weight": attention.k_layernorm.weight}
        _wait_for(gains.values())
        split |= gains | {"eps": norm.eps, "zero_centered": norm.zero_centered}

    angles = rotary_pos_emb[0] if isinstance(rotary_pos_emb, tuple) else rotary_pos_emb
    turn: dict[str, Any] = {"scale": _yarn_factor(config), **_pairs(config.rotary_interleaved)}
    packed = packed_seq_params
    if angles is None or packed is None or packed.qkv_format != "thd":
        q, k, v = _rope(qkv, angles, **split, **turn)
        return q, k, v

    lengths = packed.max_seqlen_q, packed.max_seqlen_kv
    longest = None if lengths[0] is None or lengths[1] is None else max(lengths)
    of_q = _offsets(packed.cu_seqlens_q_padded, packed.cu_seqlens_q)
    of_k = _offsets(packed.cu_seqlens_kv_padded, packed.cu_seqlens_kv)
    if of_q is of_k:
        q, k, v = _rope(qkv, angles, **split, **turn, **_packing(angles, of_q, longest, cp_group))
        return q, k, v
    # Only a host sync could tell that they are equal.
    q, k, v = _rope(qkv, None, **split)
    (q,) = _rope(q, angles, **turn, **_packing(angles, of_q, longest, cp_group))
    (k,) = _rope(k, angles, **turn, **_packing(angles, of_k, longest, cp_group))
    return q, k, v


# ---- One tensor. These have the signatures of Megatron's functions.


def _turned(
    t: Tensor,
    freqs: Tensor,
    config: TransformerConfig,
    cu_seqlens: Tensor | None = None,
    mscale: float = 1.0,
    cp_group: ProcessGroup | None = None,
    mla_rotary_interleaved: bool | None = False,
    *more: object,
    max_seqlen: int | None = None,
    **others: object,
) -> Tensor | None:
    """None if the call has an option that the kernel lacks, such as `inverse`."""
    is_mla = config.multi_latent_attention if mla_rotary_interleaved is None else mla_rotary_interleaved
    if any((*more, *others.values())) or (is_mla and config.rotary_interleaved):
        return None
    options: dict[str, Any] = {"reads_adjacent": True} if is_mla else _pairs(config.rotary_interleaved)
    if cu_seqlens is not None:
        group = parallel_state.get_context_parallel_group() if cp_group is None else cp_group
        options |= _packing(freqs, cu_seqlens, max_seqlen, group)
    return _rope(t, freqs, scale=mscale, **options)[0]


def apply_latent_rope(*args: Any, **kwargs: Any) -> Any:
    """`apply_rotary_pos_emb` for MLA, whose older releases leave the order of its pairs unsaid."""
    adjacent: dict[str, Any] = {"mla_rotary_interleaved": True}
    y = _turned(*args, **kwargs | adjacent)
    return rope_utils.apply_rotary_pos_emb(*args, **kwargs) if y is None else y


def _fused_where_asked(stock: Function) -> Function:
    @wraps(stock)
    def wrapper(t: Tensor, freqs: Tensor, config: TransformerConfig, *args: Any, **kwargs: Any) -> Any:
        y = _turned(t, freqs, config, *args, **kwargs) if config.apply_rope_fusion else None
        return stock(t, freqs, config, *args, **kwargs) if y is None else y

    return wrapper


def _fused(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False, interleaved: bool = False
) -> Tensor:
    """`transpose_output_memory` changes no value, and Megatron ignores it too."""
    return _rope(t, freqs, **_pairs(interleaved))[0]


def _fused_packed(
    t: Tensor,
    cu_seqlens: Tensor,
    freqs: Tensor,
    cp_size: int = 1,
    cp_rank: int = 0,
    interleaved: bool = False,
) -> Tensor:
    packing = {"cu_seqlens": cu_seqlens, "cp_rank": cp_rank, "cp_size": cp_size, "continues": False}
    return _rope(t, freqs, **packing, **_pairs(interleaved))[0]


def _latent_queries(
    t: Tensor,
    cos: Tensor,
    sin: Tensor,
    qk_head_dim: int,
    emb_dim: int,
    cu_seqlens_q: Tensor | None = None,
    cp_rank: int = 0,
    cp_size: int = 1,
) -> Tensor:
    """The tables' second halves repeat the first."""
    tables = cos[..., : emb_dim // 2], sin[..., : emb_dim // 2]
    packing = {"cu_seqlens": cu_seqlens_q, "cp_rank": cp_rank, "cp_size": cp_size, "continues": False}
    return _rope(t, *tables, reads_adjacent=True, first=qk_head_dim, **packing)[0]


def _latent_keys_and_values(
    kv: Tensor,
    k_pos_emb: Tensor,
    cos: Tensor,
    sin: Tensor,
    emb_dim: int,
    k_dim: int,
    v_dim: int,
    *packing: Any,
) -> tuple[Tensor, Tensor]:
    own, v = torch.split(kv, [k_dim, v_dim], -1)
    shared = _latent_queries(k_pos_emb, cos, sin, 0, emb_dim, *packing)
    return torch.cat([own, shared.expand(*own.shape[:-1], emb_dim)], -1), v


# ---- fused_single_qkv_rope


def _can_fuse_qkv(attention: Any) -> bool:
    """Megatron tells the two functions below neither the pairs' order nor YaRN's scale."""
    config = attention.config
    return can_split_qkv(attention, None) and not config.rotary_interleaved and _yarn_factor(config) == 1


def _fused_qkv_with_norms(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    queries: int,
    eps: float | None,
    zero_centered: bool,
) -> list[Tensor]:
    if q_freqs is not k_freqs:
        raise ValueError("q and k have different rotary embeddings; fused_single_qkv_rope takes only one")
    norms = {"q_weight": q_weight, "k_weight": k_weight, "eps": eps, "zero_centered": zero_centered}
    return _rope(qkv, q_freqs, group_queries=queries, **norms)


def _fused_qkv(qkv: Tensor, q_freqs: Tensor, k_freqs: Tensor, widths: list[int]) -> list[Tensor]:
    return _fused_qkv_with_norms(qkv, q_freqs, k_freqs, None, None, widths[0] // widths[1], None, False)


def _taking_interleaved_fusion(validate: Function) -> Function:
    @wraps(validate)
    def wrapper(config: TransformerConfig) -> None:
        if not (config.apply_rope_fusion and config.rotary_interleaved):
            validate(config)
            return
        config.apply_rope_fusion = False
        validate(config)
        config.apply_rope_fusion = True

    return wrapper


def install() -> None:
    rows.APPLY_ROPE.wrap(_fused_where_asked)
    rows.FUSED_ROPE.replace(_fused)
    rows.FUSED_PACKED_ROPE.replace(_fused_packed)
    rows.INTERLEAVED_ROPE_CHECK.wrap(_taking_interleaved_fusion)
    rows.MLA_QUERY_ROPE.replace(_latent_queries)
    rows.MLA_KEY_ROPE.replace(_latent_keys_and_values)
    rows.QKV_ROPE.replace(_fused_qkv)
    rows.QKV_NORM_ROPE.replace(_fused_qkv_with_norms)
    rows.CAN_FUSE_QKV.replace(_can_fuse_qkv)
    rows.ENGINES_QKV_ROPE.replace(False)
