"""flash_attn_with_kvcache in plain PyTorch: it indexes the cache, and then is attention's reference."""

import torch

from tests.attention.reference import Expected
from tests.rope.reference import rope


class Step:
    """Takes the operator's keywords. `caches` are as they should be left, with their rows `written`."""

    def __init__(
        self, q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, rotary_interleaved=True, num_splits=0,
        return_softmax_lse=False, **options,
    ):  # fmt: skip
        def steps(count):
            return torch.arange(count, device=q.device)

        batch, page_size = len(q), k_cache.shape[1]
        table = steps(len(k_cache))[:, None] if block_table is None else block_table.long()
        table = table[:batch] if cache_batch_idx is None else table[cache_batch_idx.long()]
        zeros = torch.zeros_like(steps(batch))
        ends = zeros + (page_size * table.shape[1] if cache_seqlens is None else cache_seqlens)
        starts = zeros + (0 if cache_leftpad is None else cache_leftpad)

        def places(positions):
            return table.gather(1, positions // page_size), positions % page_size

        def turned(x, positions):
            tables = rotary_cos.double(), rotary_sin.double()
            return rope(x.double(), *tables, positions=positions, interleaved=rotary_interleaved).to(x.dtype)

        self.caches = [k_cache.clone(), v_cache.clone()]
        self.written = torch.zeros(k_cache.shape[:2], dtype=torch.bool, device=q.device)
        if k is not None:
            positions = ends[:, None] + steps(k.shape[1])
            if rotary_cos is not None:
                advances = options.get("causal", False) or options.get("window_size", (-1, -1)) != (-1, -1)
                q, k = turned(q, ends[:, None] + advances * steps(q.shape[1])), turned(k, positions)
            for cache, new in zip([*self.caches, self.written], (k, v, True), strict=True):
                cache[places(positions)] = new
            ends = ends + k.shape[1]

        lengths = (ends - starts).clamp(min=0)
        positions = starts[:, None] + steps(max([0, *lengths.tolist()]))
        left = options.get("window_size", (-1, -1))[0]
        is_seen = (positions < ends[:, None]) & (
            (left < 0) | (positions >= ends[:, None] - q.shape[1] - left)
        )
        pages, rows = places(positions.where(is_seen, 0))
        keys, values = (
            c[pages.where(is_seen, 0), rows].where(is_seen[..., None, None], 0) for c in self.caches
        )
        self.expected = Expected(
            q, keys, values, None, seqlens_k=lengths, return_lse=return_softmax_lse, **options
        )

    def assert_met_by(self, results):
        self.expected.assert_met_by(dict(zip(("out", "lse"), results, strict=False)))
