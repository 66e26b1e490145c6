"""The router's kernels, on tests/emulator."""

import pytest

from tests.c import properties
from tests.emulator import test_emulated

pytestmark = pytest.mark.emulated
program_for = test_emulated.program_for


def test_routing_on_the_emulated_kernels():
    run = test_emulated.emulate("--cases=3", "--maxfail=5", "tests/router")
    test_emulated.assert_passed_and_launched(run, "route_fwd route_bwd balance_loss gating_factors")


def test_random_calls_stay_within_their_tensors(program_for):
    properties.assert_holds(program_for("amd"), "gpu", "router", 30)
