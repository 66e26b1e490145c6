"""The GPU kernels of attention, quantisers and collectives, and their launchers, on tests/emulator."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
ATTENTION_TESTS = sorted(str(path) for path in ROOT.glob("tests/test_attention*.py"))


def emulate(*arguments):
    command = [sys.executable, "-m", "tests.emulator", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.timeout(1800)
def test_attention_on_the_emulated_kernels():
    run = emulate("--cases=10", "-k", "not unfused", "--maxfail=5", *ATTENTION_TESTS)
    assert run.returncode == 0, run.stdout
    for kernel in ("attn_fwd", "attn_bwd", "attn_fwd_fp8", "attn_round_fp8"):
        assert re.search(rf"^ *[1-9]\d* void {kernel}<", run.stdout, re.MULTILINE), run.stdout


@pytest.mark.parametrize("gpu", [80, 86])
def test_attention_on_the_portable_kernels(gpu):
    """sm_86 has less shared memory, and so other tiles."""
    files = ["", "_determinism", "_lengths", "_options"] if gpu == 86 else ["_layouts"]
    run = emulate(
        f"--sm={gpu}", "--cases=2", "--maxfail=5", *(f"tests/test_attention{name}.py" for name in files)
    )
    assert run.returncode == 0, run.stdout
    for kernel in ("portable_fwd", "portable_bwd", "portable_finish"):
        assert re.search(rf"^ *[1-9]\d* void {kernel}<", run.stdout, re.MULTILINE), run.stdout


def test_rings_on_the_emulated_kernels():
    """Only the case on one rank launches kernels in pytest's own process."""
    run = emulate("--cases=8", "-k", "random or one_rank", "--maxfail=3", "tests/test_usp.py")
    assert run.returncode == 0, run.stdout


def test_quantizers_on_the_emulated_kernels():
    run = emulate("--cases=20", "--maxfail=5", "tests/test_quantize_fp8.py", "tests/test_quantize_mxfp4.py")
    assert run.returncode == 0, run.stdout
    for kernel in ("tensor_amax", "line_amax", "quantize_fp8", "quantize_mxfp4", "dequantize"):
        assert re.search(rf"^ *[1-9]\d* void {kernel}<", run.stdout, re.MULTILINE), run.stdout


def test_collectives_on_the_emulated_kernels():
    run = emulate("--maxfail=3", "tests/test_peer_kernels.py")
    assert run.returncode == 0, run.stdout
    for kernel in ("reduce_norm", "gather_norm"):
        assert re.search(rf"^ *[1-9]\d* void {kernel}<", run.stdout, re.MULTILINE), run.stdout


def test_a_run_that_launches_no_kernel_fails():
    run = emulate("--cases=1", "tests/test_softmax.py")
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
