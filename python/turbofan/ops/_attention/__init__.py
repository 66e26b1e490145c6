"""Attention."""

__all__ = [
    "attention_backend",
    "flash_attn_fp8_func",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._checks import check_size, number, window
from .._dispatch import call, operator
from .._fp8_config import Float8QuantConfig, check_attention_config

_dense = operator("flash_attn_func")
_varlen = operator("flash_attn_varlen_func")
_qkvpacked = operator("flash_attn_qkvpacked_func")
_kvpacked = operator("flash_attn_kvpacked_func")
_varlen_qkvpacked = operator("flash_attn_varlen_qkvpacked_func")
_varlen_kvpacked = operator("flash_attn_varlen_kvpacked_func")
_fp8 = operator("flash_attn_fp8_func")
_varlen_fp8 = operator("_flash_attn_varlen_fp8_func")
_backend: Callable[..., str] = operator("attention_backend")


def _check_numbers(dropout_p: float, softmax_scale: float | None, softcap: float, bias: object) -> None:
    """Refuses what torch would convert silently, or explain badly."""
    for name, value in (("dropout_p", dropout_p), ("softmax_scale", softmax_scale), ("softcap", softcap)):
        if value is None or isinstance(value, float):
            continue
        if isinstance(value, bool):
            raise TypeError(f"{name} is {value}; it must be a number. Pass causal by keyword.")
        number(name, value)
    if isinstance(bias, (int, float)):
        raise TypeError(
            f"bias is the number {bias}; it must be a tensor or None. flash-attn has softcap in this "
            "position: pass it by keyword."
        )


def as_returned(results: list[Tensor]) -> Any:
    """The output, or the tuple of it and what else was asked for."""
    return results[0] if len(results) == 1 else tuple(results)


def attend(
    op: Callable[..., list[Tensor]],
    inputs: tuple[object, ...],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_lse: bool,
    return_attn_probs: bool,
    sink: Tensor | None,
    *,
    softcap: float,
    mask: Tensor | None = None,
    bias_before_scale: bool = False,
    seqlens_q: Tensor | None,
    seqlens_k: Tensor | None,
    backend: str,
    dropout_seed: Tensor | None,
) -> Any:
    """Calls `op`, whose options these are. Only those that USP lacks can be left out."""
    _check_numbers(dropout_p, softmax_scale, softcap, bias)
    # torch takes microseconds to parse keywords, and a plain call needs none.
    named: dict[str, object] = {}
    if not (mask is None and seqlens_q is None and seqlens_k is None and dropout_seed is None) or not (
        softcap == 0 and bias_before_scale is False and backend == "auto"
    ):
        named = {
            "softcap": softcap,
            "mask": mask,
            "bias_before_scale": bias_before_scale,
            "seqlens_q": seqlens_q,
            "seqlens_k": seqlens_k,
            "backend": backend,
            "dropout_seed": dropout_seed,
        }
    results = call(
        op, *inputs, dropout_p, softmax_scale, causal, window(window_size), bias, alibi_slopes, deterministic,
        return_lse, return_attn_probs, sink, **named,
    )  # fmt: skip
    return as_returned(results)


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
    dropout_seed: Tensor | None = None,
) -> Any:
    """`dropout(softmax(score)) @ v` for each head, in memory linear in the sequence.

    For query i and key j, with `ahead = j - (i + sk - sq)`:

        score = cap(softmax_scale * q[i] @ k[j]) + bias - slope * abs(ahead)

    Args:
        q: `[batch, sq, heads, d]`, in any memory order. d and dv are from 1 to 512.
        k: `[batch, sk, kv_heads, d]`. Query head n uses key head `n // (heads // kv_heads)`.
        v: `[batch, sk, kv_heads, dv]`.
        dropout_p: The chance that a weight is dropped, rounded to a multiple of 2^-15.
        softmax_scale: Not negative; `1 / sqrt(d)` by default.
        causal: Hides keys with `ahead > 0`, so the mask is aligned bottom-right.
        window_size: `(left, right)` shows the keys with `-left <= ahead <= right`; -1 is unbounded.
        bias: fp32, bf16 or fp16, broadcast to `[batch, heads, sq, sk]`. A value at or below -1e9, or at its
            dtype's minimum, hides its key. Its gradient takes an fp32 buffer of the bias's own shape.
        alibi_slopes: fp32 `[heads]` or `[batch, heads]`; it gets no gradient.
        deterministic: Asks for the same gradient bits on every run.
        return_lse: Also returns each row's log-sum-exp, with the sink and before dropout: fp32
            `[batch, heads, sq]`, differentiable.
        return_attn_probs: Also returns the weights after dropout: fp32 `[batch, heads, sq, sk]`, with no
            gradient.
        sink: `[heads]`, differentiable: one more logit in each row, unscaled and with no value.
        softcap: `cap(x) = softcap * tanh(x / softcap)`; 0 is off.
        mask: Boolean, broadcast like `bias`; False hides a key.
        bias_before_scale: Multiplies the bias by `softmax_scale`.
        seqlens_q: int32 `[batch]` on q's device: each sequence's real length, which is then its sq above.
            The CPU refuses a length out of range; a GPU clamps it.
        seqlens_k: The same for the keys.
        backend: `"auto"`, `"native"`, `"portable"`, `"cudnn"` or `"unfused"`. The variable
            `TURBOFAN_BACKEND` replaces `"auto"`.
        dropout_seed: int64 `[batch, heads]`, which gives the same dropout mask on every device and back
            end. By default it is drawn from torch's generator.

    Returns:
        The output `[batch, sq, heads, dv]` in q's memory order, or the tuple of it and whichever of lse and
        the weights were asked for. Padding, and a query that sees no key, get an output of 0 and an lse
        of -inf; with a sink, that query's lse is the sink.
    """
    return attend(
        _dense, (q, k, v),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, mask=mask, bias_before_scale=bias_before_scale, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_varlen_func(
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
    sink: Tensor | None = None,
    *,
    softcap: float = 0.0,
    mask: Tensor | None = None,
    bias_before_scale: bool = False,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    backend: str = "auto",
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences that lie end to end, with no `bias`, `mask` or `return_attn_probs`.

    Args:
        q: `[total_q, heads, d]`; k and v likewise. Rows outside every sequence are padding.
        cu_seqlens_q: int32 `[batch + 1]` on q's device, not decreasing: sequence b has the rows from
            `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`. The host never reads it for a GPU, which clamps
            bad values; the CPU refuses them.
        max_seqlen_q: Only a hint: results do not depend on it.
        seqlens_q: int32 `[batch]`: how many of each sequence's rows are real, if not all.

    Returns:
        The output `[total_q, heads, dv]`, or the tuple of it and lse, `[heads, total_q]`.
    """
    longest = number("max_seqlen_q", max_seqlen_q), number("max_seqlen_k", max_seqlen_k)
    return attend(
        _varlen, (q, k, v, cu_seqlens_q, cu_seqlens_k, *longest),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, mask=mask, bias_before_scale=bias_before_scale, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on `qkv` of `[batch, s, 3, heads, d]`, whose gradient is written in one piece."""
    return attend(
        _qkvpacked, (qkv,),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, mask=mask, bias_before_scale=bias_before_scale, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on `kv` of `[batch, sk, 2, kv_heads, d]`, whose gradient is written in one piece."""
    return attend(
        _kvpacked, (q, kv),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, mask=mask, bias_before_scale=bias_before_scale, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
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
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of `[total, 3, heads, d]`, whose gradient is one piece."""
    return attend(
        _varlen_qkvpacked, (qkv, cu_seqlens, number("max_seqlen", max_seqlen)),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, mask=mask, bias_before_scale=bias_before_scale, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    sink: Tensor | None = None,
    *,
    softcap: float = 0.0,
    mask: Tensor | None = None,
    bias_before_scale: bool = False,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    backend: str = "auto",
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of `[total_k, 2, kv_heads, d]`, whose gradient is one piece."""
    longest = number("max_seqlen_q", max_seqlen_q), number("max_seqlen_k", max_seqlen_k)
    return attend(
        _varlen_kvpacked, (q, kv, cu_seqlens_q, cu_seqlens_k, *longest),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, mask=mask, bias_before_scale=bias_before_scale, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def flash_attn_fp8_func(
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
    *,
    sink: Tensor | None = None,
    softcap: float = 0.0,
    mask: Tensor | None = None,
    bias_before_scale: bool = False,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    backend: str = "auto",
    dropout_seed: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on q, k and v quantised to E4M3. Inputs and results keep their own dtype.

    Each 64 real rows of a head share a scale, which is a power of two. The gradients are straight-through:
    those of attention at the quantised values.

    On sm_90 the forward runs on FP8 tensor cores, and rounds the weights to E4M3 too. At head dims from 65
    to 128, two of the backward's five products run there too, and it quantises the incoming gradient like q.
    With `dropout_p`, `bias`, `alibi_slopes`, `softcap`, `mask` or `return_attn_probs`, and on other devices
    and back ends, the quantised values go through the ordinary kernels, which saves no time. So do
    inputs that FP8 tensor cores would get wrong, such as those with large logits.

    Args:
        fp8_config: None, or the config that says the same: E4M3, `BLOCKWISE`, `block_size=64`.
    """
    check_attention_config(fp8_config)
    return attend(
        _fp8, (q, k, v),
        dropout_p, softmax_scale, causal, window_size, bias, alibi_slopes, deterministic, return_lse,
        return_attn_probs, sink,
        softcap=softcap, mask=mask, bias_before_scale=bias_before_scale, seqlens_q=seqlens_q,
        seqlens_k=seqlens_k, backend=backend, dropout_seed=dropout_seed,
    )  # fmt: skip


def _flash_attn_varlen_fp8_func(q: Tensor, k: Tensor, v: Tensor, *packing: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func` with `flash_attn_fp8_func`'s quantisation, for Megatron's packed sequences."""
    return as_returned(call(_varlen_fp8, q, k, v, *packing, **options))


_OPTIONS = frozenset(inspect.signature(flash_attn_varlen_func).parameters)


def attention_backend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    """The name of the back end that `flash_attn_func(q, k, v, **options)` would run.

    With `cu_seqlens_q` and `cu_seqlens_k` among the options, the call is `flash_attn_varlen_func`'s. It
    raises what that call would for anything but the tensors' contents, and launches nothing.
    """
    for hint in ("max_seqlen_q", "max_seqlen_k"):
        check_size(hint, options.pop(hint, 0))
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"attention_backend() got an unexpected keyword argument {min(unknown)!r}")
    _check_numbers(
        options.get("dropout_p", 0),
        options.get("softmax_scale"),
        options.get("softcap", 0),
        options.get("bias"),
    )
    if "window_size" in options:
        options["window_size"] = window(options["window_size"])
    return call(_backend, q, k, v, **options)
