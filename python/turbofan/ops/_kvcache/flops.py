"""As in attention, each pair of a query and a key counts, and here every sequence is taken to be full."""

from typing import Any

from .._dispatch import Count, counts_flops


@counts_flops("_kvcache_append")
@counts_flops("_kvcache_attend")
def cached_attention(call: Any) -> Count:
    keys = call.k_cache.size(1) * (1 if call.block_table is None else call.block_table.size(1))
    batch, queries, heads, d = call.q.shape
    return 2 * batch * heads * queries * keys * (d + call.v_cache.size(3))
