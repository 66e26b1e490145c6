"""The norms that are fused with collectives, beside the same work as separate kernels. bf16.

    python benchmarks/collectives.py                               # ranks as streams of one GPU
    torchrun --nproc-per-node 8 benchmarks/collectives.py          # one rank on each GPU, with NCCL

On one GPU, the ranks share its SMs and its memory's bandwidth, and nothing crosses a link. The
separate kernels there are the least that any collective could do: each rank reads the others' inputs where
they lie, without waiting for them. Under torchrun they are NCCL's collective, an add and the norm.

Each rank replays a CUDA graph of its own, and a time is that of one call on all ranks at once.
"""

import argparse
import contextlib
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

import timing
import turbofan

OPS = torch.ops.turbofan
WIDTH = 4096
Q, KV, ROPE = 1536, 512, 64
CALLS_PER_GRAPH, TIMED_SECONDS = 20, 0.02

Step = Callable[[], Sequence[Tensor]]


@dataclass
class Rank:
    group: tuple[str, int, int]  # its name, the rank and the size
    stream: torch.cuda.Stream

    def own(self, whole: Tensor) -> Tensor:
        return whole.tensor_split(self.group[2])[self.group[1]]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def add_then_norm(reduced: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = reduced + residual
    return turbofan.rmsnorm(total, weight), total


def all_reduce(ranks: Sequence[Rank], tokens: int) -> Iterator[tuple[Step, Step]]:
    """The fused step and the separate one of each rank."""
    x, residual, weight = normal(ranks[0].group[2], tokens, WIDTH), normal(tokens, WIDTH), normal(WIDTH)
    for rank in ranks:

        def fused(rank: Rank = rank) -> Sequence[Tensor]:
            return OPS.allreduce_residual_rmsnorm(x[rank.group[1]], residual, weight, *rank.group)[:2]

        def separate(in_place: Tensor = x[rank.group[1]].clone()) -> Sequence[Tensor]:  # noqa: B008
            if not dist.is_initialized():
                return add_then_norm(x.sum(0), residual, weight)
            dist.all_reduce(in_place)
            return add_then_norm(in_place, residual, weight)

        yield fused, separate


def reduce_scatter(ranks: Sequence[Rank], tokens: int) -> Iterator[tuple[Step, Step]]:
    size = ranks[0].group[2]
    x, residual, weight = normal(size, tokens, WIDTH), normal(tokens, WIDTH), normal(WIDTH)
    for rank in ranks:

        def fused(rank: Rank = rank) -> Sequence[Tensor]:
            inputs = x[rank.group[1]], rank.own(residual), weight
            return OPS.reducescatter_residual_rmsnorm(*inputs, *rank.group)[:2]

        def separate(rank: Rank = rank) -> Sequence[Tensor]:
            if dist.is_initialized():
                reduced = torch.empty_like(rank.own(residual))
                dist.reduce_scatter_tensor(reduced, x[rank.group[1]])
            else:
                reduced = x.tensor_split(size, 1)[rank.group[1]].sum(0)
            return add_then_norm(reduced, rank.own(residual), weight)

        yield fused, separate


def all_gather(ranks: Sequence[Rank], tokens: int) -> Iterator[tuple[Step, Step]]:
    qkv, weight_q, weight_kv = normal(tokens, Q + KV + ROPE), normal(Q), normal(KV)
    for rank in ranks:

        def fused(rank: Rank = rank) -> Sequence[Tensor]:
            return OPS.allgather_dual_rmsnorm(rank.own(qkv), tokens, weight_q, weight_kv, *rank.group)[:2]

        def separate(rank: Rank = rank) -> Sequence[Tensor]:
            gathered = torch.empty_like(qkv)
            if dist.is_initialized():
                dist.all_gather_into_tensor(gathered, rank.own(qkv))
            else:
                torch.mul(qkv, 1, out=gathered)
            kv = gathered[:, Q : Q + KV]
            return gathered, turbofan.dual_rmsnorm(gathered[:, :Q], weight_q, kv, weight_kv, out2=kv)[0]

        yield fused, separate


def capture(ranks: Sequence[Rank], steps: Sequence[Step], calls: int) -> tuple[Callable[[int], float], list]:
    """A function that replays all ranks' graphs and gives the seconds of one call, and the last results."""
    graphs, results = [torch.cuda.CUDAGraph() for _ in ranks], []
    for rank, step, graph in zip(ranks, steps, graphs, strict=True):
        with torch.cuda.stream(rank.stream):
            graph.capture_begin(capture_error_mode="thread_local")
            for _ in range(calls - 1):
                step()
            results += step()
            graph.capture_end()

    def seconds(replays: int) -> float:
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(replays * len(ranks) * 40_000)  # while the host queues the replays
        begin.record()
        for rank in ranks:
            rank.stream.wait_event(begin)
        for _ in range(replays):
            for rank, graph in zip(ranks, graphs, strict=True):
                with torch.cuda.stream(rank.stream):
                    graph.replay()
        for rank in ranks:
            torch.cuda.current_stream().wait_stream(rank.stream)
        end.record()
        end.synchronize()
        return slowest(begin.elapsed_time(end) / 1e3 / replays / calls)

    seconds(1)
    return seconds, results


def slowest(seconds: float) -> float:
    """Processes must agree on a time, since the number of replays follows from it."""
    if dist.is_initialized():
        agreed = torch.tensor(seconds, device="cuda")
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return agreed.item()
    return seconds


def compare(ranks: Sequence[Rank], operator: Callable[..., Iterator[tuple[Step, Step]]], tokens: int) -> str:
    fused, separate = zip(*operator(ranks, tokens), strict=True)
    expected = [t for step in separate for t in step()]
    torch.cuda.synchronize()
    fused_timer, results = capture(ranks, fused, CALLS_PER_GRAPH)
    timing.check_agreement(results, expected)
    timers = [fused_timer, capture(ranks, separate, CALLS_PER_GRAPH)[0]]
    replays = [min(int(TIMED_SECONDS / CALLS_PER_GRAPH / timer(1)) + 1, 20) for timer in timers]
    rounds = [[timer(count) for timer, count in zip(timers, replays, strict=True)] for _ in range(3)]
    return " / ".join(f"{statistics.median(seconds) * 1e6:.1f}" for seconds in zip(*rounds, strict=True))


@contextlib.contextmanager
def streams_as_ranks(size: int, max_bytes: int) -> Iterator[list[Rank]]:
    """Each has a part of the SMs, and a process group that has peer memory but no back end."""
    sms = torch.cuda.get_device_properties().multi_processor_count // size
    buffers = list(torch.zeros(size, OPS._peer_buffer_bytes(max_bytes), dtype=torch.uint8, device="cuda"))
    groups = {
        f"stream {rank} of {size}": dist.ProcessGroup(dist.HashStore(), rank, size) for rank in range(size)
    }
    for name, group in groups.items():
        torch._C._distributed_c10d._register_process_group(name, group)
        OPS._attach_peer_memory(buffers, name, max_bytes, sms, 20.0)
    yield [Rank((name, rank, size), torch.cuda.Stream()) for rank, name in enumerate(groups)]
    for buffer in buffers:
        OPS._detach_peer_memory(buffer)


@contextlib.contextmanager
def process_as_rank(size: int, max_bytes: int) -> Iterator[list[Rank]]:
    with turbofan.enable_peer_memory(dist.group.WORLD, max_bytes, timeout=60):
        yield [Rank((dist.group.WORLD.group_name, dist.get_rank(), size), torch.cuda.Stream())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8], help="on one GPU")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 128, 1024, 8192])
    options = parser.parse_args()
    # With fewer, streams share a queue, in which one rank's kernel can wait behind another's.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    make_ranks = streams_as_ranks
    if dist.is_torchelastic_launched():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
        make_ranks, options.ranks = process_as_rank, [dist.get_world_size()]
        options.tokens = [tokens + -tokens % dist.get_world_size() for tokens in options.tokens]
        if dist.get_rank() > 0:
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115

    timing.start()
    print(f"Microseconds, fused / separate. Width {WIDTH}; for the all-gather, {Q} + {KV} + {ROPE}.")
    timing.print_header(["Ranks", "Tokens", "All-reduce", "Reduce-scatter", "All-gather"])
    for size in options.ranks:
        with make_ranks(size, max(options.tokens) * WIDTH * 2) as ranks:
            for tokens in options.tokens:
                cells = [compare(ranks, op, tokens) for op in (all_reduce, reduce_scatter, all_gather)]
                timing.print_row([size, tokens, *cells])
                torch.cuda.empty_cache()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
