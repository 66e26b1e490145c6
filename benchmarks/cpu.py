"""The CPU kernels against torch's, on the same threads: `python benchmarks/cpu.py`.

Attention is compared with the flash kernel of `scaled_dot_product_attention`, each side in its own usual
memory order, and RMSNorm with `F.rms_norm`. Results are checked first. Candidates take turns, in an order
that is reversed each round, and the median counts. With one thread the clock is the process's CPU time,
which other programs disturb less than they do the wall clock.
"""

import argparse
import functools
import itertools
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import timing
import turbofan

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
NORM_SHAPES = [(512, 1024), (4096, 1024), (4096, 4096)]


def seconds(candidates: Mapping[str, timing.Call], budget: float) -> dict[str, float]:
    """Runs two rounds at least, and more until `budget` seconds have passed."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    deadline = clock() + budget
    for round_number in itertools.count():
        if round_number >= 2 and clock() > deadline:
            break
        for name in list(candidates)[:: -1 if round_number % 2 else 1]:
            begin = clock()
            candidates[name]()
            samples[name].append(clock() - begin)
    return {name: statistics.median(values) for name, values in samples.items()}


def cells(times: Mapping[str, float]) -> list[str]:
    ours, theirs = times["turbofan"], times["torch"]
    return [f"{ours * 1e3:.3g}" if ours < 0.1 else f"{ours * 1e3:.0f}", f"{theirs / ours:.2f}"]


def attention_row(dtype: str, s: int, d: int, causal: bool, heads: int, budget: float) -> None:
    *inputs, dout = (torch.randn(1, heads, s, d, dtype=DTYPES[dtype]) for _ in range(4))
    *own_inputs, own_dout = (t.transpose(1, 2).contiguous() for t in (*inputs, dout))
    for t in (*inputs, *own_inputs):
        t.requires_grad_()
    ours = timing.passes(functools.partial(turbofan.flash_attn_func, causal=causal), own_inputs, [own_dout])
    theirs = timing.passes(
        functools.partial(F.scaled_dot_product_attention, is_causal=causal), inputs, [dout]
    )
    timing.check_agreement([t.transpose(1, 2) for t in ours[2]], theirs[2])
    forward = seconds({"turbofan": ours[0], "torch": theirs[0]}, budget)
    backward = seconds({"turbofan": ours[1], "torch": theirs[1]}, budget)
    timing.print_row([dtype, s, d, "causal" if causal else "none", *cells(forward), *cells(backward)])


def norm_row(dtype: str, rows: int, cols: int, budget: float) -> None:
    x, dy = (torch.randn(rows, cols, dtype=DTYPES[dtype]) for _ in range(2))
    inputs = x.requires_grad_(), torch.randn(cols, dtype=x.dtype, requires_grad=True)

    def step(norm: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        y = norm(*inputs)
        return [y, *torch.autograd.grad(y, inputs, dy)]

    def ours() -> list[Tensor]:
        return step(lambda x, weight: turbofan.rmsnorm(x, weight, 1e-6))

    def theirs() -> list[Tensor]:
        return step(lambda x, weight: F.rms_norm(x, [cols], weight, 1e-6))

    timing.check_agreement(ours(), theirs())
    timing.print_row([dtype, rows, cols, *cells(seconds({"turbofan": ours, "torch": theirs}, budget))])


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, "
        f"TURBOFAN_CPU_PATH={os.environ.get('TURBOFAN_CPU_PATH', '')}, "
        f"torch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["attention", "rmsnorm"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--heads", type=int, help="by default one for each thread, so that torch uses them all"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 4096])
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each ratio")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    heads = args.heads or args.threads
    print(describe_machine())

    passed = True
    if args.only != "rmsnorm":
        print(f"\nAttention, one sequence with {heads} heads")
        timing.print_header(["dtype", "s", "d", "Mask", "Forward, ms", "x torch", "Backward, ms", "x torch"])
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for case in itertools.product(args.dtypes, args.lengths, args.dims, [False, True]):
                passed &= timing.survives(
                    str(case), functools.partial(attention_row, *case, heads, args.seconds)
                )
    if args.only != "attention":
        print("\nRMSNorm, forward plus backward")
        timing.print_header(["dtype", "Rows", "Columns", "ms", "x torch"])
        for dtype, shape in itertools.product(args.dtypes, NORM_SHAPES):
            passed &= timing.survives(
                f"{dtype} {shape}", functools.partial(norm_row, dtype, *shape, args.seconds)
            )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
