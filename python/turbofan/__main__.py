"""`python -m turbofan` builds the binding if it is missing, and says what this install can run."""

import argparse
import ctypes
import sys

import torch

import turbofan

from . import _binding, _self_test
from ._compat import binding  # noqa: F401
from ._compat.torch import TORCH
from .ops._dispatch import library


def gpu_architectures() -> str:
    library.tfan_gpu_architectures.restype = ctypes.c_char_p
    return bytes(library.tfan_gpu_architectures()).decode()


def describe_operators(device: str) -> list[str]:
    """Tries each family of operators, so that the answer is the one that a real call gets."""
    x = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device=device)

    def attention() -> str:
        turbofan.flash_attn_func(x, x, x)
        return turbofan.attention_backend(x, x, x)

    def rows() -> str:
        turbofan.rmsnorm(x, x.view(64))
        return "native"

    lines = []
    for family, trial in (("attention", attention), ("norms and softmax", rows)):
        try:
            lines.append(f"  {family}: {trial()}")
        except (RuntimeError, ValueError) as error:
            lines.append(f"  {family}: not available: {error}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m turbofan", description=__doc__)
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    parser.add_argument(
        "--check",
        nargs="?",
        const=devices[:2][-1],
        choices=devices,
        help="also test the kernels' numbers on this device; by default the first GPU, or else the CPU",
    )
    checked = parser.parse_args().check
    print(f"turbofan {turbofan.__version__}, torch {torch.__version__}")
    print(f"GPU code: {gpu_architectures() or 'none'}")
    print(f"binding: {_binding.find_or_build()}")
    for row in TORCH.rows:
        if row.missing:
            print(row)
    print(f"cpu ({torch.get_num_threads()} threads)", *describe_operators("cpu"), sep="\n")
    for index in range(torch.cuda.device_count()):
        print(
            f"cuda:{index} ({torch.cuda.get_device_name(index)})",
            *describe_operators(f"cuda:{index}"),
            sep="\n",
        )
    if checked:
        print(f"checking {checked} against float64", flush=True)
        if not _self_test.passes(checked):
            sys.exit(f"turbofan failed its checks on {checked}. Do not train with it there.")


if __name__ == "__main__":
    main()
