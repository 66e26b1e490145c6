"""Forward plus backward of fp8_linear and mxfp4_linear beside bf16, and the time of each kernel."""

import argparse
import functools
import math
import re
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import timing
import turbofan
from turbofan.ops._linear import chain
from turbofan.ops._linear.amax_history import LOG_BYTES

Layer = Callable[[Tensor, Tensor], Tensor]


def delayed(x: Tensor, weight: Tensor, dy: Tensor) -> Layer:
    """What Megatron's layers call, with their default history, after an optimiser step."""
    history = x.new_zeros(3, 2, dtype=torch.float32)
    log = x.new_zeros(LOG_BYTES, dtype=torch.uint8)

    def layer(x: Tensor, weight: Tensor) -> Tensor:
        delayed = chain.Layer(
            weight, history=history, log=log, recipe="tensorwise", variant="hybrid", most_recent=True
        )
        return chain.run_chain(x, [delayed])[0]

    both_passes(layer, x, 1.01 * weight, dy)
    return layer


def layers(*inputs: Tensor) -> dict[str, Layer]:
    result: dict[str, Layer] = {"bf16": torch.nn.functional.linear}
    for recipe in ("tensorwise", "rowwise", "blockwise"):
        for format in ("e4m3", "hybrid"):
            result[f"{recipe} {format}"] = functools.partial(
                turbofan.fp8_linear, recipe=recipe, format=format
            )
    return result | {
        "delayed hybrid": delayed(*inputs),
        "mxfp4": turbofan.mxfp4_linear,
        "mxfp4, FP8 backward": functools.partial(turbofan.mxfp4_linear, backward_precision="fp8"),
    }


def both_passes(layer: Layer, x: Tensor, weight: Tensor, dy: Tensor) -> list[Tensor]:
    y = layer(x, weight)
    return [y, *torch.autograd.grad(y, [x, weight], dy)]


@torch.no_grad()
def decibels(results: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
    """Signal to noise. Raises if it is below any format's, since the time would then mean nothing."""
    pairs = zip(results, expected, strict=True)
    ratios = [(e.norm(dtype=torch.float32) / (a - e).norm(dtype=torch.float32)).item() for a, e in pairs]
    if not all(ratio > 4 for ratio in ratios):
        raise ValueError(f"the results' norms are only {ratios} times their errors'")
    return ", ".join(f"{20 * math.log10(ratio):.1f}" for ratio in ratios)


def kernel_times(call: timing.Call) -> str:
    """In launch order, and then those under 10 us together."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    entries, small = [], []
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        microseconds = kernel.time_range.elapsed_us()
        if microseconds < 10:
            small.append(microseconds)
        else:
            name = re.split(r"[<(]", re.sub(r"^void |\(anonymous namespace\)::", "", kernel.name))[0]
            entries.append(f"{name[:32]} {microseconds:.0f}")
    return ", ".join([*entries, f"{len(small)} smaller ones {sum(small):.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[16384, 4096, 14336], metavar=("TOKENS", "IN", "OUT")
    )
    tokens, features, outputs = parser.parse_args().shape
    timing.start()
    x, weight, dy = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in [(tokens, features), (outputs, features), (tokens, outputs)]
    )
    inputs = x.requires_grad_(), weight.div_(features**0.5).requires_grad_(), dy
    everything = {
        name: functools.partial(both_passes, layer, *inputs) for name, layer in layers(*inputs).items()
    }

    expected, accuracy = everything["bf16"](), {"bf16": ""}

    def check(name: str) -> None:
        accuracy[name] = decibels(everything[name](), expected)

    passed = [timing.survives(name, functools.partial(check, name)) for name in list(everything)[1:]]
    calls = {name: everything[name] for name in accuracy}
    seconds = timing.gpu_seconds(calls)
    timing.print_header(
        [f"{tokens} x {features} x {outputs}", "ms", "Speed-up", "SNR of y, dx, dweight (dB)"]
    )
    for name, time in seconds.items():
        timing.print_row([name, f"{time * 1e3:.2f}", f"{seconds['bf16'] / time:.2f}", accuracy[name]])

    timing.print_header(["Layer", "Kernels (us)"])
    for name, call in calls.items():
        timing.print_row([name, kernel_times(call)])
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
