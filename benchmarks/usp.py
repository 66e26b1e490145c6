"""Attention over many ranks, in TFLOP/s for each rank, beside one call on the whole sequence.

    python benchmarks/usp.py                        # one GPU plays ranks of a ring of 8, without exchanges
    torchrun --nproc-per-node 8 benchmarks/usp.py   # every split into Ulysses and ring, on NCCL

Attention is causal, the layout is zigzag and heads have 128 dimensions. Calls take tens of milliseconds and
more, so they need no CUDA graph. Of three rounds in alternating order, the median counts.
"""

import argparse
import functools
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group

import timing
import turbofan

DIM, RING, REPEATS = 128, 8, 3
HEADS = [(32, 8), (16, 16)]
FORWARD_PRODUCTS, BACKWARD_PRODUCTS = 2, 5

Groups = dict[str, dist.ProcessGroup]


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class IdleRing(dist.ProcessGroup):
    """A ring whose other ranks have the same keys and values as this one, so that nothing has to move."""

    def __init__(self, rank: int, k: Tensor, v: Tensor) -> None:
        super().__init__(rank, RING)
        self.arrivals = itertools.cycle([k.detach().flatten(), v.detach().flatten()])

    @property
    def group_name(self) -> str:
        return f"idle-{self.rank()}"

    def alltoall_base(self, output: Tensor, *_: object) -> dist.Work:
        output.set_(next(self.arrivals)[: len(output)])
        return Done()


def normal(tokens: int, heads: int, device: str) -> Tensor:
    return torch.randn(1, tokens, heads, DIM, dtype=torch.bfloat16, device=device)


def shard(t: Tensor, rank: int, ranks: int) -> Tensor:
    chunks = t.detach().chunk(2 * ranks, 1)
    return torch.cat([chunks[rank], chunks[-1 - rank]], 1)


def causal_passes(
    function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor, **options: object
) -> tuple[timing.Call, timing.Call, list[Tensor]]:
    inputs = [t.requires_grad_() for t in (q, k, v)]
    return timing.passes(functools.partial(function, causal=True, **options), inputs, [dout])


def seconds_for(call: timing.Call, repeats: int) -> float:
    """Of one call, on the slowest rank."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if repeats > 1:
        call()  # gets the host ahead, and the ranks in step
    begin.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    seconds = torch.tensor(begin.elapsed_time(end) / 1e3 / repeats, device="cuda")
    if dist.is_initialized():
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def rates(
    candidates: Mapping[str, Sequence[timing.Call]], ranks: int, tokens: int, heads: int
) -> dict[str, list[float]]:
    """Forward and backward, for each pair of passes. The one named "single" takes the whole sequence."""
    found: dict[str, list[float]] = {name: [] for name in candidates}
    for index, products in enumerate((FORWARD_PRODUCTS, BACKWARD_PRODUCTS)):
        timers = {
            name: functools.partial(seconds_for, calls[index], 1 if name == "single" else REPEATS)
            for name, calls in candidates.items()
        }
        for name, seconds in timing.in_alternating_order(timers).items():
            shares = 1 if name == "single" else ranks
            found[name].append(products * heads * tokens**2 * DIM / shares / seconds / 1e12)
    return found


def cells(ours: Sequence[float], single: Sequence[float]) -> list[str]:
    return [
        cell for a, b in zip(ours, single, strict=True) for cell in (f"{a:.0f}", f"{b:.0f}", f"{a / b:.2f}")
    ]


def one_gpu_case(tokens: int, heads: int, kv_heads: int, device: str) -> None:
    """Every chunk has the same keys, so out and dq can be checked without the other ranks."""
    q, dout = normal(tokens, heads, device), normal(tokens, heads, device)
    k, v = (normal(tokens // (2 * RING), kv_heads, device).repeat(1, 2 * RING, 1, 1) for _ in "kv")
    *single, expected = causal_passes(turbofan.flash_attn_func, q, k, v, dout)
    calls = {"single": single}
    groups = [IdleRing(rank, shard(k, rank, RING), shard(v, rank, RING)) for rank in (0, RING - 1)]
    try:
        for group in groups:
            _register_process_group(group.group_name, group)
        for group in groups:
            own = functools.partial(shard, rank=group.rank(), ranks=RING)
            *calls[str(group.rank())], results = causal_passes(
                turbofan.flash_attn_usp_func, *map(own, (q, k, v, dout)), ring_group=group, layout="zigzag"
            )
            timing.check_agreement(results[:2], [own(t) for t in expected[:2]])
        found = rates(calls, RING, tokens, heads)
    finally:
        for group in groups:
            _unregister_process_group(group.group_name)
    whole = found.pop("single")
    for rank, ours in found.items():
        timing.print_row([f"{heads}/{kv_heads}", rank, *cells(ours, whole)])


def many_gpus_case(tokens: int, heads: int, kv_heads: int, device: str, grids: dict[int, Groups]) -> None:
    """Every rank draws the whole problem, and checks its share of all results."""
    ranks = dist.get_world_size()
    own = functools.partial(shard, rank=dist.get_rank(), ranks=ranks)
    tensors = [normal(tokens, count, device) for count in (heads, kv_heads, kv_heads, heads)]
    *single, expected = causal_passes(turbofan.flash_attn_func, *tensors)
    calls = {"single": single}
    for ulysses, groups in grids.items():
        if heads % ulysses == 0:
            *calls[str(ulysses)], results = causal_passes(
                turbofan.flash_attn_usp_func, *map(own, tensors), layout="zigzag", **groups
            )
            timing.check_agreement(results, [own(t) for t in expected])
    found = rates(calls, ranks, tokens, heads)
    whole = found.pop("single")
    for ulysses, ours in found.items():
        if dist.get_rank() == 0:
            timing.print_row([f"{heads}/{kv_heads}", ulysses, ranks // int(ulysses), *cells(ours, whole)])


def every_grid() -> dict[int, Groups]:
    """By Ulysses size, this rank's two groups. Ulysses ranks are neighbours."""
    ranks, grids = dist.get_world_size(), {}
    for ulysses in (size for size in range(1, ranks + 1) if ranks % size == 0):
        numbers = torch.arange(ranks).view(-1, ulysses)
        grids[ulysses] = {
            name: dist.new_subgroups_by_enumeration(members.tolist())[0]
            for name, members in (("ulysses_group", numbers), ("ring_group", numbers.T))
        }
    return grids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2**17, help="a multiple of twice the number of ranks")
    parser.add_argument("--backend", default="nccl", help="under torchrun; gloo lets ranks share a GPU")
    options = parser.parse_args()
    columns = ["fwd", "one call", "ratio", "bwd", "one call", "ratio"]
    if "RANK" not in os.environ:
        timing.start()
        timing.print_header(["h/hk", "Rank of 8", *columns])
        cases = [functools.partial(one_gpu_case, options.tokens, *heads, "cuda") for heads in HEADS]
        passed = [timing.survives(str(case.args), case) for case in cases]
        sys.exit(not all(passed))

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    timing.start()
    dist.init_process_group(options.backend)
    grids = every_grid()
    if dist.get_rank() == 0:
        timing.print_header(["h/hk", "Ulysses", "Ring", *columns])
    for heads in HEADS:
        many_gpus_case(options.tokens, *heads, "cuda", grids)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
