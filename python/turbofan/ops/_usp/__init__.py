"""Attention over a sequence that is split among ranks: Ulysses, a ring, or both (USP)."""

__all__ = ["flash_attn_fp8_usp_func", "flash_attn_usp_func", "flash_attn_varlen_usp_func"]

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._attention import as_returned, attend
from .._checks import number
from .._dispatch import call, operator
from .._fp8_config import Float8QuantConfig, check_attention_config
from .._group import group_arguments
from .._ordering import communicating_operator

_dense = operator("flash_attn_usp_func")
_fp8 = operator("flash_attn_fp8_usp_func")
_varlen = operator("flash_attn_varlen_usp_func")
_varlen_fp8: Callable[..., list[Tensor]] = operator("_flash_attn_varlen_fp8_usp_func")
communicating_operator("_usp_fwd")
communicating_operator("_usp_bwd")


def _ranks(
    ulysses_group: ProcessGroup | None, ring_group: ProcessGroup | None, layout: str
) -> tuple[object, ...]:
    """What the operators take after their inputs."""
    if ulysses_group is None and ring_group is None and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            f"ulysses_group and ring_group are both None in a job of {dist.get_world_size()} ranks; give at "
            "least one. None is a group of one, not the whole world."
        )
    return (
        *group_arguments("ulysses_group", ulysses_group),
        *group_arguments("ring_group", ring_group),
        layout,
    )


def flash_attn_usp_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    ulysses_group: ProcessGroup | None = None,
    ring_group: ProcessGroup | None = None,
    qkv_format: str | None = None,
    *,
    layout: str = "contiguous",
    sink: Tensor | None = None,
    softcap: float = 0.0,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    backend: str = "auto",
    dropout_seed: Tensor | None = None,
) -> Any:
    """This rank's rows of `flash_attn_func` on the whole sequence, with no `bias` or `return_attn_probs`.

    Every rank must make the same call on shards of the same shape, which `TURBOFAN_DEBUG=1` checks. Positions
    are global, and slopes, sinks, lengths and seeds are those of the whole call.

    Args:
        q: `[batch, sq / N, heads, d]`, where N is the product of the groups' sizes; k and v likewise.
        ulysses_group: These ranks trade tokens for heads. Its size must divide q's heads, but need not divide
            k's. None is a group of one.
        ring_group: These ranks lend each other their keys. None is a group of one.
        qkv_format: None, `"bshd"`, `"sbhd"` or `"bhsd"`. It changes nothing: strides give the memory order.
        layout: Which tokens the rank with number `c = ring rank * Ulysses size + Ulysses rank` has. Under
            `"contiguous"`, chunk c of N. Under `"zigzag"`, which is Megatron's order and balances a causal
            ring, chunks c and 2N-1-c of 2N.
        sink: Its gradient is this rank's share; the ranks' shares sum to the whole call's.
        dropout_seed: Ranks draw different masks from the same seeds. Without a ring, those of one device.

    Returns:
        The output, or the tuple of it and lse, for this rank's tokens and all heads.
    """
    if qkv_format not in (None, "bshd", "sbhd", "bhsd"):
        error = ValueError if isinstance(qkv_format, str) else TypeError
        raise error(f"qkv_format is {qkv_format!r}; it must be None, 'bshd', 'sbhd' or 'bhsd'")
    return attend(
        _dense, (q, k, v, *_ranks(ulysses_group, ring_group, layout)),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, seqlens_q=seqlens_q, seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_fp8_usp_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    fp8_config: Float8QuantConfig | None = None,
    ulysses_group: ProcessGroup | None = None,
    ring_group: ProcessGroup | None = None,
    *,
    layout: str = "contiguous",
    sink: Tensor | None = None,
    softcap: float = 0.0,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    backend: str = "auto",
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_usp_func` with `flash_attn_fp8_func`'s quantisation, which comes after the exchanges."""
    check_attention_config(fp8_config)
    return attend(
        _fp8, (q, k, v, *_ranks(ulysses_group, ring_group, layout)),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, seqlens_q=seqlens_q, seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_varlen_usp_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    ulysses_group: ProcessGroup | None = None,
    ring_group: ProcessGroup | None = None,
    *,
    layout: str = "contiguous",
    sink: Tensor | None = None,
    softcap: float = 0.0,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    backend: str = "auto",
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_usp_func` on sequences that lie end to end, as in `flash_attn_varlen_func`.

    Args:
        q: `[total_q / N, heads, d]`; k and v likewise.
        cu_seqlens_q: Those of the whole pack. Where the keys' offsets and lengths are the queries', pass the
            same tensors: a causal ring then skips the blocks that it cannot see.
        layout: `"contiguous"` cuts the whole pack, at any row. `"zigzag"` cuts each sequence, so every offset
            must be a multiple of 2N; pad the sequences, and give their real lengths in `seqlens_q` and
            `seqlens_k`. On a GPU, only `TURBOFAN_DEBUG=1` checks that.
    """
    longest = number("max_seqlen_q", max_seqlen_q), number("max_seqlen_k", max_seqlen_k)
    return attend(
        _varlen, (q, k, v, cu_seqlens_q, cu_seqlens_k, *longest, *_ranks(ulysses_group, ring_group, layout)),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, seqlens_q=seqlens_q, seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def _flash_attn_varlen_fp8_usp_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *packing: Any,
    ulysses_group: ProcessGroup | None = None,
    ring_group: ProcessGroup | None = None,
    layout: str = "contiguous",
    **options: Any,
) -> Any:
    """`flash_attn_varlen_usp_func` in FP8, for Megatron's packed sequences."""
    return as_returned(
        call(_varlen_fp8, q, k, v, *packing, *_ranks(ulysses_group, ring_group, layout), **options)
    )
