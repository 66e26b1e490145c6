"""grouped_linear and moe_experts, with every kernel that they launch, on the emulator."""

import pytest

from tests.emulator.test_emulated import assert_passed_and_launched, emulate

pytestmark = pytest.mark.emulated


def test_experts_on_the_emulated_kernels():
    files = "tests/experts/test_grouped_linear.py", "tests/experts/test_moe_experts.py"
    run = emulate("--cases=2", "--maxfail=5", *files, "-k", "not quantised_operands")
    assert_passed_and_launched(run, "gemm_sm90 quantize_groups")
