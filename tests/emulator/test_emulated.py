"""The GPU kernels and their launchers, on tests/emulator."""

import functools
import re
import subprocess
import sys

import pytest

from tests import ROOT
from tests.c import properties
from tests.emulator.build import build

pytestmark = pytest.mark.emulated

ATTENTION_TESTS = sorted(str(path) for path in ROOT.glob("tests/attention/test_*.py"))


def emulate(*arguments):
    command = [sys.executable, "-m", "tests.emulator", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture(scope="module")
def program_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("properties")

    @functools.cache
    def linked(vendor):
        library = build(sanitize=False, amd=vendor == "amd")
        return properties.build(folder, vendor, [library, f"-Wl,-rpath,{library.parent}"])

    return linked


def assert_passed_and_launched(run, kernels):
    assert run.returncode == 0, run.stdout
    for kernel in kernels.split():
        assert re.search(rf"^ *[1-9]\d* (void )?{kernel}[<(]", run.stdout, re.MULTILINE), run.stdout


@pytest.mark.timeout(1800)
def test_attention_and_rings_on_the_emulated_kernels():
    rings = [
        f"tests/usp/test_usp.py::test_{name}" for name in ("one_rank_is_the_plain_call", "random_problems")
    ]
    run = emulate("--cases=10", "-k", "not unfused", "--maxfail=5", *ATTENTION_TESTS, *rings)
    assert_passed_and_launched(run, "attn_fwd attn_bwd attn_fwd_fp8 attn_round_fp8 portable_bwd_short")


@pytest.mark.parametrize("gpu", [80, 86])
def test_attention_on_the_portable_kernels(gpu):
    """sm_86 has less shared memory, and so other tiles."""
    files = ["attention", "determinism", "lengths", "options"] if gpu == 86 else ["layouts", "variants"]
    run = emulate(
        f"--sm={gpu}", "--cases=2", "--maxfail=5", *(f"tests/attention/test_{name}.py" for name in files)
    )
    assert_passed_and_launched(run, "portable_fwd portable_bwd portable_finish")


@pytest.mark.parametrize("gpu", [86, 90])
def test_quantizers_and_collectives_on_the_emulated_kernels(gpu):
    names = (
        "quantize/test_fp8",
        "quantize/test_mxfp4",
        "quantize/test_history",
        "collective/test_peer_kernels",
    )
    files = [f"tests/{name}.py" for name in names]
    assert_passed_and_launched(
        emulate(f"--sm={gpu}", "--cases=20", "--maxfail=5", *files),
        "tensor_amax line_amax quantize_fp8 quantize_mxfp4 dequantize predict_amaxes reduce_norm gather_norm",
    )


AMD_SAMPLE = [
    "attention/test_variants.py",
    "attention/test_attention.py::test_gradient_of_lse",
    "attention/test_determinism.py::test_packed",
    "attention/test_fp8_rounding.py::test_dense_batch_with_every_option",
    "attention/test_lengths.py::test_real_lengths_in_a_dense_batch",
    "attention/test_options.py::test_softcap_from_linear_to_saturated",
    "attention/test_short_packs.py::test_every_option_on_every_kernel",
    "norm/test_norm.py::test_weight_dtypes_and_gain",
    "norm/test_norm.py::test_each_gradient_alone",
    "norm/test_norm.py::test_dual",
    "softmax/test_softmax.py::test_widths",
    "softmax/test_softmax.py::test_broadcast_bias_and_its_gradient",
    "quantize/test_fp8.py::test_formats",
    "quantize/test_fp8.py::test_random_copies_with_padding_and_gemm_scales",
    "quantize/test_mxfp4.py::test_recipes",
    "quantize/test_mxfp4.py::test_random_copies_with_padding_and_gemm_scales",
    "collective/test_peer_kernels.py::test_misaligned_operands",
]
AMD_KERNELS = """portable_fwd portable_bwd portable_finish attn_round_fp8 norm_fwd_resident
    norm_bwd_resident softmax_fwd_resident softmax_bwd_resident quantize_fp8 quantize_mxfp4 reduce_norm
    gather_norm"""


@pytest.mark.timeout(1800)
def test_the_kernels_for_amd_under_the_sanitizers():
    run = emulate("--amd", "--cases=4", "--maxfail=5", *(f"tests/{name}" for name in AMD_SAMPLE))
    assert_passed_and_launched(run, AMD_KERNELS)


@pytest.mark.parametrize(
    ("vendor", "trial", "count"),
    [
        ("nvidia", "lengths", 150),
        ("nvidia", "attention", 50),
        ("nvidia", "norm_quantize", 200),
        ("nvidia", "gemm", 200),
        ("amd", "gemm", 25),
        *(("nvidia", trial, 80) for trial in ("quantize_groups", "gemm_glu_fwd", "gemm_glu_bwd")),
        ("amd", "quantize_groups", 40),
        ("amd", "gemm_glu_bwd", 12),
        ("amd", "lengths", 40),
        ("amd", "attention", 20),
        *(("amd", trial, 60) for trial in ("usp", "merge", "norm", "softmax", "quantize", "dequantize")),
        *(("amd", trial, 15) for trial in ("sort_routes", "combine", "row_dots", "group_sums", "add_rows")),
        ("nvidia", "group_offsets", 40),
        ("amd", "history", 20),
        ("amd", "glu_fwd", 40),
        ("nvidia", "glu_bwd", 150),
    ],
)
def test_random_calls_stay_within_their_tensors(program_for, vendor, trial, count):
    """In the trial "lengths", offsets and lengths are out of range and out of order."""
    properties.assert_holds(program_for(vendor), "gpu", trial, count)


def test_a_run_that_launches_no_kernel_fails():
    run = emulate("--cases=1", "tests/softmax/test_softmax.py")
    assert run.returncode == 1, run.stdout
    assert "no emulated kernel ran" in run.stdout
    assert " failed" not in run.stdout


def test_schedules_at_the_size_of_a_real_gpu(tmp_path):
    program = tmp_path / "schedule"
    includes = [f"-I{ROOT / folder}" for folder in ("tests/emulator/include", "csrc/include", "kernels")]
    subprocess.run(
        ["c++", "-std=c++20", "-O1", *includes, ROOT / "tests/emulator/checks/schedule.cpp", "-o", program],
        check=True,
    )
    assert subprocess.run([program], capture_output=True, text=True).stdout == "0 failures\n"
