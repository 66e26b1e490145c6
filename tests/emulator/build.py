"""Builds a libturbofan.so whose attention, quantisers and collectives are the GPU's, on the emulator."""

from __future__ import annotations

import os
import platform
import re
import shlex
from pathlib import Path

from tools.build_library import INCLUDES, ROOT, c_flags, c_sources, object_path
from turbofan._compile import Unit, compile_stale, find_compiler, link, run

HERE = ROOT / "tests" / "emulator"
FAMILIES = ["attention", "quantize", "collective"]
GPU_BUILD = ["-DTFAN_CUDA", "-DTFAN_SM90", "-UTFAN_ARCHITECTURES", '-DTFAN_ARCHITECTURES="sm_90a"']
CXX_INCLUDES = [f"-I{HERE / 'include'}", *INCLUDES, f"-I{ROOT / 'csrc'}"]
CXX_FLAGS = [
    "-O2",
    "-g1",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-ffp-contract=fast",
    "-Wall",
    "-Wno-psabi",
    "-Wno-array-bounds",  # gcc cannot know that a consumer warp has an index of 4 or more
    *(["-march=native"] if platform.machine() == "x86_64" else []),
    *CXX_INCLUDES,
]
KERNEL_FLAGS = [
    "-xc++",
    "-std=c++17",
    "-include",
    "cuda_builtins.h",
    "-Wno-unknown-pragmas",
    "-fno-exceptions",
    "-fno-optimize-sibling-calls",  # keeps every caller in a report's backtrace
    "-ftrivial-auto-var-init=pattern",
    "-fsanitize=alignment",
    "-fno-sanitize-recover=alignment",
]


def cxx_compiler() -> list[str]:
    return [*find_compiler("CXX", "c++"), *shlex.split(os.environ.get("CXXFLAGS", ""))]


def sanitizer_libraries() -> list[str]:
    """AddressSanitizer must be loaded first, and can only wrap C++'s throw if that is loaded too."""
    names = ["libasan.so", "libstdc++.so"]
    return [run([*cxx_compiler(), f"-print-file-name={name}"]).strip() for name in names]


def build(sanitize: bool) -> Path:
    """Compiles what has changed, and returns the library."""
    folder = ROOT / "build" / ("emulator-asan" if sanitize else "emulator")
    sanitizer = ["-fsanitize=address", "-g1"] if sanitize else []
    cxx = [*cxx_compiler(), *CXX_FLAGS, *sanitizer]
    cc = [*find_compiler("CC", "cc"), *c_flags(None), *sanitizer]

    entry_points = sorted(HERE.glob("*entry_points.c"))
    wrapped = sorted(set(re.findall(r"\bproduct_(\w+)\(", "".join(map(Path.read_text, entry_points)))))
    gpu_cc = [*cc, *GPU_BUILD, *(f"-Dtfan_{name}=product_{name}" for name in wrapped)]
    kernels = [source for name in FAMILIES for source in sorted(ROOT.glob(f"kernels/gpu/{name}/**/*.cu"))]
    launchers = [source for name in FAMILIES for source in sorted(ROOT.glob(f"csrc/**/{name}*.c"))]
    commands = {source: cxx + KERNEL_FLAGS for source in kernels}
    commands |= {source: [*cxx, "-std=c++20"] for source in sorted(HERE.glob("*.cpp"))}
    commands |= dict.fromkeys([*c_sources(None), *entry_points], cc)
    commands |= dict.fromkeys([*launchers, ROOT / "csrc/status.c"], gpu_cc)
    units = [Unit(source, object_path(source, folder), command) for source, command in commands.items()]
    for unit in compile_stale(units):
        print(unit.log.read_text(), end="", flush=True)
    library = folder / "libturbofan.so"
    link([*cxx_compiler(), *sanitizer], units, ["-Wl,-soname,libturbofan.so", "-ldl"], library)
    return library
