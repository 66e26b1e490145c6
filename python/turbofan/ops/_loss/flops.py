"""The FLOPs of linear_cross_entropy, which are those of the products that each pass makes."""

from typing import Any

from .._dispatch import Count, counts_flops


def products(call: Any, makes_logits: bool) -> Count:
    count = int(makes_logits) + sum(call.wanted[:2])
    return 2 * count * call.x.numel() * call.weight.shape[0]


@counts_flops("_linear_loss_fwd")
def forward(call: Any) -> Count:
    return products(call, True)


@counts_flops("_linear_loss_bwd")
def backward(call: Any) -> Count:
    return products(call, call.kept is None)
