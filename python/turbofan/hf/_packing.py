"""The documents of a packed batch, from each of the forms in which transformers gives them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._tracing import can_wait_for, traces_any_size


class Packing:
    """Where documents begin, among the tokens of all rows laid end to end."""

    def __init__(self, offsets_q: Tensor, offsets_k: Tensor, *, suits_varlen: bool = True) -> None:
        self.offsets_q, self.offsets_k = offsets_q, offsets_k
        self.suits_varlen = suits_varlen

    def same_document(self, batch: int, sq: int, sk: int) -> Tensor:
        """Boolean `[batch, 1, sq, sk]`, for the calls that the varlen kernels cannot take."""
        of_query = _document_of_each(batch * sq, self.offsets_q).view(batch, 1, sq, 1)
        return of_query == _document_of_each(batch * sk, self.offsets_k).view(batch, 1, 1, sk)


def _document_of_each(tokens: int, offsets: Tensor) -> Tensor:
    return torch.bucketize(torch.arange(tokens, device=offsets.device), offsets, right=True)


def _from_restarts(restarts: Tensor) -> Packing | None:
    """`restarts` is boolean `[batch, tokens - 1]`, for all but each row's first. None if rows are whole."""
    starts = pad(pad(restarts, (1, 0), value=True).flatten(), (0, 1), value=True)
    if not (traces_any_size() or can_wait_for(starts)):
        # A captured graph has to allow a document for each token, and each would take a tile of scratch.
        tokens = starts.numel() - 1
        offsets = torch.arange(tokens + 1, device=starts.device).where(starts, tokens).sort().values
        return Packing(offsets, offsets, suits_varlen=False)
    offsets = starts.nonzero().flatten().int()
    if can_wait_for(starts) and offsets.numel() == restarts.shape[0] + 1:
        return None
    return Packing(offsets, offsets)


def from_labels(labels: Tensor) -> Packing | None:
    """A document is a run of equal `labels`, which are `[batch, tokens]`."""
    return _from_restarts(labels[:, 1:] != labels[:, :-1])


def from_positions(positions: Tensor) -> Packing | None:
    """A document begins wherever `positions` return to their row's least, which need not be 0."""
    return _from_restarts(positions[:, 1:] == positions.amin(1, keepdim=True))
