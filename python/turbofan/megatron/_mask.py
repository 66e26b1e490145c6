"""Reduces Megatron's mask type and mask tensor (True = hidden) to the kernels' `causal` flag.

Reading a GPU tensor stalls the host, so the verdict on a mask is kept for every later layer and step.
"""

from weakref import WeakKeyDictionary

import torch
from megatron.core.transformer.enums import AttnMaskType

_TOP_LEFT_TYPES = (AttnMaskType.causal, AttnMaskType.padding_causal)
_CAUSAL_TYPES = (*_TOP_LEFT_TYPES, AttnMaskType.causal_bottom_right)

# storage -> (which view and version of it was read, whether that is the causal mask).
# Keyed by storage, because recompute hands each layer its own detached alias of the mask; and weakly,
# so that an entry dies before its address can be used again.
_verdicts: WeakKeyDictionary[torch.UntypedStorage, tuple[object, bool]] = WeakKeyDictionary()


def resolve_causal(
    mask: torch.Tensor | None, mask_type: AttnMaskType, scores_shape: tuple[int, int, int, int]
) -> bool:
    """Whether attention with scores `[b, h, sq, sk]` is causal. Raises if it is neither that nor full."""
    sq, sk = scores_shape[2:]
    # A single query is the newest token of a cached sequence, as in Megatron's own attention.
    if mask_type in _TOP_LEFT_TYPES and sq != sk and sq != 1:
        raise NotImplementedError(
            f"TurboLocalAttention does not support attn_mask_type={mask_type.name} with {sq} queries and "
            f"{sk} keys; use AttnMaskType.causal_bottom_right if the queries are the last tokens"
        )
    type_is_causal = mask_type in _CAUSAL_TYPES
    if mask is None:
        return type_is_causal
    _check_form(mask, scores_shape)
    if torch.compiler.is_compiling():
        _check_in_graph(mask, type_is_causal, sq, sk)
        return type_is_causal
    return _check_contents(mask, type_is_causal, sq, sk, versioned=not mask.is_inference())


def _check_form(mask: object, scores_shape: tuple[int, int, int, int]) -> None:
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask must be None or one bool tensor (True = hidden), not {found}")
    sizes = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"attention_mask of shape {tuple(mask.shape)} must broadcast to [b, h, sq, sk] = {scores_shape}"
        )


def _check_contents(mask: torch.Tensor, type_is_causal: bool, sq: int, sk: int, *, versioned: bool) -> bool:
    """The `causal` flag for this mask. `versioned` says that every edit bumps the mask's version."""
    storage = mask.untyped_storage()
    view = (mask.storage_offset(), mask.shape, mask.stride(), sq, sk, mask._version if versioned else None)
    seen_view, mask_is_causal = _verdicts.get(storage, (None, False))
    capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()

    if seen_view != view and not capturing:
        hides_nothing, hides_future = _compare(mask, sq, sk).tolist()
        if not (hides_nothing or hides_future):
            raise NotImplementedError(
                "TurboLocalAttention does not support an attention_mask with padding, document boundaries "
                "or any other pattern; pass None, the plain causal mask or a mask that hides nothing "
                "(for GPTDataset, set reset_attention_mask=False)"
            )
        _verdicts[storage] = (view, not hides_nothing)
        return type_is_causal or not hides_nothing

    causal = type_is_causal or (seen_view == view and mask_is_causal)
    if capturing or not versioned:
        # The contents can change unseen, so the device checks them, on every replay too, with no stall.
        hides_nothing, hides_future = _compare(mask, sq, sk)
        agrees = hides_future if causal else hides_nothing
        torch._assert_async(
            hides_nothing | hides_future if type_is_causal else agrees,
            "TurboLocalAttention: attention_mask has changed, or hides keys that attn_mask_type does not",
        )
    return causal


def _compare(mask: torch.Tensor, sq: int, sk: int) -> torch.Tensor:
    """Two bools on the mask's device: it hides nothing; it hides just the keys `j > i + sk - sq`."""
    future = torch.ones(sq, sk, dtype=torch.bool, device=mask.device).triu_(sk - sq + 1)
    return torch.stack([~mask.any(), (mask == future).all()])


@torch.library.custom_op("turbofan::_check_megatron_mask", mutates_args=())
def _check_in_graph(mask: torch.Tensor, type_is_causal: bool, sq: int, sk: int) -> None:
    """The check as an opaque operator, which torch.compile calls at run time with no graph break."""
    # Compiled code refills its own buffers without bumping their versions.
    if _check_contents(mask, type_is_causal, sq, sk, versioned=False) != type_is_causal:
        raise NotImplementedError(
            "Under torch.compile, TurboLocalAttention needs attn_mask_type=AttnMaskType.causal or "
            "causal_bottom_right beside a causal attention_mask"
        )


_check_in_graph.register_fake(lambda mask, type_is_causal, sq, sk: None)
# It returns nothing, so the compiler would otherwise delete it.
torch.fx.node.has_side_effect(torch.ops.turbofan._check_megatron_mask.default)
