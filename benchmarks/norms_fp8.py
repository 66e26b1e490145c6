"""The norms that write FP8 and its transpose, beside the norm and then the quantiser. See timing.py.

Each cell has microseconds: fused, then separate, and in brackets the fused form as a percentage of a plain
copy of the bytes that must move. Tensorwise and rowwise scaling write their values and read them again,
which counts. The backward adds the residual's gradient, and also keeps dx in 16 bits. The library itself
chooses the separate kernels where those are faster, and the two times are then alike.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import timing
import turbofan  # noqa: F401

EPS = 1e-6
SCALINGS = {"delayed": 0, "tensorwise": 0, "rowwise": 1, "blockwise": 2}  # tfan_scaling
BYTES = {"fwd": 4, "add fwd": 8, "bwd": 10}  # for each element, where the scales are known in time

ops = torch.ops.turbofan
Request = dict[str, Any]
Results = tuple[Tensor, ...]


def request_for(recipe: str, device: str) -> Request:
    """As the linear layers make it."""
    copy = [16, 128 if recipe == "blockwise" else 16, 0]
    amax = torch.tensor(32.0, device=device) if recipe == "delayed" else None
    return {"layout": [0, SCALINGS[recipe], *copy, *copy, 1, 0], "amax": amax}


def candidates(
    name: str, tensors: list[Tensor], centres: bool, request: Request
) -> dict[str, Callable[[], Results]]:
    """Both return the copies."""
    x, second, third, weight = tensors
    if name == "bwd":
        bias_dtype = weight.dtype if centres else None
        common: tuple[Any, ...] = (
            second,
            third,
            x,
            weight,
            EPS,
            False,
            centres,
            [True, True, False],
            bias_dtype,
        )
        fused = functools.partial(ops._norm_quantize_bwd, *common, **request)
        alone = functools.partial(ops._norm_bwd, *common)
    else:
        common = (x, weight, second if name == "add fwd" else None, weight if centres else None, EPS, False)
        fused = functools.partial(ops._norm_quantize_fwd, *common, centres, False, **request)
        alone = functools.partial(ops._norm_fwd, *common, "layer" if centres else "rms", None)
    return {"fused": lambda: fused()[-5:], "separate": lambda: ops._quantize(alone()[0], **request)}


def check(both: dict[str, Callable[[], Results]]) -> None:
    """The two sum a row in different orders, so a few codes may differ."""
    timing.check_agreement(*([t for t in call() if t is not None] for call in both.values()))


def bytes_moved(name: str, recipe: str) -> int:
    again = 2 if name == "bwd" else 4
    return BYTES[name] + (again if recipe in ("tensorwise", "rowwise") else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--widths", nargs="+", type=int, default=[1024, 4096, 8192])
    parser.add_argument("--recipes", nargs="+", choices=SCALINGS, default=list(SCALINGS))
    parser.add_argument("--norms", nargs="+", choices=["rms", "layer"], default=["rms", "layer"])
    parser.add_argument(
        "--time-share", type=float, default=0.2, help="of the usual time that each case runs for"
    )
    args = parser.parse_args()
    timing.start()

    normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    source = normal(1 << 27)
    copy_rate = 2 * source.nbytes / min(timing.gpu_seconds(timing.copies(source)).values())
    print(f"A copy moves {copy_rate / 1e9:.0f} GB/s.")
    timing.print_header([f"{args.rows} rows", "width", "recipe", *BYTES])
    for norm in args.norms:
        for width in args.widths:
            tensors = [*(normal(args.rows, width) for _ in range(3)), normal(width)]
            for recipe in args.recipes:
                cells = []
                for name in BYTES:
                    both = candidates(name, tensors, norm == "layer", request_for(recipe, "cuda"))
                    check(both)
                    fused, separate = timing.gpu_seconds(both, share=args.time_share).values()
                    share = bytes_moved(name, recipe) * args.rows * width / copy_rate / fused
                    cells.append(f"{1e6 * fused:.1f}, {1e6 * separate:.1f} ({100 * share:.0f})")
                timing.print_row([norm, width, recipe, *cells])


if __name__ == "__main__":
    main()
