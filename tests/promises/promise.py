"""Turns a check of one operator into a test of every row of table.py."""

import contextlib
import importlib

import pytest
import torch.distributed as dist

import turbofan
from tests.attention.cases import Maker
from tests.promises.table import TABLE

ROWS = {str(op): op for op in TABLE}


def peer_memory(op, make):
    """On a GPU, the fused collectives run their own kernels."""
    if make.device == "cpu" or "group" not in op.parameters:
        return contextlib.nullcontext()
    return turbofan.enable_peer_memory(dist.group.WORLD, 1 << 22, timeout=120)


def check_as_a_rank(module, test, row, make):
    """Neither a row nor the check inside a test can be pickled, so a rank finds them by name."""
    with peer_memory(ROWS[row], make):
        getattr(importlib.import_module(module), test).check(ROWS[row], make)


def promise(kept, most_ranks=1, only=lambda op: True):
    """Makes `check(op, make)` a test of each row that is not exempt from the promise.

    Rows that communicate run on their ranks, all seeded alike, or are left out if they need more than
    `most_ranks`. If that is 1, each operator runs as a group of one, which test_usp.py and
    test_collectives.py relate to larger groups.
    """
    rows = [op for op in TABLE if kept not in op.exempt and op.ranks <= max(most_ranks, 2) and only(op)]

    def on_ranks(op):
        return most_ranks > 1 and op.ranks > 1

    cases = [pytest.param(op, id=str(op), marks=[pytest.mark.ranks] * on_ranks(op)) for op in rows]

    def decorate(check):
        @pytest.mark.parametrize("op", cases)
        def test(request, device, dtype, op):
            make = Maker(device, dtype)
            if not on_ranks(op):
                check(op, make)
            else:
                group = request.getfixturevalue("ranks")(op.ranks, device)
                group.run(check_as_a_rank, check.__module__, check.__name__, str(op), make)

        test.__doc__, test.check, test.kept, test.rows = check.__doc__, check, kept, rows
        return test

    return decorate
