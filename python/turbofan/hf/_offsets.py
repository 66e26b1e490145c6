"""Checks the caller's `cu_seq_lens_q` and `cu_seq_lens_k` against the tensors that a layer has.

They count the tokens of the batch that was collated. A layer can have others: virtual tokens, a cache, or the
other side of an encoder-decoder. All is decided on the device, and the host reads only whether to refuse.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat.torch import ASSERT_ASYNC
from .._tracing import can_wait_for
from ._mask import Options
from ._packing import Packing

_assert_on_device = ASSERT_ASYNC.get()


def check_shapes(offsets_q: Tensor | None, offsets_k: Tensor | None) -> tuple[Tensor, Tensor]:
    if offsets_q is None or offsets_k is None:
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k is given; each needs the other")
    if offsets_q.ndim != 1 or offsets_q.shape != offsets_k.shape or offsets_q.shape[0] == 0:
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k have shapes {list(offsets_q.shape)} and "
            f"{list(offsets_k.shape)}; both must be [documents + 1]"
        )
    return offsets_q, offsets_k


def _end_of_keys(k: Tensor, mask: Tensor | None, lengths: Tensor | None) -> Tensor | int:
    """Where the last key ends that a single row's padding or static cache shows."""
    end = k.shape[1] if lengths is None else lengths[0]
    if mask is None:
        return end
    ends = torch.arange(1, k.shape[1] + 1, device=k.device)
    return (ends * (ends <= end) * mask).amax()


def _positions_agree(offsets: Tensor, positions: Tensor) -> Tensor:
    """Whether a single row's `positions` start anew with each document, and so at least once.

    Then tokens after the last offset are padding. Positions that count virtual tokens in front just rise.
    """
    restarts = pad(positions.diff() != 1, (1, 1))[offsets.clamp(0, positions.shape[0])]
    return restarts.any() & (restarts | (offsets == 0) | (offsets == offsets[-1])).all()


def _fit(
    offsets_q: Tensor,
    offsets_k: Tensor,
    q: Tensor,
    k: Tensor,
    options: Options,
    positions: Tensor | None,
    is_cross: bool,
) -> Tensor:
    """Whether the offsets count the layer's queries and keys, but for padding at the end of a single row."""
    (batch, sq), sk = q.shape[:2], k.shape[1]
    end_q, end_k = offsets_q[-1], offsets_k[-1]
    fit = (end_q == batch * sq) & (end_k == batch * sk)
    if batch != 1:
        return fit
    # After past tokens, padding could make up for just as many.
    mask = options.get("mask") if sq == sk or is_cross else None
    is_padded = end_k == _end_of_keys(k, mask, options.get("seqlens_k"))
    if sq != sk:
        return fit | (is_padded & (end_q == sq))
    if positions is not None and positions.shape == (1, sk):
        is_padded = is_padded | (_positions_agree(offsets_k, positions[0].to(k.device)) & (end_k < sk))
    return fit | (is_padded & (end_q == end_k))


def _one_to_a_row(lengths: Tensor, batch: int, options: Options, positions: Tensor | None) -> Tensor:
    """Whether documents of these lengths were the rows, with or without their padding, before each row got
    as many more tokens."""
    if batch == 1 or lengths.shape[0] != batch:
        return lengths.count_nonzero() <= 1
    mask, real = options.get("mask"), options.get("seqlens_k")
    if mask is not None and mask.shape[:-1] == (batch, 1, 1):
        real = mask.sum((1, 2, 3))
    are_equal = (lengths == lengths[0]).all()
    if real is not None:
        added = real - lengths
        return torch.all(real > 0) & (are_equal | torch.all(added == added[0]))
    if mask is None and positions is not None and positions.ndim == 2:
        return are_equal & (positions.diff() == 1).all().to(lengths.device)
    return are_equal


def _with_rows(offsets: Tensor, x: Tensor) -> Tensor:
    """Each row starts a document too, so none spans two, and each token is in one."""
    rows = torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]
    if x.shape[0] == 1:
        return torch.cat([rows[:1], offsets, rows[1:]])
    return torch.cat([offsets, rows]).sort().values


def _pair_up_in_rows(offsets_q: Tensor, offsets_k: Tensor, sq: int, sk: int) -> Tensor:
    """Whether each document has its queries and its keys in one row."""
    is_empty = (offsets_q.diff() == 0) | (offsets_k.diff() == 0)
    return (is_empty | (offsets_q[:-1] // sq == offsets_k[:-1] // sk)).all()


def from_offsets(
    offsets_q: Tensor,
    offsets_k: Tensor,
    q: Tensor,
    k: Tensor,
    options: Options,
    positions: Tensor | None,
    is_cross: bool,
    must_fit: bool,
    may_wait: bool,
) -> Packing:
    """Offsets that do not fit leave the rows whole, unless `must_fit` and that would mix documents."""
    (batch, sq), sk = q.shape[:2], k.shape[1]
    offsets_q, offsets_k = offsets_q.to(q.device, torch.int32), offsets_k.to(q.device, torch.int32)
    fit = _fit(offsets_q, offsets_k, q, k, options, positions, is_cross)
    packing = Packing(_with_rows(offsets_q * fit, q), _with_rows(offsets_k * fit, k))
    lengths = pad(torch.stack([offsets_q, offsets_k]), (1, 0)).diff()
    is_valid = (lengths >= 0).all()
    if batch > 1 and sq > 0 and sk > 0:
        is_valid = is_valid & _pair_up_in_rows(packing.offsets_q, packing.offsets_k, sq, sk)
    if must_fit:
        is_valid = is_valid & (fit | _one_to_a_row(lengths[0, 1:], batch, options, positions))
    if not ((may_wait or is_valid.is_cpu) and can_wait_for(is_valid)):
        _assert_on_device(is_valid, "cu_seq_lens_q and cu_seq_lens_k do not describe the layer's tokens")
    elif not is_valid:
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k count {int(offsets_q[-1])} queries and {int(offsets_k[-1])} "
            f"keys in {len(offsets_q) - 1} documents, and the layer has {batch} x {sq} and {batch} x {sk}. "
            "Offsets must not decrease, must keep a document in one row, and must count every token, also "
            "those that prompt tuning or a cache adds. Otherwise give each document a row of its own"
        )
    return packing
