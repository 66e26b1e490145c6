"""Sorting routes and moving rows in bf16, beside PyTorch. See timing.py for the method.

The private operators are called as the experts call them. Each is also given as a percentage of a plain copy
of as many bytes as its operands have. A row that several routes share counts once.
"""

import argparse
import functools

import torch
from torch import Tensor

import timing
import turbofan  # noqa: F401

# Qwen3-30B-A3B, fine-grained experts, Mixtral, gpt-oss, one route at DeepSeek-V3's width, and a short batch.
SHAPES = ["8192x2048x128x8", "24576x1536x128x8", "8192x4096x8x2", "8192x2880x32x4", "16384x7168x16x1"]
SHAPES += ["256x2048x16x8"]
FLOAT32 = 6  # c10::ScalarType
SHARE = 0.1

ops = torch.ops.turbofan


def torch_sort(experts: Tensor, weights: Tensor, count: int) -> list[Tensor]:
    bins, routes = experts.flatten().sort(stable=True)
    offsets = torch.searchsorted(bins, torch.arange(count + 1, device=bins.device))
    places = torch.empty_like(routes).scatter_(0, routes, torch.arange(len(routes), device=bins.device))
    return [offsets, routes // experts.shape[1], places.view_as(experts), weights.flatten()[routes]]


@torch.compile(dynamic=True)
def torch_combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (rows[places] * weights[..., None]).sum(1).to(rows.dtype)


def measure(tokens: int, d: int, count: int, top_k: int) -> None:
    weights, experts = torch.rand(tokens, count, device="cuda").topk(top_k)
    experts, skewed = experts.int(), torch.zeros_like(experts, dtype=torch.int32)
    x, rows, bias = (
        torch.randn(n, d, device="cuda", dtype=torch.bfloat16) for n in (tokens, tokens * top_k, count)
    )
    offsets, row_tokens, places, row_weights = ops._sort_routes(experts, weights, count)
    one_group = ops._sort_routes(skewed, None, count)[0]
    timing.check_agreement([row_tokens, places], torch_sort(experts, weights, count)[1:3])
    timing.check_agreement(
        ops._combine(rows, places, weights, None)[:1], [torch_combine(rows, places, weights)]
    )

    both = x.nbytes + rows.nbytes
    sums = functools.partial(ops._group_sums, dtype=FLOAT32)
    cases: dict[str, tuple[int, timing.Call, timing.Call | None]] = {
        "sort": (
            0,
            lambda: ops._sort_routes(experts, weights, count),
            lambda: torch_sort(experts, weights, count),
        ),
        "sort, one expert": (0, lambda: ops._sort_routes(skewed, weights, count), None),
        "combine": (
            both,
            lambda: ops._combine(rows, places, weights, None),
            lambda: torch_combine(rows, places, weights),
        ),
        "combine, with the weights' gradient": (
            both,
            lambda: ops._combine(rows, places, None, row_weights),
            None,
        ),
        "gather": (
            both,
            lambda: ops._combine(x, row_tokens[:, None], None, None),
            lambda: x.index_select(0, row_tokens),
        ),
        "dot products with rows": (both, lambda: ops._row_dots(x, rows, places), None),
        "dot products with biases": (x.nbytes, lambda: ops._row_dots(x, bias, experts), None),
        "group sums": (rows.nbytes, lambda: sums(rows, offsets, None, None), None),
        "group sums, one expert": (
            rows.nbytes,
            lambda: sums(rows, one_group, None, None),
            lambda: rows.sum(0),
        ),
        "group sums, gathered": (x.nbytes, lambda: sums(x, offsets, row_tokens, row_weights), None),
    }
    seconds_of = functools.partial(timing.gpu_seconds, small=rows.nbytes < 1 << 24, share=SHARE)
    rate = 2 * rows.nbytes / min(seconds_of(timing.copies(rows)).values())
    title = f"{tokens} x {d}, top {top_k} of {count} (copy: {rate / 1e9:.0f} GB/s)"
    timing.print_header([title, "us", "% of copy", "PyTorch us"])
    for name, (moved, ours, peer) in cases.items():
        seconds = seconds_of({"ours": ours} | ({"peer": peer} if peer else {}))
        share = f"{100 * moved / rate / seconds['ours']:.0f}" if moved else ""
        peer_time = f"{1e6 * seconds['peer']:.1f}" if peer else ""
        timing.print_row([name, f"{1e6 * seconds['ours']:.1f}", share, peer_time])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="as TOKENSxWIDTHxEXPERTSxTOP_K")
    args = parser.parse_args()
    timing.start()
    for shape in args.shapes:
        measure(*map(int, shape.split("x")))


if __name__ == "__main__":
    main()
