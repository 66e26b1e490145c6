"""Runs ruff, mypy, clang-format and clang-tidy: `python -m tools.lint`. Needs the [lint] extra,
nvcc, clang 22 and a ROCm, which tools/assemble_rocm.sh can make.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from turbofan._binding import families, merge, source_flags
from turbofan._compile import find_compiler, jobs, run

from .build_library import INCLUDES, ROOT, Cuda, c_flags, find_nvcc
from .rocm import Rocm, find_rocm

# The analyser spends all of it on each unrolled kernel and function over tensors: by default, 30 minutes.
ANALYSER_BUDGET = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=10000"]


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
        ".cu": [
            "-std=c++17",
            "-Wall",
            *INCLUDES,
            "--cuda-device-only",
            "--cuda-gpu-arch=sm_90a",
            f"--cuda-path={cuda.headers.parent}",
            "-Wno-unknown-cuda-version",
            f"-idirafter{stand_ins}",
            *ANALYSER_BUDGET,
        ],
        ".c": [*c_flags(cuda), *rocm.c_flags],
    }
    # The analyser takes the files that a source of this name includes for its own.
    binding = merge(families(ROOT / "csrc"), stand_ins / "UnifiedSource.cpp")
    # With enough jobs a family is compiled alone, and then gets no includes from another.
    alone = [merge([family], stand_ins / f"{family.name}.cpp") for family in families(ROOT / "csrc")]
    binding_flags = ["-std=c++20", "-Wall", *source_flags(ROOT / "csrc")]
    # Each includes registration.h, so that need be parsed, and its templates instantiated, only once.
    syntax = [*find_compiler("CLANGXX", "clang++-22"), *binding_flags]
    header, shared = ROOT / "csrc/torch/common/registration.h", stand_ins / "registration.pch"
    run([*syntax, "-fpch-instantiate-templates", "-xc++-header", str(header), "-o", str(shared)])
    emulator = ROOT / "tests" / "emulator"
    emulator_flags = ["-std=c++20", "-Wall", f"-I{emulator / 'include'}", *INCLUDES]

    def tidy(file: str | Path, flags: list[str], *options: str) -> list[str]:
        return [tool("clang-tidy"), "--quiet", *options, str(file), "--", *flags]

    # No .cpp includes the emulator's replacements for the GPU headers. One that wraps cannot stand alone.
    stand_in_headers = sorted(emulator.glob("include/gpu/ptx/*.cuh"))
    header_flags = ["-xc++-header", "-Wno-unused-function", *emulator_flags]
    return [
        tidy(binding, binding_flags + ANALYSER_BUDGET, "--checks=-bugprone-suspicious-include"),
        [tool("ruff"), "check"],
        [tool("ruff"), "format", "--check"],
        [tool("mypy")],
        [tool("clang-format"), "--dry-run", "--Werror", *native_files(".h", ".cuh", ".cpp", *tidy_flags)],
        *([*syntax, "-fsyntax-only", "-include-pch", str(shared), str(file)] for file in alone),
        *(
            tidy(file, ["-D__HIPCC__"] * (file.parent.name == "amd") + emulator_flags)
            for file in sorted(emulator.rglob("*.cpp"))
        ),
        *(tidy(file, flags) for suffix, flags in tidy_flags.items() for file in native_files(suffix)),
        *(tidy(file, header_flags) for file in stand_in_headers if "#include_next" not in file.read_text()),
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
    with ThreadPoolExecutor(jobs()) as pool:
        results = list(pool.map(passes, commands(Cuda(nvcc, ["sm_90a"]), Rocm(*rocm, [], []))))
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} lint checks failed")
    print(f"{len(results)} lint checks are clean")


if __name__ == "__main__":
    main()
