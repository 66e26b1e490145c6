"""What is handed to a collective has been written, since NCCL can check it for NaNs."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.attention import reference as attention_reference
from tests.attention.cases import BF16, Maker
from tests.collective.cases import each_kind
from tests.support.watcher import Watcher
from tests.usp import cases as usp_cases
from tests.usp.cases import Grid


class NanCheck(Watcher):
    """Fresh memory holds NaNs. A collective's input is its last argument that has tensors."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            sent = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)][-1]
            assert not sent.isnan().any(), f"{func} is given NaNs"
        return super().__torch_dispatch__(func, types, args, kwargs)


def uneven_shares():
    with NanCheck() as check:
        for case in each_kind(1) + each_kind(7):
            case.run(dist.group.WORLD, dist.get_rank(), dist.get_world_size(), "cpu")
    return check.names


@pytest.mark.parametrize("size", [2, 4])
def test_fused_collectives_with_uneven_shares(ranks, size):
    for names in ranks(size).run(uneven_shares):
        assert {"allreduce_", "_allgather_base_", "_reduce_scatter_base_"} <= names


def attend_shards(grid, problems):
    with NanCheck() as check:
        for problem in problems:
            attention_reference.results(usp_cases.attend, **usp_cases.own_problem(grid, problem))
    return check.names


@pytest.mark.parametrize("grid", [Grid(2, 2, "zigzag"), Grid(1, 4)], ids=str)
def test_usp_with_padding_and_rows_that_no_block_covers(ranks, grid):
    make = Maker("cpu", BF16)
    problems = [
        make.dense(2, 32, 16, 2, 1, 8, words="causal+dlse"),
        make.dense(1, 16, 1024, 2, 1, 8, window_size=(3, 0)),
        make.dense(2, 32, 32, 2, 2, 8, words="seqlens+sink"),
        make.packed([16, 0, 8], [8, 8, 24], 2, 1, 8, words="causal+seqlens+dlse", after=8),
    ]
    without_nans = tree_map_only(torch.Tensor, torch.nan_to_num, problems)
    for names in ranks(grid.size).run(attend_shards, grid, without_nans):
        assert "alltoall_base_" in names
