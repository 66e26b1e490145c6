"""Inputs and comparisons that the losses' tests share."""

import functools
import os

import torch

from tests.loss import reference as loss_reference
from tests.support import reference

EVERY_OPTION = {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def reads_targets(device):
    """On the host, as the CPU's kernels do and the emulator's do not."""
    return device == "cpu" and "TURBOFAN_EMULATOR_LIBRARY" not in os.environ


def draw_target(device, shape, classes):
    """With the first and the last class, and ignored tokens."""
    target = torch.randint(classes, shape)
    target.view(-1)[:3] = torch.tensor([0, classes - 1, -100])[: target.numel()]
    return target.masked_fill(torch.rand(shape) < 0.1, -100).to(device)


def upstream(target, reduction):
    return (torch.randn(target.shape) if reduction == "none" else torch.tensor(0.7)).to(target.device)


def draw_head(device, dtype, shape, features, classes):
    """x, weight and bias."""
    operands = torch.randn(*shape, features), 2 * torch.randn(classes, features) / features**0.5
    return [t.to(device, dtype) for t in (*operands, torch.randn(classes))]


def head_loss(x, weight, target, bias=None, **options):
    """linear_cross_entropy, with the keyword `budget` in bytes."""
    return torch.ops.turbofan._head_loss(x, weight, target, bias, **options)[0]


def on_operands(function, target, **options):
    return lambda x, weight, bias=None: function(x, weight, target, bias, **options)


def assert_head_matches(function, operands, target, **options):
    """`options` are the reference's too."""
    dloss = upstream(target, options.get("reduction"))
    sizes = loss_reference.term_sizes(*operands[:2], target, (*operands, None)[2], dloss, **options)
    functions = (on_operands(f, target, **options) for f in (function, loss_reference.linear_cross_entropy))
    return reference.assert_matches(*functions, operands, [dloss], sizes[: 1 + len(operands)])


def within(budget):
    return functools.partial(head_loss, budget=budget)
