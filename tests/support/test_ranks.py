"""The harness that the tests of many ranks rely on to report failures."""

import os

import pytest
import torch
import torch.distributed as dist


def sum_of_ranks(device):
    total = torch.tensor(dist.get_rank() + 1.0, device=device)
    dist.all_reduce(total)
    return total


def rank_1_stays_away(how):
    if dist.get_rank() == 0:
        dist.barrier()
    elif how == "raises":
        raise ValueError("on purpose")
    elif how == "dies":
        os._exit(7)


def test_every_rank_returns_its_result(ranks, device):
    assert ranks(2, device).run(sum_of_ranks, device) == [3, 3]


@pytest.mark.parametrize(
    ("how", "timeout", "report"),
    [
        ("raises", 240, "(?s)rank 1: Traceback.*on purpose"),
        ("dies", 240, "rank 1: died with exit code 7"),
        ("returns", 1, "rank 0: did not finish"),
    ],
)
def test_a_failure_is_reported_and_the_next_case_runs(ranks, how, timeout, report):
    with pytest.raises(AssertionError, match=report):
        ranks(2).run(rank_1_stays_away, how, timeout=timeout)
    assert ranks(2).run(sum_of_ranks, "cpu") == [3, 3]
