"""The attention function that each layer of a transformers model calls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import ops
from . import _layer, _offsets, _packing
from ._mask import Found, Mask, Options, band
from ._packing import Packing

# Models hand their own keywords down to every layer. These say nothing about attention's result.
UNRELATED_KEYWORDS = frozenset(
    {
        *("use_cache", "cache_position", "cache_params", "past_key_values"),
        *("max_seqlen", "position_embeddings"),
        *("return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"),
        *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "return_loss"),
        *("input_ids", "token_type_ids", "mm_token_type_ids", "interpolate_pos_encoding"),
        *("encoder_hidden_states", "encoder_attention_mask"),
    }
)


def _refuse_unknown(keywords: dict[str, object], unrelated: frozenset[str], module: torch.nn.Module) -> None:
    for name, value in keywords.items():
        # accelerate has seen that a probed layer's eager attention ignores the keyword.
        if value is not None and name not in unrelated and not hasattr(module, "turbofan_probed"):
            raise NotImplementedError(
                f"{type(module).__name__} passes {name!r} to attention, and turbofan does not know that "
                f"keyword. If attention does not depend on it, call turbofan.hf.register(ignore=[{name!r}]); "
                "otherwise use another attn_implementation"
            )


def _visibility(
    mask: Mask | Tensor | None, q: Tensor, k: Tensor, is_causal: bool, sliding_window: int | None
) -> Options:
    """As in eager attention, a mask has the last word. The keywords serve where there is none."""
    if mask is None:
        reach = None if sliding_window is None else sliding_window - 1
        return band(reach, 0 if is_causal else reach)
    if isinstance(mask, Tensor):
        return {"mask" if mask.dtype == torch.bool else "bias": mask}
    if not isinstance(mask, Mask):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; it must be a tensor or None")
    if mask.built is not None:
        return {"bias": mask.built}
    # Without a band or lengths, the operator broadcasts the mask and checks its shape.
    is_aligned = any(name != "mask" for name in mask.options)
    if is_aligned and (mask.shape[3] != k.shape[1] or (mask.shape[2] != q.shape[1] and _has_band(mask))):
        raise ValueError(
            f"attention_mask is for {mask.shape[2]} queries and {mask.shape[3]} keys, but the layer has "
            f"{q.shape[1]} and {k.shape[1]}"
        )
    return {
        name: value.to(q.device) if isinstance(value, Tensor) else value
        for name, value in mask.options.items()
    }


def _has_band(mask: Mask) -> bool:
    return "causal" in mask.options or "window_size" in mask.options


def _find_once(
    find: Callable[[bool], Packing | None],
    markers: tuple[Tensor | None, ...],
    module: torch.nn.Module,
    mask: object,
    q: Tensor,
    k: Tensor,
) -> Packing | None:
    """`find` is told whether this is the one call in a forward that may wait for the device."""
    # torch.compile allows no assignment inside a checkpointed layer.
    if not isinstance(mask, Mask) or torch.compiler.is_compiling():
        return find(False)
    found, sizes = mask.found, (*q.shape[:2], k.shape[1])
    # A caller can keep a mask, and refill the markers. The first layer's return marks the next forward.
    if found is None or found.layer is module:
        found = mask.found = Found(module, markers, sizes, find(True))
    elif found.sizes != sizes or list(map(id, found.markers)) != list(map(id, markers)):
        found = mask.found = Found(found.layer, markers, sizes, find(False))
    return found.packing


def _find_documents(
    module: torch.nn.Module,
    mask: Mask | Tensor | None,
    q: Tensor,
    k: Tensor,
    options: Options,
    is_causal: bool,
    offsets: tuple[Tensor | None, Tensor | None],
    seq_idx: Tensor | None,
    position_ids: Tensor | None,
) -> Packing | None:
    batch, tokens = q.shape[:2]
    once = functools.partial(_find_once, module=module, mask=mask, q=q, k=k)
    has_offsets = offsets[0] is not None or offsets[1] is not None
    is_decoder = is_causal or "causal" in options
    is_marked = has_offsets or seq_idx is not None
    is_cross = is_marked and _layer.is_cross_attention(module, is_decoder)
    is_text = is_marked and _layer.attends_to_text(module, is_decoder)
    if is_text or (is_marked and _layer.may_own_markers(module, is_cross)):
        must_fit = is_text and not is_cross
        if has_offsets:
            given = (*_offsets.check_shapes(*offsets), q, k, options, position_ids, is_cross, must_fit)
            return once(functools.partial(_offsets.from_offsets, *given), (*offsets, position_ids))
        if seq_idx is not None and seq_idx.ndim == 2 and seq_idx.shape[1] == tokens == k.shape[1]:
            return once(lambda _: _packing.from_labels(seq_idx.expand(batch, -1)), (seq_idx,))
        if seq_idx is not None and must_fit:
            raise ValueError(
                f"seq_idx has shape {list(seq_idx.shape)}, with {tokens} queries and {k.shape[1]} keys; it "
                "must be [batch, tokens], with one token for each query and each key"
            )
    if isinstance(mask, Mask) and not mask.may_restart:
        return mask.packing
    # transformers looks at position_ids only when there is no cache, and by default there is an empty one.
    may_restart = isinstance(mask, Mask) or (mask is None and is_causal)
    if may_restart and position_ids is not None and position_ids.ndim == 2:
        is_whole = position_ids.shape[1] == tokens == k.shape[1] and position_ids.shape[0] in (1, batch)
        if is_whole and tokens > 1:
            return once(lambda _: _packing.from_positions(position_ids.expand(batch, -1)), (position_ids,))
    return None


def _is_recorded(module: torch.nn.Module, mask: object) -> bool:
    if not isinstance(mask, Mask):
        return _layer.is_recorded(module)
    is_recorded = mask.is_recorded or _layer.is_recorded(module)
    if not torch.compiler.is_compiling():
        mask.is_recorded = is_recorded
    return is_recorded


def _attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: Options) -> Any:
    if packing is None:
        return ops.flash_attn_func(q, k, v, **options)
    needs_rows = any(name in options for name in ("mask", "bias", "seqlens_k", "return_attn_probs"))
    if needs_rows or not packing.suits_varlen:
        mask = packing.same_document(q.shape[0], q.shape[1], k.shape[1]).to(q.device)
        options = options | {"mask": mask & options["mask"] if "mask" in options else mask}
        return ops.flash_attn_func(q, k, v, **options)
    # torch.jit.trace makes sizes tensors. These are only hints, so its graph may keep them.
    longest_q, longest_k = (int(n) if torch.is_tensor(n) else n for n in (q.shape[1], k.shape[1]))
    out = ops.flash_attn_varlen_func(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        packing.offsets_q.to(q.device),
        packing.offsets_k.to(q.device),
        longest_q,
        longest_k,
        **options,
    )
    return out.unflatten(0, q.shape[:2])


def _with_gradient(weights: Tensor, undropped: Tensor, q: Tensor, k: Tensor, options: Options) -> Tensor:
    """The same values, for a loss on them: the operator's have no gradient.

    d weight = weight * (d score - d lse), and d lse is the mean d score under the weights before dropout.
    """
    keys = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    scale = q.shape[-1] ** -0.5 if options["softmax_scale"] is None else options["softmax_scale"]
    scores = (
        q.transpose(1, 2).float() * scale @ keys.permute(0, 2, 3, 1).float()
    ).float()  # under autocast too
    if cap := options["softcap"]:
        scores = cap * (scores / cap).tanh()
    scores = (scores + options.get("bias", 0)).where(undropped > 0, 0)
    change: Tensor = scores - (undropped * scores).sum(-1, keepdim=True)
    if options["sink"] is not None:
        change = change - (1 - undropped.sum(-1, keepdim=True)) * options["sink"][:, None, None]
    return weights * (1 + (change - change.detach()))


def _attend_with_weights(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, options: Options
) -> tuple[Tensor, Tensor]:
    options = options | {"return_attn_probs": True}
    leaves_sink_out = _layer.leaves_sink_out_of_weights(module)
    if leaves_sink_out and options["dropout_p"]:  # both calls must drop the same weights
        options["dropout_seed"] = torch.randint(2**62, (q.shape[0], q.shape[2]), device=q.device)
    out, weights = _attend(q, k, v, packing, options)
    with torch.no_grad():
        if leaves_sink_out:
            options["sink"] = None
            weights = _attend(q, k, v, packing, options)[1]
        undropped = weights
        if out.requires_grad and options["dropout_p"]:
            undropped = _attend(q, k, v, packing, options | {"dropout_p": 0.0})[1]
    return out, _with_gradient(weights, undropped, q, k, options) if out.requires_grad else weights


def attention(
    unrelated: frozenset[str],
    /,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: object = None,  # hints, which no result depends on
    max_length_k: object = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    turbofan_packing: Packing | None = None,  # a tower's own, ahead of the markers above
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, tokens, d]`. Returns `[batch, tokens, heads, dv]`, and the weights if asked."""
    _refuse_unknown(others, unrelated, module)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)

    options: Options = _visibility(attention_mask, q, k, is_causal, sliding_window) | {
        "dropout_p": dropout,
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "sink": s_aux,
        "deterministic": bool(deterministic),
    }
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    offsets = (cu_seq_lens_q, cu_seq_lens_k)
    packing = turbofan_packing or _find_documents(
        module, attention_mask, q, k, options, is_causal, offsets, seq_idx, position_ids
    )

    # Some models view the result, so it has to be contiguous. It already is, unless q is in bhsd order.
    if not (output_attentions or _is_recorded(module, attention_mask)):
        return _attend(q, k, v, packing, options).contiguous(), None
    out, weights = _attend_with_weights(module, q, k, v, packing, options)
    return out.contiguous(), weights.to(out.dtype)
