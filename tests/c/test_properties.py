"""Seeded random calls of the C API on the CPU, under ASan and UBSan. properties/harness.h says what holds."""

import pytest

from tests.c import properties

pytestmark = pytest.mark.sanitized


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return properties.build(tmp_path_factory.mktemp("properties"), "cpu")


@pytest.mark.parametrize("trial", properties.TRIALS)
def test_random_calls(program, trial):
    properties.assert_holds(program, "cpu", trial, 500)
