"""The kernels of grouped products, on the emulator, under the tests of experts."""

import pytest

from tests.emulator.test_emulated import assert_passed_and_launched, emulate

pytestmark = pytest.mark.emulated

LAYERS = [
    "test_moe_experts.py::test_experts_around_a_tile",
    "test_moe_experts.py::test_fp8_on_each_experts_quantised_operands",
]
EDGES = [
    "test_grouped_linear.py::test_groups_around_a_tile",
    "test_grouped_linear.py::test_empty_groups_and_spare_rows_are_written_and_never_read",
    "test_moe_experts.py::test_what_has_no_route_is_not_read",
    "test_stacks.py::test_main_grad",
]


@pytest.mark.parametrize(
    ("options", "tests", "kernel"),
    [
        (["--sm=90", "--cases=2"], LAYERS + EDGES, "gemm_sm90"),
        (["--sm=80", "--cases=1"], LAYERS, "portable_gemm"),
        (["--amd", "--cases=1"], LAYERS, "portable_gemm"),
    ],
    ids=["sm_90", "sm_80", "amd"],
)
def test_experts(options, tests, kernel):
    run = emulate(*options, "--maxfail=5", *(f"tests/experts/{name}" for name in tests))
    assert_passed_and_launched(run, kernel)
