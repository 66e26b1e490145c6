"""The FLOPs of the linear layers, which are those of their matrix products."""

from typing import Any

from .._dispatch import Count, counts_flops


@counts_flops("_quantized_mm")
@counts_flops("_add_to_main_grad")
@counts_flops("_kept_weight_mm")
def product(call: Any) -> Count:
    return 2 * call.rows * call.columns * call.depth
