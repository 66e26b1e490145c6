"""Splits an attention problem (attention/cases.py) among ranks, and joins their results."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import turbofan
from tests.attention import reference as attention_reference
from tests.attention.cases import expected_of, stored_as
from tests.support.ranks import subgroup
from tests.support.watcher import Watcher
from turbofan.ops._usp import _flash_attn_varlen_fp8_usp_func

# For each tensor that is split: whose rows it has, and in which dimension.
SPLIT = {
    **dict.fromkeys(["q", "out", "dout", "dq"], ("q", -3)),
    **dict.fromkeys(["k", "v", "dk", "dv"], ("k", -3)),
    **dict.fromkeys(["lse", "dlse"], ("q", -1)),
}


@dataclass(frozen=True)
class Grid:
    ulysses: int
    ring: int
    layout: str = "contiguous"

    def __str__(self):
        return f"ulysses{self.ulysses}-ring{self.ring}-{self.layout}"

    @property
    def size(self):
        return self.ulysses * self.ring

    def arguments(self):
        """Within a case."""
        numbers = torch.arange(self.size).view(self.ring, self.ulysses)
        axes = {"ulysses_group": numbers, "ring_group": numbers.T}
        groups = {name: subgroup(*map(tuple, t.tolist())) for name, t in axes.items() if t.shape[1] > 1}
        return groups | {"layout": self.layout}

    def rows(self, problem, side, rank):
        """Which of the queries, or of the keys, the rank has. Padding is cut like one more sequence."""
        total = problem[side].shape[-3]
        if self.layout == "contiguous":
            return torch.arange(total).view(self.size, total // self.size)[rank]
        offsets = problem.get(f"cu_seqlens_{side}")
        bounds = [0, *([] if offsets is None else offsets.tolist()), total]
        sequences = [
            torch.arange(begin, end).view(2 * self.size, (end - begin) // (2 * self.size))
            for begin, end in itertools.pairwise(bounds)
        ]
        return torch.cat([chunks[[rank, -1 - rank]].flatten() for chunks in sequences])

    def shard(self, problem, rank):
        return problem | {
            name: t.index_select(dim, self.rows(problem, side, rank).to(t.device))
            for name, (side, dim) in SPLIT.items()
            if (t := problem.get(name)) is not None
        }

    def join(self, problem, results):
        """The ranks' results as one device's. Their gradients of the sink add up."""
        joined = {}
        for name in results[0]:
            parts = [result[name] for result in results]
            if name == "dsink":
                joined[name] = sum(parts)
                continue
            side, dim = SPLIT[name]
            rows = torch.cat([self.rows(problem, side, rank) for rank in range(self.size)])
            joined[name] = torch.cat(parts, dim).index_select(dim, rows.argsort())
        return {name: t.to(problem["q"].device) for name, t in joined.items()}


def grids(*sizes):
    """These (Ulysses, ring) sizes, in both layouts."""
    return [Grid(*size, layout) for size in sizes for layout in ("contiguous", "zigzag")]


EVERY_GRID = grids((2, 1), (1, 2), (4, 1), (1, 4), (2, 2))


def attend(fp8=False, **arguments):
    if "cu_seqlens_q" not in arguments:
        return (turbofan.flash_attn_fp8_usp_func if fp8 else turbofan.flash_attn_usp_func)(**arguments)
    names = ["q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
    inputs = [arguments.pop(name) for name in names]
    return (_flash_attn_varlen_fp8_usp_func if fp8 else turbofan.flash_attn_varlen_usp_func)(
        *inputs, **arguments
    )


def own_problem(grid, problem):
    """Within a case: this rank's shard, with its groups."""
    return {"return_lse": True} | grid.shard(problem, dist.get_rank()) | grid.arguments()


def run_shard(grid, problem, order="bshd"):
    if emulator := os.environ.get("TURBOFAN_EMULATOR_LIBRARY"):
        assert emulator in Path("/proc/self/maps").read_text(), "this rank runs the CPU kernels"
    shard = own_problem(grid, problem)
    shard |= {name: stored_as(shard[name], order) for name in ("q", "k", "v")}
    with Watcher():
        results = attention_reference.results(attend, **shard)
    for name in results.keys() & {"out", "dq", "dk", "dv"}:
        assert results[name].stride() == stored_as(results[name], order).stride() or not results[name].numel()
    return results


def run(ranks, grid, problem, order="bshd", **options):
    """Results and gradients of the whole problem. Fresh memory holds NaNs."""
    group = ranks(grid.size, problem["q"].device.type)
    return grid.join(problem, group.run(run_shard, grid, problem | options, order, timeout=120))


def check(ranks, chosen_grids, problem, order="bshd"):
    """Holds each grid's ranks together to one device's accuracy promise."""
    expected = expected_of(problem)
    for grid in chosen_grids:
        print(grid)  # pytest shows it on a failure
        expected.assert_met_by(run(ranks, grid, problem, order))


def with_same_sequences(problem):
    """The keys get the queries' own tensors of offsets and lengths."""
    return problem | {
        f"{name}_k": problem[f"{name}_q"] for name in ("cu_seqlens", "seqlens") if f"{name}_q" in problem
    }
