"""How every benchmark measures.

Four calls are captured in a CUDA graph, which keeps host time out. The graph is replayed for 100 ms, so
that the card settles at the clock that its power limit allows, and then timed for 50 ms. There are three
rounds, with the order of the candidates reversed each time, and the median counts.

Small calls, of a few microseconds, go 50 to a graph, which hides the graph's own launch. They draw little
power, so a tenth of those times is enough.
"""

import functools
import math
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

Call = Callable[[], object]

WARM_UP_SECONDS, TIMED_SECONDS, ROUNDS = 0.1, 0.05, 3


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def start() -> None:
    """Prints the card and versions, and moves to the stream that graphs are captured on.

    Autograd runs a backward on its forward's stream, so forwards have to be there already.
    """
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU.")
    torch.manual_seed(0)
    torch.cuda.set_stream(_stream())
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )


def _replay_seconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    begin.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3 / replays


def in_alternating_order(
    measures: Mapping[str, Callable[[], float]], rounds: int = ROUNDS
) -> dict[str, float]:
    """The median of each measure's answers."""
    samples: dict[str, list[float]] = {name: [] for name in measures}
    for round_number in range(rounds):
        for name in list(measures)[:: -1 if round_number % 2 else 1]:
            samples[name].append(measures[name]())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _graph_timer(call: Call, calls_per_graph: int, share: float) -> Callable[[], float]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_stream()):
        for _ in range(calls_per_graph):
            call()
    graph.replay()
    estimate = _replay_seconds(graph, 2)

    def measure() -> float:
        for _ in range(math.ceil(share * WARM_UP_SECONDS / estimate)):
            graph.replay()
        return _replay_seconds(graph, math.ceil(share * TIMED_SECONDS / estimate)) / calls_per_graph

    return measure


def gpu_seconds(candidates: Mapping[str, Call], small: bool = False, share: float = 1.0) -> dict[str, float]:
    """GPU time of one call. `share` scales the times of warming up and of timing."""
    calls_per_graph, share = (50, share / 10) if small else (4, share)
    timers = {name: _graph_timer(call, calls_per_graph, share) for name, call in candidates.items()}
    return in_alternating_order(timers)


def host_seconds(candidates: Mapping[str, Call], calls: int = 500) -> dict[str, float]:
    """Time until one call returns, with room in the launch queue."""

    def measure(call: Call) -> float:
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - begin) / calls

    timers = {name: functools.partial(measure, call) for name, call in candidates.items()}
    return in_alternating_order(timers, 5 * ROUNDS)


def seconds_by_the_clock(step: Call, count: int, until_done: bool = True) -> float:
    """Time of one eager call, the host's included. On one CPU thread the clock is the process's CPU time."""
    on_gpu = torch.cuda.is_available()
    clock = time.perf_counter if on_gpu or torch.get_num_threads() > 1 else time.process_time
    if on_gpu:
        torch.cuda.synchronize()
    begin = clock()
    for _ in range(count):
        step()
    if on_gpu and until_done:
        torch.cuda.synchronize()
    return (clock() - begin) / count


def settled_timer(step: Call, share: float = 1.0) -> Callable[[], float]:
    step()
    count = math.ceil(share * WARM_UP_SECONDS / seconds_by_the_clock(step, 1))

    def measure() -> float:
        seconds_by_the_clock(step, count)
        return seconds_by_the_clock(step, count)

    return measure


def extra_gib(step: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**30


def passes(
    function: Callable[..., Tensor | Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[Call, Call, list[Tensor]]:
    """The forward (saving what the backward needs), the backward alone, and the results of both."""
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def backward() -> tuple[Tensor, ...]:
        return torch.autograd.grad(outputs, inputs, grads, retain_graph=True)

    return functools.partial(function, *inputs), backward, [*outputs, *backward()]


def check_agreement(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 1e-2) -> None:
    """Raises unless each pair agrees in norm, by default to bf16's precision."""
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        error = ((actual.float() - wanted.float()).norm() / wanted.float().norm()).item()
        if not error < tolerance:
            raise ValueError(f"result {index} is off by {error:.2g} of its norm")


def copies(source: Tensor) -> dict[str, Call]:
    """The faster of the two counts: in a graph, the driver's memcpy loses a fifth at some sizes."""
    target = torch.empty_like(source)
    return {"memcpy": lambda: target.copy_(source), "kernel": lambda: torch.neg(source, out=target)}


def survives(name: str, case: Call) -> bool:
    """Runs one case. A failure is reported, and leaves the others to run."""
    try:
        case()
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return False
    return True


def kernel_names(*calls: Call) -> list[str]:
    """The kernels that the calls launch. Use it after all timing: the profiler slows later launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    names = (event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return list(dict.fromkeys(re.sub(r"^void |\([^()]*\)$", "", name)[:100] for name in names))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(cells)
    print_row(["---"] * len(cells))
