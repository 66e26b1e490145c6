"""Turns Megatron's mask type and mask tensor (True = hidden) into the kernels' `causal` and `mask`.

Most masks are the plain causal one or hide nothing, and the kernels are faster without them. Finding that
out stalls the host, so the verdict on a mask is kept for every later layer and step.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from megatron.core.transformer.enums import AttnMaskType

_TOP_LEFT_TYPES = (AttnMaskType.causal, AttnMaskType.padding_causal)
_CAUSAL_TYPES = (*_TOP_LEFT_TYPES, AttnMaskType.causal_bottom_right)


class Verdict(NamedTuple):
    causal: bool
    visible: torch.Tensor | None  # None where `causal` says it all


# storage -> (which view and version of it was read, the verdict).
# Keyed by storage, because recompute hands each layer its own detached alias of the mask; and weakly,
# so that an entry dies before its address can be used again.
_verdicts: WeakKeyDictionary[torch.UntypedStorage, tuple[object, Verdict]] = WeakKeyDictionary()


def is_causal(mask_type: AttnMaskType, sq: int, sk: int) -> bool:
    # A single query is the newest token of a cached sequence, as in Megatron's own attention.
    if mask_type in _TOP_LEFT_TYPES and sq != sk and sq != 1:
        raise NotImplementedError(
            f"TurboLocalAttention does not support attn_mask_type={mask_type.name} with {sq} queries and "
            f"{sk} keys; use AttnMaskType.causal_bottom_right if the queries are the last tokens"
        )
    return mask_type in _CAUSAL_TYPES


def read_mask(mask: torch.Tensor | None, scores_shape: tuple[int, int, int, int]) -> Verdict:
    """What `mask` hides of scores `[b, h, sq, sk]`."""
    if mask is None:
        return Verdict(False, None)
    _check_form(mask, scores_shape)
    # Here its contents can change with no new version, so no verdict would be safe to keep.
    if (
        torch.compiler.is_compiling()
        or mask.is_inference()
        or (mask.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return Verdict(False, ~mask)

    sq, sk = scores_shape[2:]
    storage, view = (
        mask.untyped_storage(),
        (mask.storage_offset(), mask.shape, mask.stride(), sq, sk, mask._version),
    )
    if storage not in _verdicts or _verdicts[storage][0] != view:
        _verdicts[storage] = (view, _judge(mask, sq, sk))
    return _verdicts[storage][1]


def _check_form(mask: object, scores_shape: tuple[int, int, int, int]) -> None:
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask must be None or one bool tensor (True = hidden), not {found}")
    sizes = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"attention_mask of shape {tuple(mask.shape)} must broadcast to [b, h, sq, sk] = {scores_shape}"
        )


def _judge(mask: torch.Tensor, sq: int, sk: int) -> Verdict:
    # A training step may use what an evaluation left here.
    with torch.inference_mode(False):
        visible = ~mask
    future = torch.ones(sq, sk, dtype=torch.bool, device=mask.device).triu_(sk - sq + 1)
    hides_nothing, hides_future = torch.stack([visible.all(), (mask == future).all()]).tolist()
    if hides_nothing or hides_future:
        return Verdict(not hides_nothing, None)
    return Verdict(False, visible)
