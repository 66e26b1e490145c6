"""Gated linear units in bf16, beside torch.compile. See timing.py for the method.

Each is also given as a percentage of a plain copy of the bytes that it must move. The FP8 forms write both
copies, and stand beside the same unit followed by the quantiser. Tensorwise and rowwise scaling write the
16-bit result and read it again, which counts.
"""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import timing
import turbofan
from turbofan.ops._glu import packed_glu

SHAPES = ["8192x14336", "8192x3072", "256x3072"]  # the MLPs of Llama 3 8B and Qwen3 0.6B, and a short batch
SCALINGS = {"delayed": 0, "tensorwise": 0, "rowwise": 1, "blockwise": 2}  # tfan_scaling
SHARE = 0.3

Function = Callable[..., Tensor]


@torch.compile(dynamic=True)
def compiled(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def forms(h: Tensor) -> dict[str, tuple[Function, list[Tensor]]]:
    halves, bias = list(h.chunk(2, -1)), torch.randn_like(h[0])
    apart = [t.contiguous() for t in halves]
    gpt_oss = functools.partial(packed_glu, alpha=1.702, limit=7.0, offset=1.0, interleaved=True)
    return {
        "torch.compile": (compiled, apart),
        "two tensors": (turbofan.glu, apart),
        "halves": (turbofan.glu, halves),
        "even and odd columns": (turbofan.glu, [h[:, ::2], h[:, 1::2]]),
        "gelu": (functools.partial(turbofan.glu, activation="gelu"), apart),
        "gelu_tanh": (functools.partial(turbofan.glu, activation="gelu_tanh"), apart),
        "one tensor": (packed_glu, [h]),
        "one tensor, bias": (packed_glu, [h, bias]),
        "gpt-oss: interleaved, bias, limit": (gpt_oss, [h, bias]),
    }


def producers(h: Tensor, dy: Tensor | None, recipe: str) -> dict[str, timing.Call]:
    """The private operators, as the linear layers call them."""
    padding = [16, 128 if recipe == "blockwise" else 16, 0]
    layout = [int(dy is not None), SCALINGS[recipe], *padding, *padding, 1, 1]
    amax = torch.tensor(100.0, device=h.device) if recipe == "delayed" else None
    ops = torch.ops.turbofan

    def produce(layout: list[int], amax: Tensor | None) -> list[Tensor]:
        return list(
            ops._glu_produce(h, None, dy, 0, 1.0, None, 0.0, False, layout, 0, amax, None, False, False)
        )

    return {
        "fused": lambda: produce(layout, amax),
        "apart": lambda: ops._quantize(produce([0] * 10, None)[0], layout, amax=amax),
    }


def cells(seconds: float, copy_seconds: float) -> list[str]:
    return [f"{1e6 * seconds:.1f}", f"{100 * copy_seconds / seconds:.0f}"]


def measure(rows: int, n: int) -> None:
    h, dy = (torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16) for cols in (2 * n, n))
    seconds_of = functools.partial(timing.gpu_seconds, small=h.nbytes < 1 << 24, share=SHARE)
    # The time in which a copy moves as many bytes as y has.
    unit = min(seconds_of(timing.copies(h)).values()) / 4
    title = f"{rows} x {n} (copy: {dy.nbytes / unit / 1e9:.0f} GB/s)"

    timing.print_header([title, "fwd us", "% of copy", "bwd us", "% of copy"])
    expected: list[Tensor] = []
    for name, (function, inputs) in forms(h).items():
        forward, backward, results = timing.passes(
            function, [t.detach().requires_grad_() for t in inputs], [dy]
        )
        expected = expected or results
        if name in ("two tensors", "halves"):
            timing.check_agreement(results, expected)
        seconds = seconds_of({"fwd": forward, "bwd": backward})
        timing.print_row([name, *cells(seconds["fwd"], 3 * unit), *cells(seconds["bwd"], 5 * unit)])

    timing.print_header([title, "fwd us", "% of copy", "unfused us", "bwd us", "% of copy", "unfused us"])
    for recipe in SCALINGS:
        row = [f"FP8 {recipe}"]
        passes = 3 if recipe in ("tensorwise", "rowwise") else 1
        for gradient, moved in ((None, 2 + passes), (dy, 3 + 2 * passes)):
            seconds = seconds_of(producers(h, gradient, recipe))
            row += [*cells(seconds["fused"], moved * unit), f"{1e6 * seconds['apart']:.1f}"]
        timing.print_row(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="y's, as ROWSxCOLUMNS")
    args = parser.parse_args()
    timing.start()
    for shape in args.shapes:
        measure(*map(int, shape.split("x")))


if __name__ == "__main__":
    main()
