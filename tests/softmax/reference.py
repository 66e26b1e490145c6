"""Softmax and its masks in plain PyTorch, in the dtype of their inputs."""

import math

import torch

HIDING_BIAS = -1e9


def hides(bias):
    """The comparison is in the bias's dtype, so -1e9 still hides after rounding to bf16."""
    return (bias <= HIDING_BIAS) | (bias == torch.finfo(bias.dtype).min)


def causal_mask(rows, columns, device):
    return torch.ones(rows, columns, dtype=torch.bool, device=device).tril(columns - rows)


def masked_softmax(logits, visible):
    """Softmax and log-sum-exp over the visible columns; 0 and -inf for a row with none."""
    has_any = visible.any(-1, keepdim=True)
    logits = logits.masked_fill(~visible & has_any, -math.inf)
    weights = torch.softmax(logits, -1).masked_fill(~has_any, 0)
    return weights, torch.logsumexp(logits, -1).masked_fill(~has_any.squeeze(-1), -math.inf)


def scaled_softmax(x, scale=1.0, mask=None, bias=None, causal=False):
    logits, visible = x * scale, torch.ones_like(x, dtype=torch.bool)
    if mask is not None:
        visible = visible & mask
    if causal:
        visible = visible & causal_mask(*x.shape[-2:], x.device)
    if bias is not None:
        logits, visible = logits + bias.masked_fill(hides(bias), 0).to(x.dtype), visible & ~hides(bias)
    return masked_softmax(logits, visible)[0]
