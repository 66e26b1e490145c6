"""The FLOPs of grouped layers. Only the device knows which rows are in a group, so all count."""

from typing import Any

from .._dispatch import Count, counts_flops


@counts_flops("_grouped_fwd")
@counts_flops("_grouped_fwd_with_handles")
def forward(call: Any) -> Count:
    rows = call.x if call.tokens is None else call.tokens
    return 2 * rows.shape[0] * call.weight.shape[1] * call.weight.shape[2]


@counts_flops("_grouped_bwd")
@counts_flops("_grouped_bwd_with_handles")
def backward(call: Any) -> Count:
    multiplies = call.wants_dx or call.wants_dx_data or call.wants_dx_data_t or call.wants_drow_weights
    return 2 * call.rows * call.n * call.k * (multiplies + call.wants_dweight)
