"""Turns Megatron's mask type and mask tensor (True = hidden) into the kernels' `causal` and `mask`.

Most masks are the plain causal one or hide nothing, and the kernels are faster without them. Finding that
out stalls the host, and nothing tells whether a tensor has been refilled since. So the forward pass of a
model or a block reads a mask once, for all its layers. A call outside one leaves the reading to the kernels.
"""

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from megatron.core.transformer.enums import AttnMaskType

from .._compat import Function
from .._compat.megatron import FORWARD_PASSES, HYBRID_PASSES, MAMBA_PASSES
from .._compat.torch import VERSION
from .._tracing import can_wait_for, in_backward
from ._context_parallel import ContextGroup

# For cross attention, Transformer Engine takes the queries' padding and the keys' as a pair.
Mask = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None

_TOP_LEFT_TYPES = (AttnMaskType.causal, AttnMaskType.padding_causal)
_CAUSAL_TYPES = (*_TOP_LEFT_TYPES, AttnMaskType.causal_bottom_right)


class Verdict(NamedTuple):
    causal: bool
    visible: torch.Tensor | None  # None where `causal` says it all


# Both are keyed by storage, because recompute hands each layer its own detached alias of the mask; and
# weakly, so that an entry dies before its address can be used again.
Storage = torch.UntypedStorage
# The verdicts of the forward pass that is running, by the view and version that was read.
_of_this_pass: ContextVar[WeakKeyDictionary[Storage, dict[object, Verdict]] | None]
_of_this_pass = ContextVar("verdicts", default=None)
# By module and view: whether a mask that the kernels did not get was causal, or None if they got it. A
# recomputed call must take the same route.
_for_recompute: WeakKeyDictionary[Storage, dict[object, bool | None]] = WeakKeyDictionary()


def _as_one_pass(forward: Function) -> Function:
    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _of_this_pass.get() is not None:
            return forward(*args, **kwargs)
        outside = _of_this_pass.set(WeakKeyDictionary())
        try:
            return forward(*args, **kwargs)
        finally:
            _of_this_pass.reset(outside)

    return wrapper


def watch_forward_passes() -> None:
    for row in (FORWARD_PASSES, MAMBA_PASSES, HYBRID_PASSES):
        row.wrap(_as_one_pass)


def is_causal(mask_type: AttnMaskType) -> bool:
    return mask_type in _CAUSAL_TYPES


def hide_later_keys(
    mask_type: AttnMaskType, verdict: Verdict, q: torch.Tensor, sk: int, is_cross: bool
) -> Verdict:
    """Adds what `mask_type` hides to what the tensor hides. q is `[sq, ...]`."""
    sq = q.shape[0]
    if mask_type in _TOP_LEFT_TYPES and sq != sk:
        if is_cross:
            earlier = torch.ones(sq, sk, dtype=torch.bool, device=q.device).tril_()
            return Verdict(verdict.causal, earlier if verdict.visible is None else verdict.visible & earlier)
        # A single query is the newest token of a cached sequence, as in Megatron's own attention.
        if sq != 1:
            raise NotImplementedError(
                f"TurboLocalAttention does not support attn_mask_type={mask_type.name} in self attention "
                f"with {sq} queries and {sk} keys; use AttnMaskType.causal_bottom_right if the queries are "
                "the last tokens"
            )
    return Verdict(verdict.causal or is_causal(mask_type), verdict.visible)


