"""The loss's kernels, on tests/emulator."""

import pytest

from tests.c import properties
from tests.emulator import test_emulated

pytestmark = pytest.mark.emulated
program_for = test_emulated.program_for


@pytest.mark.timeout(1800)
def test_the_losses_on_the_emulated_kernels():
    files = "tests/loss/test_cross_entropy.py", "tests/loss/test_linear.py"
    run = test_emulated.emulate("--cases=6", "--maxfail=5", *files)
    test_emulated.assert_passed_and_launched(run, "loss_fwd loss_bwd")


@pytest.mark.timeout(1800)
def test_random_calls_stay_within_their_tensors(program_for):
    properties.assert_holds(program_for("amd"), "gpu", "loss", 60)
