"""The losses in plain PyTorch, in the dtype of their inputs or in fp32 if that is wider."""

import torch
from torch.nn import functional

from tests.support import reference


def cross_entropy(
    logits,
    target,
    *,
    logit_scale=1.0,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=0.0,
    z_loss=0.0,
    group=None,
):
    assert group is None
    z = logit_scale * logits.to(torch.promote_types(logits.dtype, torch.float32))
    z = softcap * torch.tanh(z / softcap) if softcap else z
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "reduction": "none"}
    losses = functional.cross_entropy(z.reshape(-1, z.shape[-1]), target.flatten().long(), **options)
    counts = target != ignore_index
    losses = losses.view(target.shape) + (z_loss * z.logsumexp(-1).square() * counts if z_loss else 0)
    if reduction == "none":
        return losses
    return losses.sum() / (counts.sum().clamp(min=1) if reduction == "mean" else 1)


def linear_cross_entropy(x, weight, target, bias=None, **options):
    return cross_entropy(functional.linear(x, weight, bias), target, **options)


def term_sizes(x, weight, target, bias, dloss, **options):
    """For the loss and each gradient, the largest root-sum-square of the terms that an element sums."""
    x, weight = x.detach().double().reshape(-1, x.shape[-1]), weight.detach().double()
    logits = functional.linear(x, weight, None if bias is None else bias.detach().double()).requires_grad_()
    loss = cross_entropy(logits.view(*target.shape, len(weight)), target, **options)
    squares = torch.autograd.grad(loss, logits, dloss.double())[0].square()
    sums = squares @ weight.square(), squares.T @ x.square(), squares.sum(0)
    return [0.0, *(reference.largest(t) ** 0.5 for t in sums)]
