"""Attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._dispatch import call, number, operator

_flash_attn_func: Callable[..., list[Tensor]] = operator("flash_attn_func")


def flash_attn_func(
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
    sink: Tensor | None = None,
    *,
    softcap: float = 0.0,
    mask: Tensor | None = None,
    bias_before_scale: bool = False,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """`softmax(softmax_scale * q @ k.T) @ v` for each head, in memory linear in the sequence.

    Args:
        q: `[batch, sq, heads, d]`, in any memory order.
        k: `[batch, sk, kv_heads, d]`. Query head n uses key head `n // (heads // kv_heads)`.
        v: `[batch, sk, kv_heads, dv]`.
        softmax_scale: Not negative; `1 / sqrt(d)` by default.
        causal: Query i sees key j when `j <= i + sk - sq`, so the mask is aligned bottom-right.
        deterministic: Asks for the same gradient bits on every run. The CPU always gives them; a GPU
            refuses when q needs a gradient.
        return_lse: Also returns each row's log-sum-exp: fp32 `[batch, heads, sq]`, differentiable.
        backend: `"auto"` or `"native"`. The variable `TURBOFAN_BACKEND` replaces `"auto"`.

    Returns:
        The output `[batch, sq, heads, dv]` in q's memory order, or `(output, lse)`. A query that sees
        no key gets an output of 0 and an lse of -inf.

    Raises:
        NotImplementedError: For dropout, a window, `bias`, `alibi_slopes`, `return_attn_probs`, `sink`,
            `softcap`, `mask` or `seqlens_*`; and on a GPU for fp32, for head dims other than multiples
            of 8 up to 128, and for any architecture but sm_90.
    """
    if isinstance(bias, (int, float)):
        raise TypeError(
            f"bias is the number {bias}; it must be a tensor or None. flash-attn has softcap in this "
            "position: pass it by keyword."
        )
    results = call(
        _flash_attn_func,
        *(
            q,
            k,
            v,
            dropout_p,
            number("softmax_scale", softmax_scale),
            causal,
            window_size,
            bias,
            alibi_slopes,
        ),
        *(deterministic, return_lse, return_attn_probs, sink),
        softcap=softcap,
        mask=mask,
        bias_before_scale=bias_before_scale,
        seqlens_q=seqlens_q,
        seqlens_k=seqlens_k,
        backend=backend,
    )
    return results[0] if len(results) == 1 else tuple(results)
