"""Checks attention against fp32 at sizes where only part of it fits in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

import timing


def last_group(
    results: Sequence[Tensor],
    operands: Sequence[Tensor],
    visible: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
) -> None:
    """Checks the last key head, and the query heads that use it.

    `results` is the output, then the gradients if there are any. `operands` is q, k and v, then a bias
    `[1, heads, sq, sk]` if its gradient is among them, then the output's gradient. `visible` and dropout's
    `gain` are `[sq, sk]`. Only the last batch entry is checked, unless the bias's gradient needs them all.
    """
    group = operands[0].shape[2] // operands[1].shape[2]
    has_dbias = len(results) == 5
    entries = slice(None) if has_dbias else slice(-1, None)

    def part(t: Tensor, heads: int) -> Tensor:
        return t[entries, :, -heads:].detach().float().transpose(1, 2)

    leaves = [part(t, heads).requires_grad_() for t, heads in zip(operands, (group, 1, 1), strict=False)]
    q, k, v = leaves
    scores = q @ k.mT * q.shape[3] ** -0.5
    if bias is not None:
        leaves.append(bias[:, -group:].detach().float().requires_grad_())
        scores = scores + leaves[3]
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    expected = [(weights if gain is None else weights * gain) @ v]
    if len(results) > 1:
        expected += torch.autograd.grad(expected, leaves[: len(results) - 1], part(operands[-1], group))

    actual = [part(t, heads) for t, heads in zip(results, (group, group, 1, 1), strict=False)]
    timing.check_agreement(actual + [t[:, -group:] for t in results[4:]], expected)
