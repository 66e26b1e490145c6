"""Runs ruff, mypy, clang-format and clang-tidy: `python -m tools.lint`. Needs the [lint] extra,
nvcc and a ROCm, which tools/assemble_rocm.sh can make.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from turbofan._binding import source_flags

from .build_library import INCLUDES, ROOT, Cuda, c_flags, find_nvcc
from .rocm import Rocm, find_rocm


def tool(name: str) -> str:
    return str(Path(sys.executable).parent / name)


def native_files(*suffixes: str) -> list[str]:
    paths = (path for folder in ("csrc", "kernels", "tests") for path in (ROOT / folder).rglob("*"))
    return sorted(str(path) for path in paths if path.suffix in suffixes)


def commands(cuda: Cuda, rocm: Rocm) -> list[list[str]]:
    # clang's CUDA prelude includes a header that CUDA 13 no longer has.
    stand_ins = ROOT / "build" / "lint"
    stand_ins.mkdir(parents=True, exist_ok=True)
    (stand_ins / "texture_fetch_functions.h").touch()
    tidy_flags = {
        ".cpp": ["-std=c++20", "-Wall", *source_flags(ROOT / "csrc")],
        ".cu": [
            "-std=c++17",
            "-Wall",
            *INCLUDES,
            "--cuda-device-only",
            "--cuda-gpu-arch=sm_90a",
            f"--cuda-path={cuda.headers.parent}",
            "-Wno-unknown-cuda-version",
            f"-idirafter{stand_ins}",
            # The analyser spends its whole budget on each unrolled variant: by default, 20 minutes in all.
            *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=50000"),
        ],
        ".c": [*c_flags(cuda), *rocm.c_flags],
    }
    emulator = ROOT / "tests" / "emulator"
    emulator_flags = ["-std=c++20", "-Wall", f"-I{emulator / 'include'}", *INCLUDES]

    def tidy(file: str, flags: list[str]) -> list[str]:
        is_emulator = file.endswith(".cpp") and Path(file).is_relative_to(emulator)
        if is_emulator:
            flags = ["-D__HIPCC__", *emulator_flags] if Path(file).parent.name == "amd" else emulator_flags
        return [tool("clang-tidy"), "--quiet", file, "--", *flags]

    # No .cpp includes the emulator's replacements for the GPU headers.
    header_flags = ["-xc++-header", "-Wno-unused-function", *emulator_flags]
    return [
        [tool("ruff"), "check"],
        [tool("ruff"), "format", "--check"],
        [tool("mypy")],
        [tool("clang-format"), "--dry-run", "--Werror", *native_files(".h", ".cuh", *tidy_flags)],
        *(tidy(file, flags) for suffix, flags in tidy_flags.items() for file in native_files(suffix)),
        tidy(str(emulator / "include/gpu/ptx/wgmma.cuh"), header_flags),
    ]


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(f"{Path(command[0]).name} failed:\n{result.stdout}", flush=True)
    return result.returncode == 0


def main() -> None:
    nvcc, rocm = find_nvcc(), find_rocm()
    if nvcc is None:
        sys.exit("clang-tidy needs the CUDA toolkit's headers. Put nvcc on PATH or set CUDA_HOME.")
    if rocm is None:
        sys.exit(
            "clang-tidy needs HIP's headers. Set ROCM_HOME, if need be to tools/assemble_rocm.sh's folder."
        )
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, commands(Cuda(nvcc, ["sm_90a"]), Rocm(*rocm, [], []))))
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} lint checks failed")
    print(f"{len(results)} lint checks are clean")


if __name__ == "__main__":
    main()
