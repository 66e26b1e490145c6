"""The kernels over a cache, on tests/emulator."""

import pytest

from tests.c import properties
from tests.emulator import test_emulated

pytestmark = pytest.mark.emulated
program_for = test_emulated.program_for


def test_caches_on_the_emulated_kernels():
    run = test_emulated.emulate("--cases=6", "--maxfail=5", "tests/kvcache")
    test_emulated.assert_passed_and_launched(run, "kvcache_attend")
    assert "kvcache_merge" in run.stdout


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_random_calls_stay_within_their_tensors(program_for, vendor):
    properties.assert_holds(program_for(vendor), "gpu", "kvcache", 40)
