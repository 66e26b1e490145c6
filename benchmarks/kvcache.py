"""flash_attn_with_kvcache in bf16, as a percentage of a copy of as many bytes as it reads of the cache.

A step appends one token to each sequence, with rotary embedding. flash_attn_func only reads.
"""

import argparse
import functools
from typing import NamedTuple

import torch

import timing
import turbofan


class Case(NamedTuple):
    lengths: list[int]
    heads: int = 32
    kv_heads: int = 8
    d: int = 128
    queries: int = 1


CASES = {
    "8 x 32768": Case([32768] * 8),
    "1 x 131072": Case([131072]),
    "1 x 8192": Case([8192]),
    "256 x 1024": Case([1024] * 256),
    "100 ragged": Case([50 * (i * 37 % 100) + 7 for i in range(100)]),
    "one long of 64": Case([131072] + [500] * 63),
    "4 queries": Case([8192] * 24, queries=4),
    "8 queries": Case([8192] * 24, queries=8),
    "64/8 x 64": Case([6000] * 48, 64, 8, 64),
    "16/4 x 256": Case([6000] * 24, 16, 4, 256),
    "32/32 x 96": Case([3000] * 20, 32, 32, 96),
}
DEVICE = "cuda"


def normal(*sizes: int) -> torch.Tensor:
    return torch.empty(sizes, device=DEVICE, dtype=torch.bfloat16).normal_()


def steps_of(case: Case, page_size: int) -> dict[str, timing.Call]:
    """The pages are the unpaged cache's rows, in a random order."""
    lengths, heads, kv_heads, d, queries = case
    batch, width = len(lengths), -(-max(lengths) // page_size)
    ends = torch.tensor(lengths, dtype=torch.int32, device=DEVICE) - queries
    q, k, v = (normal(batch, queries, count, d) for count in (heads, kv_heads, kv_heads))
    caches = normal(2, batch, width * page_size, kv_heads, d)
    angles = normal(width * page_size, d // 2)
    step = functools.partial(
        turbofan.flash_attn_with_kvcache, q, k=k, v=v, rotary_cos=angles.cos(), rotary_sin=angles.sin(),
        cache_seqlens=ends, causal=True,
    )  # fmt: skip
    table = torch.randperm(batch * width, dtype=torch.int32, device=DEVICE).view(batch, width)
    steps = {
        "unpaged": functools.partial(step, *caches),
        "paged": functools.partial(step, *caches.view(2, -1, page_size, kv_heads, d), block_table=table),
    }
    whole = functools.partial(turbofan.flash_attn_func, q, *caches, causal=True, seqlens_k=ends + queries)
    timing.check_agreement(
        [turbofan.flash_attn_with_kvcache(q, *caches, cache_seqlens=ends + queries, causal=True)], [whole()]
    )
    return steps | {"flash_attn_func": whole}


def measure(name: str, page_size: int, share: float) -> None:
    case = CASES[name]
    steps = steps_of(case, page_size)
    copies = timing.copies(normal(sum(case.lengths), case.kv_heads, case.d))  # reads half, and writes half
    seconds = timing.gpu_seconds(steps | copies, share=share)
    copy = min(seconds[kind] for kind in copies)
    host = timing.host_seconds({"paged": steps["paged"]}, calls=10)["paged"]
    shares = (f"{100 * copy / seconds[kind]:.0f}" for kind in steps)
    timing.print_row([name, f"{1e6 * seconds['paged']:.0f}", *shares, f"{1e6 * host:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--time-share", type=float, default=0.3, help="of the usual time for each case")
    args = parser.parse_args()
    timing.start()
    timing.print_header(["Keys", "Paged, us", "Unpaged, %", "Paged, %", "`flash_attn_func`, %", "Host, us"])
    for name in args.cases:
        timing.survives(name, functools.partial(measure, name, args.page_size, args.time_share))


if __name__ == "__main__":
    main()
