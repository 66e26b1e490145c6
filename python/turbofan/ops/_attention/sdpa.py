"""Attention under torch's signature, and behind torch's own functions."""

__all__ = ["scaled_dot_product_attention"]

from collections.abc import Callable

from torch import Tensor
from torch.nn.attention import register_flash_attention_impl
from torch.nn.attention.bias import CausalBias, CausalVariant

from .._checks import number
from .._dispatch import call, operator, overload

_upper_left: Callable[..., Tensor] = operator("scaled_dot_product_attention")
_lower_right: Callable[..., Tensor] = operator("_lower_right_attention")
_replace_flash_attention = overload("_replace_flash_attention")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on our kernels, for head dims up to 512.

    Args:
        query: `[..., heads, sq, d]`. The dimensions before the last two broadcast, and may be absent.
        key: `[..., kv_heads, sk, d]`.
        value: `[..., kv_heads, sk, dv]`.
        attn_mask: Broadcast to `[..., heads, sq, sk]`. If boolean, False hides a key; if floating, it is
            added to the scores. It may also be one of `torch.nn.attention.bias`'s.
        is_causal: Query i sees the keys up to i, so the mask is aligned top-left.
        scale: `1 / sqrt(d)` by default.
        enable_gqa: Lets each head of key and value serve a group of query heads.
    """
    op = _upper_left
    if isinstance(attn_mask, CausalBias):  # a tensor whose elements mean nothing
        if is_causal:
            raise ValueError("is_causal is True; with a CausalBias as attn_mask it must be False")
        op = _lower_right if attn_mask.variant == CausalVariant.LOWER_RIGHT else _upper_left
        attn_mask, is_causal = None, True
    return call(
        op, query, key, value, attn_mask, number("dropout_p", dropout_p), is_causal,
        scale=number("scale", scale), enable_gqa=enable_gqa,
    )  # fmt: skip


class _FlashAttention:
    """Our kernels stand in for torch's flash attention until torch calls `remove`."""

    def __init__(self) -> None:
        _replace_flash_attention(True)

    def remove(self) -> None:
        _replace_flash_attention(False)


register_flash_attention_impl("turbofan", register_fn=_FlashAttention)
