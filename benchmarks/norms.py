"""The norms and softmax in bf16, beside eager torch, torch.compile and Liger. See timing.py for the method.

Large tensors are reported as a percentage of a plain copy of the bytes that must move. Few rows are
reported in microseconds, of GPU time and of host time. Liger is left out unless it is installed.
"""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as functional
from torch import Tensor

import timing
import turbofan

EPS = 1e-6
LARGE_ELEMENTS = 1 << 27  # 256 MiB a tensor, four to five times the L2
WIDTHS = [128, 1536, 4096, 7168, 16384, 65536]
CANDIDATES = ["turbofan", "eager", "compiled", "Liger"]
BOTH_PASSES = [f"{direction} {name}" for direction in ("fwd", "bwd") for name in CANDIDATES]

Function = Callable[..., Any]


def torch_rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def torch_bare_rmsnorm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], None, EPS)


def torch_bare_layernorm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=EPS)


def torch_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch_rmsnorm(total, weight), total


def dual_rmsnorm(x1: Tensor, x2: Tensor, weight1: Tensor, weight2: Tensor) -> tuple[Tensor, Tensor]:
    return turbofan.dual_rmsnorm(x1, weight1, x2, weight2)


def one_after_the_other(norm: Function) -> Function:
    return lambda x1, x2, weight1, weight2: (norm(x1, weight1), norm(x2, weight2))


def torch_layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, EPS)


def torch_add_layernorm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch_layernorm(total, weight, bias), total


def torch_softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


@dataclass(frozen=True)
class Operator:
    ours: Function
    eager: Function
    matrices: int  # among the arguments, and among the results
    vectors: int
    moved: tuple[int, int]  # matrices that the forward and the backward have to read or write


OPERATORS = {
    "rmsnorm": Operator(turbofan.rmsnorm, torch_rmsnorm, 1, 1, (2, 3)),
    "add_rmsnorm": Operator(turbofan.add_rmsnorm, torch_add_rmsnorm, 2, 1, (4, 4)),
    "dual_rmsnorm": Operator(dual_rmsnorm, one_after_the_other(torch_rmsnorm), 2, 2, (4, 6)),
    "layernorm": Operator(turbofan.layernorm, torch_layernorm, 1, 2, (2, 3)),
    "add_layernorm": Operator(turbofan.add_layernorm, torch_add_layernorm, 2, 2, (4, 4)),
    "rmsnorm_no_weight": Operator(lambda x: turbofan.rmsnorm(x, None), torch_bare_rmsnorm, 1, 0, (2, 3)),
    "layernorm_no_weight": Operator(
        lambda x: turbofan.layernorm(x, None), torch_bare_layernorm, 1, 0, (2, 3)
    ),
    "softmax": Operator(turbofan.scaled_softmax, torch_softmax, 1, 0, (2, 3)),
}


def liger_function(name: str) -> Function | None:
    from liger_kernel.transformers import functional as liger

    functions: dict[str, Function] = {
        "rmsnorm": lambda x, w: liger.liger_rms_norm(x, w, EPS, in_place=False),
        "add_rmsnorm": lambda x, r, w: liger.liger_fused_add_rms_norm(x, r, w, EPS, in_place=False),
        "layernorm": lambda x, w, b: liger.liger_layer_norm(x, w, b, EPS),
        "add_layernorm": lambda x, r, w, b: (liger.liger_layer_norm(total := x + r, w, b, EPS), total),
        "rmsnorm_no_weight": lambda x: liger.liger_rms_norm(x, None, EPS, in_place=False),
        "softmax": liger.liger_softmax,
    }
    functions["dual_rmsnorm"] = one_after_the_other(functions["rmsnorm"])
    return functions.get(name)


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def prepare(name: str, rows: int, width: int, peers: list[str]) -> list[dict[str, timing.Call]]:
    """Checks each candidate against fp32, and returns the forwards and the backwards."""
    op = OPERATORS[name]
    inputs = [normal(rows, width) for _ in range(op.matrices)] + [normal(width) for _ in range(op.vectors)]
    grads = [normal(rows, width) for _ in range(op.matrices)]
    expected = timing.passes(
        op.eager, [t.float().requires_grad_() for t in inputs], [t.float() for t in grads]
    )[2]

    torch.compiler.reset()
    functions = {"turbofan": op.ours, "eager": op.eager, "compiled": torch.compile(op.eager, dynamic=False)}
    if "Liger" in peers and importlib.util.find_spec("liger_kernel") and (liger := liger_function(name)):
        functions["Liger"] = liger
    both: list[dict[str, timing.Call]] = [{}, {}]
    for candidate, function in functions.items():
        if candidate not in ("turbofan", *peers):
            continue
        try:
            *calls, results = timing.passes(function, [t.requires_grad_() for t in inputs], grads)
            timing.check_agreement(results, expected)
        except Exception as error:
            if candidate == "turbofan":
                raise
            print(f"{candidate} is left out of {name} {rows} x {width}: {error!r:.200}", file=sys.stderr)
            continue
        both[0][candidate], both[1][candidate] = calls
    return both


