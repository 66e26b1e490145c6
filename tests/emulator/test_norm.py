"""The norms that quantise, on the emulator."""

import pytest

from tests.emulator.test_emulated import assert_passed_and_launched, emulate

pytestmark = pytest.mark.emulated


def test_norms_that_quantise():
    run = emulate("--cases=6", "--maxfail=5", "tests/norm/test_produce.py")
    assert_passed_and_launched(run, "norm_produce finish_delayed")
