"""The benchmark of every operator misses none, and each agrees there with the PyTorch that it replaces."""

import os
import subprocess
import sys

import pytest

import turbofan
from tests import ROOT

pytestmark = pytest.mark.programs

NEED_SEVERAL_RANKS = {
    "allreduce_residual_rmsnorm",
    "reducescatter_residual_rmsnorm",
    "allgather_dual_rmsnorm",
}
COMPUTE_NOTHING = {"attention_backend", "enable_peer_memory"}


def test_doors_has_a_row_for_each_function_and_module():
    command = [sys.executable, "benchmarks/doors.py", "--time-share", "0.001"]
    table = subprocess.check_output(
        command, cwd=ROOT, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    timed = {line.split()[1] for line in table.splitlines() if line.startswith("|")}
    public = {name for name in turbofan.ops.__all__ if name.islower()}
    public |= {*turbofan.nn.__all__, *turbofan.optim.__all__, "accelerate"}
    assert public - timed == NEED_SEVERAL_RANKS | COMPUTE_NOTHING
