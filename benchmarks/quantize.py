"""The quantisers, as a percentage of a plain copy of the bytes that each moves. See timing.py for the method.

Tensorwise and rowwise scaling read x twice, which counts. The profiler then times their two passes apart.
"""

import argparse
import functools
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor

import timing
import turbofan

E4M3, FNUZ, E2M1 = 0, 2, 4  # tfan_format
RECIPES = ["tensorwise", "rowwise", "blockwise", "blockwise_2d"]  # by tfan_scaling

# The name, the tensors that the last pass reads, and the call.
Case = tuple[str, list[Tensor], timing.Call]


def quantizer(
    x: Tensor, format: int, recipe: str, both: bool, hadamard: bool = False, **rounding: Tensor
) -> timing.Call:
    """The private quantiser, as the linear layers call it. Only the last copy is rotated."""
    n = 32 if format == E2M1 else 16
    copies = [n, n, 0, n, n, int(hadamard)] if both else [n, n, int(hadamard), 0, 0, 0]
    layout = [format, RECIPES.index(recipe), *copies, int(both and format != E2M1), 0]
    return functools.partial(torch.ops.turbofan._quantize, x, layout, **rounding)


def cases(x: Tensor) -> Iterator[Case]:
    partial = functools.partial
    amax, seed = x.abs().amax().float(), torch.tensor(1, device=x.device)
    for suffix, both in (("", False), (" and transpose", True)):
        for recipe in RECIPES:
            yield f"{recipe}{suffix}", [x], quantizer(x, E4M3, recipe, both)
        yield f"delayed{suffix}", [x], quantizer(x, E4M3, "tensorwise", both, amax=amax)
        yield f"FNUZ blockwise{suffix}", [x], quantizer(x, FNUZ, "blockwise", both)
        mxfp4 = partial(quantizer, x, E2M1, "blockwise", both)
        yield f"MXFP4{suffix}", [x], mxfp4()
        yield f"MXFP4 tiles{suffix}", [x], quantizer(x, E2M1, "blockwise_2d", both)
        yield f"MXFP4{suffix}, Hadamard", [x], mxfp4(True)
        yield f"MXFP4{suffix}, stochastic", [x], mxfp4(seed=seed)
        yield f"MXFP4{suffix}, Hadamard, stochastic", [x], mxfp4(True, seed=seed)
    for recipe in RECIPES:
        stored = list(turbofan.quantize_fp8(x, recipe))
        yield f"dequantise {recipe}", stored, partial(turbofan.dequantize_fp8, *stored, recipe, dtype=x.dtype)
    stored = list(turbofan.quantize_mxfp4(x))
    yield "dequantise MXFP4", stored, partial(turbofan.dequantize_mxfp4, *stored, dtype=x.dtype)


def stack_cases(weight: Tensor) -> Iterator[Case]:
    """Experts' weights. `experts.py --profile` times the kernels that quantise their rows."""
    for suffix, transposed in (("", [0, 0, 0]), (" and transpose", [1, 16, 0])):
        for recipe in ("tensorwise", "rowwise", "blockwise_2d"):
            layout = [E4M3, RECIPES.index(recipe), 1, 16, 0, *transposed, 0, 1]
            yield (
                f"{recipe}{suffix}",
                [weight],
                functools.partial(torch.ops.turbofan._quantize_stack, weight, layout),
            )


def has_amax_pass(name: str) -> bool:
    return name.startswith(("tensorwise", "rowwise"))


def last_pass_bytes(inputs: list[Tensor], call: timing.Call) -> int:
    results = call()
    return sum(
        t.nbytes for t in [*inputs, *(results if isinstance(results, tuple) else [results])] if t is not None
    )


def whole_calls(x: Tensor) -> float:
    """Returns the copy's bytes a second."""
    copy_rate = 2 * x.nbytes / min(timing.gpu_seconds(timing.copies(x)).values())
    timing.print_header([f"{list(x.shape)}, {x.dtype}", "us", f"% of copy ({copy_rate / 1e9:.0f} GB/s)"])
    for name, inputs, call in cases(x) if x.dim() == 2 else stack_cases(x):
        moved = last_pass_bytes(inputs, call) + has_amax_pass(name) * x.nbytes
        seconds = timing.gpu_seconds({name: call})[name]
        timing.print_row([name, f"{1e6 * seconds:.0f}", f"{100 * moved / seconds / copy_rate:.0f}"])
    return copy_rate


def single_passes(x: Tensor, copy_rate: float) -> None:
    timing.print_header([f"{list(x.shape)}, {x.dtype}", "amax pass, % of copy", "cast pass"])
    for name, inputs, call in cases(x):
        if not has_amax_pass(name):
            continue
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(30):
                call()
            torch.cuda.synchronize()
        amaxes, casts = (
            sorted(
                (event.time_range.end, event.time_range.start)
                for event in profile.events()
                if kernel in event.name
            )
            for kernel in ("_amax<", "quantize_fp8<")
        )
        # The cast is launched early and waits, so its time counts from the amax pass's end.
        amax_micros = statistics.median(end - start for end, start in amaxes)
        cast_micros = statistics.median(
            cast[0] - amax[0] for amax, cast in zip(amaxes[::-1], casts[::-1], strict=False)
        )
        rates = [x.nbytes / amax_micros, last_pass_bytes(inputs, call) / cast_micros]
        timing.print_row([name, *(f"{1e8 * rate / copy_rate:.0f}" for rate in rates)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--widths", nargs="+", type=int, default=[14336, 4096])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--experts", type=int, help="time stacks of this many matrices instead")
    args = parser.parse_args()
    timing.start()
    sizes = [args.experts, args.rows] if args.experts else [args.rows]
    tensors = [torch.randn(*sizes, n, device="cuda", dtype=getattr(torch, args.dtype)) for n in args.widths]
    copy_rates = [whole_calls(x) for x in tensors]
    for x, copy_rate in zip(tensors, copy_rates, strict=True):
        if not args.experts:
            single_passes(x, copy_rate)


if __name__ == "__main__":
    main()
