"""The installed header and library, from a C program."""

import ctypes
import subprocess

import pytest
import torch

from tests import ROOT
from turbofan._binding import NATIVE


def build(folder, name, flags):
    source, program = ROOT / "tests" / "c" / f"{name}.c", folder / name
    includes = [f"-I{NATIVE / 'include'}", f"-I{ROOT / 'kernels'}"]
    libraries = [f"-L{NATIVE}", f"-Wl,-rpath,{NATIVE}", "-lturbofan", "-lm"]
    subprocess.run(
        ["cc", "-std=c11", "-Wpedantic", *flags, *includes, source, *libraries, "-o", program],
        check=True,
    )
    return program


@pytest.mark.parametrize(
    ("name", "flags"), [("api", []), ("quantize", ["-O3", "-march=native", "-ffp-contract=off"])]
)
def test_c_program(tmp_path, name, flags):
    assert (
        subprocess.run([build(tmp_path, name, flags)], capture_output=True, text=True).stdout
        == "0 failures\n"
    )


@pytest.mark.parametrize("widths", [(8192, 1024), (128, 4096)], ids=str)
def test_two_layernorms_in_one_backward(tmp_path, device, widths):
    """On a GPU, the first pair's static and dynamic shared memory pass 48 KiB only together."""
    rows, options = 70, {"dtype": torch.bfloat16, "device": device}
    norms = [[*torch.randn(3, rows, cols, **options), torch.empty(cols, **options)] for cols in widths]
    weights = [torch.randn(cols, **options) for cols in widths]
    scratch = torch.empty(32 << 20, dtype=torch.uint8, device=device)
    backward = ctypes.CDLL(build(tmp_path, "paired_norms", ["-shared", "-fPIC"])).paired_backward
    assert not backward(
        (ctypes.c_void_p * 10)(*(t.data_ptr() for t in (*norms[0], *norms[1], *weights))),
        rows,
        (ctypes.c_int * 2)(*widths),
        scratch.is_cuda,
        ctypes.c_void_p(scratch.data_ptr()),
        ctypes.c_size_t(len(scratch)),
    )
    for (s, dy, *actual), weight in zip(norms, weights, strict=True):
        leaves = [t.double().requires_grad_() for t in (s, weight)]
        y = torch.nn.functional.layer_norm(leaves[0], weight.shape, leaves[1])
        expected = [t.bfloat16() for t in torch.autograd.grad(y, leaves, dy.double())]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=2**-7)


def test_library_needs_neither_torch_nor_a_gpu_driver():
    needed = subprocess.run(
        ["ldd", NATIVE / "libturbofan.so"], capture_output=True, text=True, check=True
    ).stdout
    names = [line.split()[0] for line in needed.splitlines()]
    assert "libc.so.6" in names
    assert not [name for name in names if any(word in name for word in ("torch", "c10", "python", "cuda"))]
