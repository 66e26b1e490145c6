"""The kernels that sort routes and sum rows, on the emulator."""

import pytest

from tests.emulator.test_emulated import assert_passed_and_launched, emulate

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("options", [["--cases=16"], ["--amd", "--cases=4"]], ids=["nvidia", "amd"])
def test_permutations(options):
    run = emulate(*options, "--maxfail=5", "tests/permute/test_sort.py", "tests/permute/test_sums.py")
    assert_passed_and_launched(
        run, "prefix_sum count_routes place_routes sum_terms sum_bands row_dots add_slices add_remainders"
    )
