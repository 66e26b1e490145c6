"""The losses in bf16, beside eager torch and, on request, torch.compile. See timing.py for the method.

cross_entropy is reported as a percentage of a plain copy of the bytes that must move: the logits once in
the forward, and twice in the backward. linear_cross_entropy is both passes, with its peak memory.
"""

import argparse
import functools
from collections.abc import Callable

import torch
import torch._functorch.config
import torch.nn.functional as functional
from torch import Tensor

import timing
import turbofan

LOGITS = 1 << 29  # 1 GiB
VOCABULARIES = [16384, 50257, 128256, 262144]
HEADS = ["8192x4096x128256", "8192x1024x151936"]

Function = Callable[..., Tensor]


def torch_loss(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), target)


def torch_head(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return torch_loss(x @ weight.T, target)


def candidates(ours: Function, eager: Function, compiles: bool) -> dict[str, Function]:
    torch.compiler.reset()
    compiled = {"compiled": torch.compile(eager, dynamic=False)} if compiles else {}
    return {"turbofan": ours, "eager": eager} | compiled


def leaf(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale).requires_grad_()


def time_loss(tokens: int, classes: int, compiles: bool, share: float) -> None:
    logits, target = leaf(tokens, classes), torch.randint(classes, (tokens,), device="cuda")
    functions = candidates(turbofan.cross_entropy, torch_loss, compiles)
    passes = {
        name: timing.passes(
            functools.partial(function, target=target), [logits], [logits.new_ones(()).float()]
        )
        for name, function in functions.items()
    }
    timing.check_agreement(passes["turbofan"][2], passes["eager"][2])
    copies = timing.copies(logits.detach())
    calls = {f"fwd {name}": both[0] for name, both in passes.items()}
    calls |= {f"bwd {name}": both[1] for name, both in passes.items()}
    seconds = timing.gpu_seconds(calls | copies, share=share)
    copy = min(seconds[name] for name in copies)
    cells = [f"{(50 if name.startswith('fwd') else 100) * copy / seconds[name]:.0f}" for name in calls]
    timing.print_row([tokens, classes, f"{2 * logits.nbytes / copy / 1e9:.0f}", *cells])


def peak_gib(call: timing.Call) -> float:
    """Above the inputs, with the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def by_the_clock(call: timing.Call, repeats: int = 6) -> float:
    """With host time, since a graph would hold several copies of the logits."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for number in range(-2, repeats):
        if number == 0:
            begin.record()
        call()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) / repeats


def time_head(shape: str, compiles: bool, lists_kernels: bool) -> None:
    tokens, features, classes = map(int, shape.split("x"))
    operands = leaf(tokens, features), leaf(classes, features, scale=features**-0.5)
    target = torch.randint(classes, (tokens,), device="cuda")

    def step(function: Function) -> list[Tensor]:
        loss = function(*operands, target)
        return [loss, *torch.autograd.grad(loss, operands)]

    functions = candidates(turbofan.linear_cross_entropy, torch_head, compiles)
    steps = {name: functools.partial(step, function) for name, function in functions.items()}
    timing.check_agreement(steps["turbofan"](), steps["eager"]())
    times = timing.in_alternating_order({n: functools.partial(by_the_clock, s) for n, s in steps.items()})
    timing.print_row([shape, *(f"{times[name]:.1f}, {peak_gib(call):.1f}" for name, call in steps.items())])
    if lists_kernels:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            steps["turbofan"]()
            torch.cuda.synchronize()
        for event in profile.key_averages():
            if event.self_device_time_total > 0:
                print(f"  {event.self_device_time_total / 1e3:7.2f} ms {event.count:3} {event.key[:90]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabularies", nargs="*", type=int, default=VOCABULARIES)
    parser.add_argument("--heads", nargs="*", default=HEADS, help="as tokens x features x classes")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--kernels", action="store_true", help="list the time of each head's kernels")
    parser.add_argument("--time-share", type=float, default=0.4, help="of the usual time for each loss")
    args = parser.parse_args()
    timing.start()
    names = ["turbofan", "eager", *["compiled"] * args.compile]

    passes = [f"{direction} {name}" for direction in ("fwd", "bwd") for name in names]
    timing.print_header(["% of copy: tokens", "classes", "copy GB/s", *passes])
    # The backward is run many times on one forward.
    with torch._functorch.config.patch(donated_buffer=False):
        for tokens, classes in [*((LOGITS // v, v) for v in args.vocabularies), (256, 32000)]:
            time_loss(tokens, classes, args.compile, args.time_share)

    timing.print_header(["Both passes: ms, peak GiB", *names])
    for shape in args.heads:
        time_head(shape, args.compile, args.kernels)


if __name__ == "__main__":
    main()
