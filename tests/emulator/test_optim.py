"""The optimiser's kernels, on tests/emulator."""

import pytest

from tests.c import properties
from tests.emulator import test_emulated

pytestmark = pytest.mark.emulated
program_for = test_emulated.program_for


def test_the_optimizer_on_the_emulated_kernels():
    run = test_emulated.emulate("--cases=4", "--maxfail=5", "tests/optim/test_adamw.py")
    assert run.returncode == 0, run.stdout
    for kernel in ("scan_chunks", "sum_chunks", "count_steps", "update_chunks"):
        assert kernel in run.stdout


@pytest.mark.parametrize("vendor", [[], ["--amd"]], ids=["nvidia", "amd"])
def test_16_bit_state_on_the_emulated_kernels(vendor):
    run = test_emulated.emulate(*vendor, "--cases=6", "-k", "not long_run", "tests/optim/test_state.py")
    assert run.returncode == 0, run.stdout
    for kernel in ("update_16_bit_chunks", "copy_state"):
        assert kernel in run.stdout


@pytest.mark.parametrize("trial", ["scan", "adamw", "copy_state"])
def test_random_lists_stay_within_their_tensors(program_for, trial):
    properties.assert_holds(program_for("amd"), "gpu", trial, 20)
