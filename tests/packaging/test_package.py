"""The sdist, and the wheel that is built from it with neither torch nor GPU code."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from tests import ROOT
from tools.check_install import C_EXAMPLE_PRINTS, c_example_prints
from turbofan import _binding

pytestmark = pytest.mark.programs

GENERATED = shutil.ignore_patterns(".*", "build", "_native", "*.egg-info", "__pycache__")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def try_build(kind, source, output, **variables):
    """As on a machine with no torch, no GPU toolkit and no NVIDIA GPU."""
    code = "import sys; sys.modules['torch'] = None; from setuptools import build_meta; "
    code += f"build_meta.build_{kind}(sys.argv[1])"
    nvidia_smi = output.parent / "no-toolkit" / "nvidia-smi"
    nvidia_smi.parent.mkdir(exist_ok=True)
    nvidia_smi.write_text("#!/bin/sh\nexit 9\n")
    nvidia_smi.chmod(0o755)
    environment = os.environ | dict.fromkeys(("CUDA_HOME", "ROCM_HOME"), str(nvidia_smi.parent))
    environment |= dict.fromkeys(("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH", "TURBOFAN_CPU_ONLY"), "")
    environment |= {"PATH": f"{nvidia_smi.parent}{os.pathsep}{os.environ['PATH']}"} | variables
    command = [sys.executable, "-B", "-c", code, output]
    return subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)


def build(kind, source, output):
    result = try_build(kind, source, output)
    assert result.returncode == 0, result.stderr
    (archive,) = output.iterdir()
    return archive


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "turbofan", ignore=GENERATED)


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    """Unpacked. What an earlier build left in the source must stay out of it."""
    leftover = source / "python" / "turbofan" / "_native" / "binding-of-another-torch.so"
    leftover.parent.mkdir()
    leftover.touch()
    unpacked = tmp_path_factory.mktemp("a folder with spaces")
    archive = build("sdist", source, tmp_path_factory.mktemp("sdist"))
    leftover.unlink()
    subprocess.run(["tar", "xf", archive, "--strip-components=1", "-C", unpacked], check=True)
    return unpacked


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    return build("wheel", sdist, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def native(wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(wheel.parent / "site")
    return wheel.parent / "site" / "turbofan" / "_native"


def test_the_sdist_has_all_that_builds_and_tests_the_package(source, sdist):
    for folder in ("csrc", "kernels", "tools", "tests", "examples", "benchmarks", "docs", "python/turbofan"):
        assert files_in(sdist / folder) == files_in(source / folder)
    assert {"LICENSE", "README.md"} < files_in(sdist)


def test_the_wheel_has_the_modules_the_library_and_the_bindings_source(source, wheel, native):
    assert "-py3-none-linux" in wheel.name
    sources = {
        f"{folder}/{name}" for folder in ("include", "torch") for name in files_in(ROOT / "csrc" / folder)
    }
    built = {f"_native/{name}" for name in (*sources, "libturbofan.so")}
    assert files_in(native.parent) == files_in(source / "python" / "turbofan") | built | {"py.typed"}
    assert {path.name.partition("-")[0] for path in native.parents[1].iterdir()} == {"turbofan"}
    assert _binding.binding_name(native) == _binding.binding_name(_binding.NATIVE)


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("torch", ["2.11.0a0+eb65b36914.nv26.2", "2.11.0.dev20260105+cu130", "2.11.0+rocm7.2"], "2.10.1"),
        ("megatron-core", ["0.16.0rc0", "0.16.0+8f3a1c2", "0.21.0"], "0.15.3"),
        ("transformers", ["5.17.0.dev0", "5.17.0"], "5.16.2"),
    ],
)
def test_an_installed_pre_release_is_kept(native, name, accepted, refused):
    (package,) = importlib.metadata.distributions(path=[str(native.parents[1])])
    (versions,) = {found.specifier for found in map(Requirement, package.requires) if found.name == name}
    assert list(versions.filter([*accepted, refused], prereleases=True)) == accepted


def test_a_c_program_needs_only_the_wheel(native, tmp_path):
    assert c_example_prints(native, tmp_path) == C_EXAMPLE_PRINTS


def test_a_build_without_gpu_code_says_how_to_get_it(native):
    library = ctypes.CDLL(str(native / _binding.LIBRARY))
    library.tfan_gpu_architectures.restype = ctypes.c_char_p
    assert library.tfan_gpu_architectures() == b""

    class Status(ctypes.Structure):
        _fields_ = (("code", ctypes.c_int), ("why", ctypes.c_char * 252))

    library.tfan_norm_fwd.restype = Status
    zeroed_params, gpu = (ctypes.c_int64 * 128)(), (ctypes.c_int * 32)(1)
    why = library.tfan_norm_fwd(zeroed_params, 1, gpu).why.decode()
    assert "has no GPU code. Put nvcc or hipcc on PATH" in why
    assert why.endswith("pip install --force-reinstall --no-deps <turbofan's source>")


def test_installing_explains_a_missing_compiler(sdist, tmp_path):
    result = try_build("wheel", sdist, tmp_path, CC="no-such-compiler")
    assert result.returncode != 0
    assert "needs the compiler 'no-such-compiler'" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
