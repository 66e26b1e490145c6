"""The kernels of gated linear units, on the emulator."""

import pytest

from tests.emulator.test_emulated import assert_passed_and_launched, emulate

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("options", [["--cases=24"], ["--amd", "--cases=3"]], ids=["nvidia", "amd"])
def test_gated_linear_units(options):
    run = emulate(*options, "--maxfail=5", "tests/glu/test_glu.py", "tests/glu/test_producer.py")
    assert_passed_and_launched(run, "glu_packets glu_sums glu_elements glu_tiles finish_delayed")
