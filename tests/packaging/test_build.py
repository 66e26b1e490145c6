"""Choosing what to build the library for, and compiling it."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from tools import build_library, check_kernels, check_targets, cuda_targets, rocm
from turbofan._compile import BuildError, Unit, compile_stale

SITE = "lib/python3.12/site-packages"


@pytest.fixture
def without_nvcc(monkeypatch, tmp_path):
    """Also without ROCm or a GPU, unless the test writes the files that say otherwise."""
    for name in ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH", "TURBOFAN_CPU_ONLY", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(rocm, "GPU_NODES", tmp_path / "nodes")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    write_program(tmp_path / "nvidia-smi", "exit 9")


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("9.0", ["sm_90a"]),
        ("8.0;9.0a+PTX", ["sm_80", "sm_90a", "compute_90"]),
        ("7.5 8.6 8.6", ["sm_86"]),
        ("Hopper", ["sm_90a", "compute_90"]),
        ("Kepler+Tesla;Maxwell+Tegra;Pascal;Volta;Turing;Ampere+Tegra", ["sm_87"]),
        ("Ampere+PTX", ["sm_80", "compute_80", "sm_86", "compute_86"]),
        ("Rubin", ["sm_107", "compute_107"]),
        ("8.6(8.0)\t10.0f;12.1a;", ["sm_86", "sm_100", "sm_121"]),
    ],
)
def test_architecture_lists(text, targets):
    assert cuda_targets.parse_architectures(text) == targets


@pytest.mark.parametrize(("text", "message"), [("sm90", "entries look like"), ("7.5", "sm_80 or later")])
def test_bad_architecture_lists(text, message):
    with pytest.raises(BuildError, match=message):
        cuda_targets.parse_architectures(text)


def test_every_architecture_that_torch_names_is_taken():
    folder = Path(torch.__file__).parent
    extension = (folder / "utils" / "cpp_extension.py").read_text()
    cmake = next(folder.glob("share/cmake/**/select_compute_arch.cmake")).read_text()
    names = {
        *re.findall(r"\(.([A-Z][\w+]+)., .\d+\.\d", extension),
        *re.findall(r"(?:arch_name}|CUDA_ARCH_LIST}.) STREQUAL .([A-Z][a-z][\w+]+)", cmake),
    }
    assert {"Turing", "Blackwell+Tegra", "All", "Auto"} <= names
    for name in names - set(cuda_targets.VISIBLE):
        assert "sm_90a" in cuda_targets.parse_architectures(f"{name};9.0")


@pytest.fixture
def targets_for(without_nvcc, monkeypatch, tmp_path):
    """With CUDA 12.6, which knows nothing after sm_90."""
    answers = "--version) echo 'Cuda compilation tools, release 12.6, V12.6.85' ;; "
    answers += "--list-gpu-code) printf 'sm_%s\\n' 75 80 86 87 89 90 ;;"
    write_program(tmp_path / "bin" / "nvcc", f"case $1 in {answers} esac")

    def choose(named, visible=""):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", named)
        write_program(tmp_path / "nvidia-smi", f"printf '%s\\n' {visible}")
        return " ".join(build_library.choose_toolkit().targets)

    return choose


@pytest.mark.parametrize(
    ("named", "visible", "targets"),
    [
        ("native", "8.6 9.0 9.0", "sm_86 sm_90a"),
        ("Auto;8.0", "7.5 8.9", "sm_89 sm_80"),
        ("native", "", "sm_80 sm_90a compute_90"),
        ("native", "12.0", "sm_90a compute_90"),
        ("", "10.7", "sm_90a compute_90"),
        ("Common", "", "sm_80 sm_86 sm_89 sm_90a"),
        ("All", "", "sm_80 sm_86 compute_86 sm_89 compute_89 sm_90a compute_90"),
    ],
)
def test_targets_suit_the_gpus_and_the_nvcc(targets_for, named, visible, targets):
    assert targets_for(named, visible) == targets


def test_what_is_left_out_gets_a_note(targets_for, capsys):
    assert targets_for("Turing 9.0 Rubin") == "sm_90a"
    assert capsys.readouterr().out.splitlines() == [
        "turbofan: leaving out sm_75, since turbofan needs a GPU of sm_80 or later",
        "turbofan: leaving out sm_107, since this nvcc cannot compile for it",
    ]
    with pytest.raises(BuildError, match=r"sm_107, since this nvcc cannot .* CUDA_HOME"):
        targets_for("Rubin")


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
    monkeypatch.setenv("ROCM_HOME", str(tmp_path))
    hipcc = tmp_path / "bin" / "hipcc"

    write_program(hipcc, "echo 'HIP version: 6.2.41134'; echo 'AMD clang version 18.0.0git'")
    with pytest.raises(BuildError, match=r"from ROCm 6\.4 .*hipcc is older.* TURBOFAN_CPU_ONLY=1"):
        rocm.choose_rocm("gfx942", [])
    assert rocm.choose_rocm("", []) is None

    write_program(hipcc, "echo 'HIP version: 6.4.43482'; echo 'AMD clang version 19.0.0git'")
    assert rocm.choose_rocm("gfx942", []).compiler == hipcc


def rocm_in(root):
    write_program(root / "lib" / "llvm" / "bin" / "clang++", "echo 'AMD clang version 22.0.0git'")
    write_program(root / "bin" / "hipcc", "exit 9")
    return root


@pytest.fixture
def found_root(monkeypatch, tmp_path):
    """In an isolated build, whose environment is tmp_path/venv and whose PATH is tmp_path/bin."""
    for name in ("ROCM_HOME", "ROCM_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "pythonpath")])
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "venv" / SITE))
    monkeypatch.setattr("site.ENABLE_USER_SITE", False)
    monkeypatch.setattr(rocm, "USUAL_ROOT", tmp_path / "opt")
    return lambda: rocm.choose_rocm("gfx942", []).root


def test_rocm_is_looked_for_where_torch_looks(found_root, monkeypatch, tmp_path):
    """Each place comes before all those above it."""
    assert rocm_in(tmp_path / "opt") == found_root()
    write_program(tmp_path / "system" / "hip" / "bin" / "hipcc", "exit 9")
    (tmp_path / "bin").mkdir()
    for folder in ("system/hip", "newer"):
        root = rocm_in(tmp_path / folder.removesuffix("/hip"))
        (tmp_path / "bin" / "hipcc").unlink(missing_ok=True)
        (tmp_path / "bin" / "hipcc").symlink_to(tmp_path / folder / "bin" / "hipcc")
        assert found_root() == root
    for folder in (
        f"venv/{SITE}/_rocm_sdk_core",
        f"venv/{SITE}/_rocm_sdk_devel",
        "pythonpath/_rocm_sdk_core",
    ):
        assert rocm_in(tmp_path / folder) == found_root()
    for name in ("ROCM_PATH", "ROCM_HOME"):
        monkeypatch.setenv(name, str(rocm_in(tmp_path / name)))
        assert found_root() == tmp_path / name


def test_pips_rocm_is_found_by_its_hipcc_script_under_another_interpreter(found_root, tmp_path):
    write_program(tmp_path / "bin" / "hipcc", "exit 9")
    assert rocm_in(tmp_path / SITE / "_rocm_sdk_core") == found_root()


def test_a_wheels_headers_and_device_libraries_are_named(monkeypatch, tmp_path):
    bitcode = tmp_path / "lib" / "llvm" / "amdgcn" / "bitcode"
    bitcode.mkdir(parents=True)
    toolkit = rocm.Rocm(tmp_path / "clang++", tmp_path, [], [])
    monkeypatch.delenv("HIP_DEVICE_LIB_PATH", raising=False)
    assert f"-isystem {tmp_path}/include --rocm-device-lib-path={bitcode}" in " ".join(toolkit.command([]))
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", "elsewhere")
    assert "device-lib-path" not in " ".join(toolkit.command([]))


@pytest.mark.parametrize(
    ("file", "links"),
    [
        pytest.param("lib/libamdhip64.so.7", [], id="wheel"),
        pytest.param("lib/libamdhip64.so.7.1.70100", ["libamdhip64.so", "libamdhip64.so.7"], id="AMD's"),
        pytest.param("lib/x86_64-linux-gnu/libamdhip64.so.7.1.0", ["libamdhip64.so.7"], id="Debian's"),
        pytest.param("lib64/libamdhip64.so.7.1.0", ["libamdhip64.so.7"], id="Fedora's"),
    ],
)
def test_a_library_links_and_finds_the_versioned_hip_runtime(tmp_path, file, links):
    toolkit, runtime = rocm.Rocm(tmp_path / "clang++", tmp_path, [], []), tmp_path / file
    with pytest.raises(BuildError, match="lacks libamdhip64"):
        build_library.link_library(toolkit, [], tmp_path / "ours.so")
    runtime.parent.mkdir(parents=True)
    command = ["cc", "-shared", "-Wl,-soname,libamdhip64.so.7", "-xc", "-", "-o", runtime]
    subprocess.run(command, input=b"int hipInit(void) { return 0; }", check=True)
    for name in links:
        runtime.with_name(name).symlink_to(runtime.name)

    (tmp_path / "user.c").write_text("int hipInit(void); int use(void) { return hipInit(); }")
    units = compile_stale([Unit(tmp_path / "user.c", tmp_path / "user.o", ["cc", "-fPIC"])])
    build_library.link_library(toolkit, units, tmp_path / "ours.so", "-Wl,-z,defs")
    needs = subprocess.check_output(["ldd", tmp_path / "ours.so"], env={"PATH": os.defpath}, text=True)
    assert f"libamdhip64.so.7 => {runtime.parent}/libamdhip64.so.7 " in needs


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
    for damaged in ("other.o", "other.d", "other.command"):
        (folder / damaged).write_bytes(b"")
        assert compiled("-O1") == ["other"]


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
