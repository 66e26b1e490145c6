"""The installed header and library, from a C program."""

import subprocess

import pytest

from tests import ROOT
from turbofan._binding import NATIVE


@pytest.mark.parametrize(
    ("name", "flags"), [("api", []), ("quantize", ["-O3", "-march=native", "-ffp-contract=off"])]
)
def test_c_program(tmp_path, name, flags):
    source, program = ROOT / "tests" / "c" / f"{name}.c", tmp_path / name
    includes = [f"-I{NATIVE / 'include'}", f"-I{ROOT / 'kernels'}"]
    libraries = [f"-L{NATIVE}", f"-Wl,-rpath,{NATIVE}", "-lturbofan", "-lm"]
    subprocess.run(
        ["cc", "-std=c11", "-Wpedantic", *flags, *includes, source, *libraries, "-o", program],
        check=True,
    )
    assert subprocess.run([program], capture_output=True, text=True).stdout == "0 failures\n"


def test_library_needs_neither_torch_nor_a_gpu_driver():
    needed = subprocess.run(
        ["ldd", NATIVE / "libturbofan.so"], capture_output=True, text=True, check=True
    ).stdout
    names = [line.split()[0] for line in needed.splitlines()]
    assert "libc.so.6" in names
    assert not [name for name in names if any(word in name for word in ("torch", "c10", "python", "cuda"))]