def split_pair(mask: Mask, batch: int, sq: int, sk: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The queries that are padding, as `[sq, b, 1, 1]`, and the mask of the scores."""
    if not (isinstance(mask, tuple | list) and len(mask) == 2):
        return None, mask
    for part, length in zip(mask, (sq, sk), strict=True):
        _check_dtype(part)
        if part.shape != (batch, 1, 1, length):
            raise ValueError(
                f"attention_mask is a pair with a part of shape {tuple(part.shape)}; it must be the padding "
                f"of the queries and of the keys, {(batch, 1, 1, sq)} and {(batch, 1, 1, sk)}"
            )
    return mask[0].movedim(-1, 0), mask[1]


def read_mask(
    reader: torch.nn.Module,
    mask: torch.Tensor | None,
    scores_shape: tuple[int, int, int, int],
    ranks: ContextGroup | None = None,
    is_needed: bool = False,
) -> Verdict:
    """What `mask` hides of scores `[b, h, sq, sk]`. With `ranks`, it has this rank's queries and all keys.

    `is_needed` says that the kernels could not take the tensor.
    """
    if mask is None:
        return Verdict(False, None)
    _check_dtype(mask)
    check_broadcast("attention_mask", mask, scores_shape)
    # Here the host cannot wait, or an edit between two layers would not show.
    if not can_wait_for(mask) or mask.is_inference():
        if _may_have_other_rows(mask, ranks):
            _refuse_other_rows("an attention_mask under tracing, graph capture or inference mode")
        return Verdict(False, ~mask)

    sq, sk = scores_shape[2:]
    spans = [(sk - sq, sk)] if ranks is None else ranks.spans(sq)
    storage, view = mask.untyped_storage(), (mask.storage_offset(), mask.shape, mask.stride(), *spans, sk)
    routes, call = _for_recompute.setdefault(storage, {}), (id(reader), view)
    if (this_pass := _of_this_pass.get()) is not None:
        known, content = (
            this_pass.setdefault(storage, {}),
            (view, object() if VERSION.missing else VERSION.of(mask)),
        )
        if content not in known:
            known[content] = _judge(mask, spans, sk, ranks)
        verdict = known[content]
    elif in_backward() and call in routes:
        causal = routes[call]
        return Verdict(False, ~mask) if causal is None else Verdict(causal, None)
    elif is_needed or ranks is not None:  # a sync costs less than gathering all keys
        verdict = _judge(mask, spans, sk, ranks)
    else:
        verdict = Verdict(False, ~mask)
    routes[call] = verdict.causal if verdict.visible is None else None
    return verdict


def _check_dtype(mask: object) -> None:
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise TypeError(
            f"attention_mask must be None, a bool tensor (True = hidden) or a pair of those, not {found}"
        )


def check_broadcast(name: str, tensor: torch.Tensor, scores_shape: tuple[int, int, int, int]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(scores_shape), strict=False)
    if tensor.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"{name} of shape {tuple(tensor.shape)} must broadcast to [b, h, sq, sk] = {scores_shape}"
        )


def _future(spans: list[tuple[int, int]], sk: int, device: torch.device) -> torch.Tensor:
    queries = torch.cat([torch.arange(*span, device=device) for span in spans])
    return torch.arange(sk, device=device) > queries[:, None]


def _has_rows(mask: torch.Tensor) -> bool:
    return mask.dim() > 1 and mask.shape[-2] > 1


def _may_have_other_rows(mask: torch.Tensor, ranks: ContextGroup | None) -> bool:
    """Megatron cuts the data loader's mask in zigzag order even where it cuts the tokens contiguously."""
    return ranks is not None and ranks.layout == "contiguous" and _has_rows(mask) and mask.shape[-2] % 2 == 0


def _refuse_other_rows(which: str) -> NoReturn:
    raise NotImplementedError(
        f"TurboLocalAttention does not support {which} with attention_cp_layout='contiguous', since Megatron "
        "cuts a mask's rows in zigzag order; pass attention_mask=None, and packed_seq_params for documents"
    )


def _judge(mask: torch.Tensor, spans: list[tuple[int, int]], sk: int, ranks: ContextGroup | None) -> Verdict:
    """`spans` says where among the keys the queries are."""
    # A training step may use what an evaluation left here.
    with torch.inference_mode(False):
        visible = ~mask
    tests = {"hides nothing": visible.all()}
    # Comparing a padding mask would take memory for every score.
    if _has_rows(mask) and mask.shape[-1] > 1:
        tests["causal"] = (mask == _future(spans, sk, mask.device)).all()
    if ranks is not None and _may_have_other_rows(mask, ranks):
        future = _future(ContextGroup(ranks.group, None, "zigzag").spans(mask.shape[-2]), sk, mask.device)
        # Read as this rank's rows, such a mask would hide the last rank's queries from themselves.
        tests |= {"zigzag": (mask >= future).all(), "causal zigzag": (mask == future).all()}
    findings = torch.stack(list(tests.values())).int()
    if ranks is not None:
        # A document may begin in another rank's rows alone, and all ranks must take one route.
        dist.all_reduce(findings, dist.ReduceOp.MIN, ranks.group)
    found = {name for name, holds in zip(tests, findings.tolist(), strict=True) if holds}
    if found & {"hides nothing", "causal", "causal zigzag"}:
        return Verdict("hides nothing" not in found, None)
    if "zigzag" in found:
        _refuse_other_rows("the data loader's document mask")
    return Verdict(False, visible)
