"""RoPE's kernels, on tests/emulator."""

import pytest

from tests.c import properties
from tests.emulator import test_emulated

pytestmark = pytest.mark.emulated
program_for = test_emulated.program_for


def test_rope_on_the_emulated_kernels():
    run = test_emulated.emulate("--cases=12", "--maxfail=5", "tests/rope/test_rope.py")
    test_emulated.assert_passed_and_launched(run, "rope_packets")
    assert "rope_elements" in run.stdout


def test_random_calls_stay_within_their_tensors(program_for):
    properties.assert_holds(program_for("amd"), "gpu", "rope", 40)
