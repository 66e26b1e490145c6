"""Choosing what to build the library for, and compiling it."""

import os

import pytest

from tools import build_library, check_kernels, check_targets, rocm
from turbofan._compile import BuildError, Unit, compile_stale


@pytest.fixture
def without_nvcc(monkeypatch, tmp_path):
    """Also without ROCm or a GPU, unless the test writes the files that say otherwise."""
    for name in ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH", "TURBOFAN_CPU_ONLY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(rocm, "GPU_NODES", tmp_path / "nodes")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    write_program(tmp_path / "nvidia-smi", "exit 9")


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("9.0", ["sm_90a"]),
        ("8.0;9.0a+PTX", ["sm_80", "sm_90a", "compute_90"]),
        ("7.5 8.6 8.6", ["sm_86"]),
        ("Hopper", ["sm_90a", "compute_90"]),
    ],
)
def test_architecture_lists(text, targets):
    assert build_library.parse_architectures(text) == targets


@pytest.mark.parametrize(("text", "message"), [("sm90", "entries look like"), ("7.5", "sm_80 or later")])
def test_bad_architecture_lists(text, message):
    with pytest.raises(BuildError, match=message):
        build_library.parse_architectures(text)


@pytest.mark.usefixtures("without_nvcc")
def test_a_gpu_without_nvcc_fails_unless_told_otherwise(monkeypatch, tmp_path):
    write_program(tmp_path / "nvidia-smi", "echo 9.0")
    with pytest.raises(BuildError, match=r"\(9.0\) needs nvcc .* TURBOFAN_CPU_ONLY=1"):
        build_library.choose_toolkit()
    monkeypatch.setenv("TURBOFAN_CPU_ONLY", "1")
    assert build_library.choose_toolkit() is None


@pytest.mark.parametrize(
    ("text", "targets"),
    [("gfx942", ["gfx942"]), ("gfx90a:xnack-;gfx90a:xnack+;gfx1100 gfx950", ["gfx90a", "gfx950"])],
)
def test_amd_architecture_lists(text, targets):
    assert rocm.parse_amd_targets(text) == targets


@pytest.mark.parametrize(("text", "message"), [("mi300", "entries look like"), ("gfx1100", "needs one of")])
def test_bad_amd_architecture_lists(text, message):
    with pytest.raises(BuildError, match=message):
        rocm.parse_amd_targets(text)


@pytest.mark.usefixtures("without_nvcc")
def test_rocm_is_found_and_builds_for_the_named_or_visible_gpus(monkeypatch, tmp_path):
    assert build_library.choose_toolkit() is None
    for node, version in enumerate([0, 90010, 110000]):
        (tmp_path / "nodes" / str(node)).mkdir(parents=True)
        (tmp_path / "nodes" / str(node) / "properties").write_text(f"a 1\ngfx_target_version {version}\n")
    with pytest.raises(BuildError, match=r"\(gfx90a\) needs ROCm's .* TURBOFAN_CPU_ONLY=1"):
        build_library.choose_toolkit()

    for compiler in ("bin/hipcc", "llvm/bin/clang++"):
        (tmp_path / compiler).parent.mkdir(parents=True)
        write_program(tmp_path / compiler, "exit 9")
        toolkit = build_library.choose_toolkit()
        assert (toolkit.compiler, toolkit.targets) == (tmp_path / compiler, ["gfx90a"])

    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942;gfx950")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    toolkit = build_library.choose_toolkit()
    units = [*build_library.gpu_units(toolkit, tmp_path), *build_library.c_units(toolkit, tmp_path)]
    assert {"--offload-arch=gfx942", "--offload-arch=gfx950", "-munsafe-fp-atomics"} <= set(units[0].compiler)
    assert {unit.source.name for unit in units} & {"runtime_hip.c", "runtime_cuda.c"} == {"runtime_hip.c"}
    assert not any(build_library.is_sm90(unit.source) for unit in units)


def test_a_rocm_that_would_not_round_to_bfloat16_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    hipcc = tmp_path / "bin" / "hipcc"
    hipcc.parent.mkdir()

    write_program(hipcc, "echo 'HIP version: 6.2.41134'; echo 'AMD clang version 18.0.0git'")
    with pytest.raises(BuildError, match=r"from ROCm 6\.4 .*hipcc is older.* TURBOFAN_CPU_ONLY=1"):
        rocm.choose_rocm("gfx942", [])
    assert rocm.choose_rocm("", []) is None

    write_program(hipcc, "echo 'HIP version: 6.4.43482'; echo 'AMD clang version 19.0.0git'")
    assert rocm.choose_rocm("gfx942", []).compiler == hipcc


def test_only_what_changed_is_compiled(tmp_path):
    folder = tmp_path / "a folder with spaces"
    folder.mkdir()
    header = folder / "value.h"
    header.write_text("#define VALUE 1\n")
    (folder / "user.c").write_text('#include "value.h"\nint user = VALUE;\n')
    (folder / "other.c").write_text("int other;\n")

    def compiled(*flags):
        units = [
            Unit(folder / f"{name}.c", folder / f"{name}.o", ["cc", *flags]) for name in ("user", "other")
        ]
        return [unit.source.stem for unit in compile_stale(units)]

    assert compiled() == ["user", "other"]
    assert compiled() == []
    os.utime(folder / "user.o", ns=(0, header.stat().st_mtime_ns - 1))
    os.utime(folder / "user.c", ns=(0, 0))
    assert compiled() == ["user"]
    assert compiled("-O1") == ["user", "other"]


def test_kernel_check_reads_ptxas_reports():
    report = "ptxas info    : Function properties for attn\n"
    report += "    8 bytes stack frame, {} bytes spill stores, 0 bytes spill loads\n"
    serialised = (
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized\n"
    )
    assert check_kernels.faults_in(report.format(0), may_spill=False) == []
    assert check_kernels.faults_in(report.format(8), may_spill=False) == ["attn spills 8 bytes"]
    assert check_kernels.faults_in(serialised + report.format(8), may_spill=True) == [serialised.strip()]
    assert check_kernels.faults_in("", may_spill=True) == ["ptxas reported on no kernel"]


def test_target_check_finds_spills_and_missing_mfma():
    forward, backward, general = "portable_fwdI1Lb0EEv", "portable_bwdI1Lb0EEv", "portable_bwdI1Lb1EEv"
    spills = {forward: 0, backward: 12, general: 40}
    remark = "remark: Function Name: {} [-R]\nremark: VGPRs: 9\nremark: ScratchSize [bytes/lane]: {} [-R]\n"
    assert check_targets.spills_in("".join(remark.format(*item) for item in spills.items())) == spills
    code = f"00 <{forward}>:\n v_add_f32\n10 <{backward}>:\n v_mfma_f32_16\n20 <{general}>:\n v_mfma_f32_16\n"
    assert check_targets.faults_in(spills, check_targets.kernels_with_mfma(code)) == [
        f"{backward} spills 12 bytes",
        f"{forward} has no MFMA instruction",
    ]
    assert check_targets.faults_in({forward: 0, backward: 0, general: 40}, None) == []
    assert "did not report" in check_targets.faults_in({forward: 0}, None)[0]