def cells_of(values: dict[str, float], digits: int) -> list[str]:
    return [f"{values[name]:.{digits}f}" if name in values else "" for name in CANDIDATES]


def large_tensors(
    names: list[str], widths: list[int], peers: list[str], copy_once: bool, share: float
) -> None:
    timing.print_header(["% of copy", "width", "copy GB/s", *BOTH_PASSES])
    copy_rates: dict[int, float] = {}  # in bytes a second, by the matrices moved
    for name in names:
        for width in widths:
            rows, cells = LARGE_ELEMENTS // width, []
            for candidates, moved in zip(
                prepare(name, rows, width, peers), OPERATORS[name].moved, strict=True
            ):
                source = normal(rows * width * moved // 2)
                copies = {} if copy_once and moved in copy_rates else timing.copies(source)
                seconds = timing.gpu_seconds(candidates | copies, share=share)
                if copies:
                    copy_rates[moved] = 2 * source.nbytes / min(seconds[copy] for copy in copies)
                copy_seconds = 2 * source.nbytes / copy_rates[moved]
                cells += cells_of({k: 100 * copy_seconds / t for k, t in seconds.items()}, 0)
            timing.print_row([name, width, f"{copy_rates[moved] / 1e9:.0f}", *cells])


def few_rows(names: list[str], widths: list[int], peers: list[str]) -> None:
    timing.print_header(["GPU us", "rows", "width", *BOTH_PASSES])
    for name in names:
        for width in widths:
            for rows in (1, 64):
                cells = []
                for candidates in prepare(name, rows, width, peers):
                    seconds = timing.gpu_seconds(candidates, small=True)
                    cells += cells_of({k: 1e6 * t for k, t in seconds.items()}, 2)
                timing.print_row([name, rows, width, *cells])


def single_calls() -> None:
    """Host time, and what dependent launch gains in a chain of calls."""
    timing.print_header(
        ["rmsnorm, 4096 wide", "rows", "host us", "F.rms_norm", "ratio", "GPU us", "without PDL"]
    )
    for rows, trains in ((1, False), (64, False), (1, True), (64, True)):
        x, weight = normal(rows, 4096), normal(4096).requires_grad_(trains)
        ours = functools.partial(turbofan.rmsnorm, x, weight, EPS)
        host = timing.host_seconds(
            {"ours": ours, "torch": functools.partial(functional.rms_norm, x, (4096,), weight, EPS)}
        )
        gpu = timing.gpu_seconds(
            {"with": ours, "without": functools.partial(ours, enable_pdl=False)}, small=True
        )
        timing.print_row(
            [
                "training" if trains else "inference",
                rows,
                *(f"{1e6 * t:.1f}" for t in host.values()),
                f"{host['ours'] / host['torch']:.2f}",
                *(f"{1e6 * t:.2f}" for t in gpu.values()),
            ]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--widths", nargs="*", type=int, default=WIDTHS, help="of the large tensors")
    parser.add_argument("--few-row-widths", nargs="*", type=int, default=[128, 4096, 16384])
    parser.add_argument("--peers", nargs="*", choices=CANDIDATES[1:], default=CANDIDATES[1:])
    parser.add_argument("--large-peers", nargs="*", choices=CANDIDATES[1:], help="if not those of --peers")
    parser.add_argument(
        "--copy-once", action="store_true", help="time each size of copy once, not beside every case"
    )
    parser.add_argument(
        "--time-share", type=float, default=1.0, help="of the usual time that each large case runs for"
    )
    args = parser.parse_args()
    large_peers = args.peers if args.large_peers is None else args.large_peers
    timing.start()
    # The backward is run many times on one forward.
    torch._functorch.config.donated_buffer = False

    single_calls()
    large_tensors(args.operators, args.widths, large_peers, args.copy_once, args.time_share)
    few_rows(args.operators, args.few_row_widths, args.peers)
    print("\nKernels that ran, at the last width:")
    for name in args.operators if args.widths else []:
        both = prepare(name, LARGE_ELEMENTS // args.widths[-1], args.widths[-1], [])
        print(
            *(f"  {name}: {kernel}" for kernel in timing.kernel_names(*(p["turbofan"] for p in both))),
            sep="\n",
        )


if __name__ == "__main__":
    main()
