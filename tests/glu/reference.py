"""Gated linear units in plain PyTorch, in the dtype of their inputs."""

import math

import torch
import torch.nn.functional as F

ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]  # by tfan_activation


def glu(gate, up, activation="silu", *, alpha=1.0, limit=None, offset=0.0):
    if limit is not None:
        gate, up = (
            gate.where(~(gate > limit), limit),
            up.where(~(up.abs() > limit), limit * up.detach().sign()),
        )
    if activation == "silu":
        return gate * torch.sigmoid(alpha * gate) * (up + offset)
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * (up + offset)


def sides(h, interleaved=False):
    return h.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(-1 if interleaved else -2)


def packed_glu(h, bias=None, activation="silu", *, interleaved=False, **options):
    return glu(*sides(h if bias is None else h + bias, interleaved), activation, **options)


def in_the_tail(gate, activation):
    """The activation alone, in forms that keep their relative precision for negative gates."""
    if activation == "gelu":
        return gate * torch.special.erfc(-gate / math.sqrt(2)) / 2
    inner = gate if activation == "silu" else math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)
    return gate * torch.sigmoid(inner)
