"""Attention over a cache of keys and values."""

__all__ = ["flash_attn_with_kvcache"]

from typing import Any

from torch import Tensor

from .._attention import as_returned
from .._checks import check_size, number, window
from .._dispatch import call, operator

_with_kvcache = operator("flash_attn_with_kvcache")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sink: Tensor | None = None,
) -> Any:
    """Writes k and v to the cache, and then is `flash_attn_func` over each sequence's part of it.

    It has FlashAttention-2's arguments, and no backward. Index tensors are int32, on q's device. The CPU
    refuses a value out of range; on a GPU that sequence's results are NaN.

    Args:
        q: `[batch, sq, heads, d]`.
        k_cache: `[sequences, room, kv_heads, d]`, or with `block_table` `[pages, page_size, kv_heads, d]`.
            `v_cache` likewise, with its own head dim.
        k: `[batch, new, kv_heads, d]`, which go to the positions from `cache_seqlens` on; v likewise.
        rotary_cos: `[positions, r / 2]`, like `rotary_sin`. They turn the first r features of each new key by
            its position. Query i is turned by `cache_seqlens + i` if the call is causal or has a window, and
            otherwise by `cache_seqlens`.
        cache_seqlens: An int or `[batch]`: where each sequence ends before this call, left padding included.
            By default the cache is full. It is not updated.
        cache_batch_idx: `[batch]`: each sequence's row of the cache, or of `block_table`. When appending,
            they must differ.
        cache_leftpad: `[batch]`: the position of each sequence's first key.
        block_table: `[sequences, pages of each]`. Pages may have any size.
        rotary_interleaved: Pairs are (2i, 2i + 1), or else (i, i + r / 2).
        num_splits: The most parts in which a GPU takes one sequence's keys; 0 leaves that to it. With 1, a
            sequence's results have the same bits in any batch.
        return_softmax_lse: Also returns each row's log-sum-exp: fp32 `[batch, heads, sq]`.

    Returns:
        The output `[batch, sq, heads, dv]`, or the tuple of it and lse.
    """
    named: dict[str, object] = {} if sink is None else {"sink": sink}
    if not (cache_seqlens is None or isinstance(cache_seqlens, Tensor)):
        check_size("cache_seqlens", cache_seqlens)
        named["cache_length"], cache_seqlens = cache_seqlens, None
    results = call(
        _with_kvcache, q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, block_table, number("softmax_scale", softmax_scale), causal, window(window_size),
        number("softcap", softcap), rotary_interleaved, alibi_slopes, number("num_splits", num_splits),
        return_softmax_lse, **named,
    )  # fmt: skip
    return as_returned(results)
