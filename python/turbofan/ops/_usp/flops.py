"""One rank's even share of attention's FLOPs."""

from typing import Any

from .._attention.flops import attention_backward, attention_forward
from .._dispatch import Count, counts_flops


@counts_flops("_usp_fwd")
def usp_forward(call: Any) -> Count:
    return attention_forward(call, call.ulysses_size * call.ring_size)


@counts_flops("_usp_bwd")
def usp_backward(call: Any) -> Count:
    """Its q and k are those after the Ulysses exchange, with a share of the heads."""
    return attention_backward(call, call.ring_size)
