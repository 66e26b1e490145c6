"""Builds a libturbofan.so whose operators are the GPU's, on the emulator."""

from __future__ import annotations

import os
import platform
import shlex
from pathlib import Path

from tools.build_library import INCLUDES, ROOT, c_flags, c_sources, is_sm90, object_path
from turbofan._compile import Unit, compile_stale, find_compiler, link, run

HERE = ROOT / "tests" / "emulator"
CPU_OBJECTS = ROOT / "build" / "emulator-cpu"
# Their kernels for NVIDIA need larger clusters than the emulator has, so there they stay the CPU's.
# The norms that quantise, in files named produce, need none.
ONLY_FOR_AMD = {"norm", "softmax"}
EVERY_DEVICE_IS_A_GPU = "-Dis_gpu(device)=((void)(device), true)"
GPU_BUILD = ["-DTFAN_CUDA", "-DTFAN_SM90", "-UTFAN_ARCHITECTURES", '-DTFAN_ARCHITECTURES="sm_90a"']
AMD_BUILD = ["-DTFAN_CUDA", "-UTFAN_ARCHITECTURES", '-DTFAN_ARCHITECTURES="gfx942"']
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
]
CUDA_FLAGS = [f"-I{HERE / 'include'}", *INCLUDES]
# In this order the product's headers hide the stand-ins for their PTX.
HIP_FLAGS = ["-D__HIPCC__", f"-I{HERE / 'amd' / 'include'}", *INCLUDES, f"-I{HERE / 'include'}"]
KERNEL_FLAGS = [
    "-xc++",
    "-std=c++17",
    "-Wno-unknown-pragmas",
    "-fno-exceptions",
    "-fno-optimize-sibling-calls",  # keeps every caller in a report's backtrace
    "-ftrivial-auto-var-init=pattern",
]
CUDA_KERNEL_FLAGS = ["-include", "cuda_builtins.h", "-fsanitize=alignment", "-fno-sanitize-recover=all"]
UBSAN = ["-fsanitize=undefined", "-fno-sanitize-recover=all"]
# Optimising the sanitizers' checks, or inlining them, would take longer than the tests do.
# ASan finds whatever the two checks that are left out would.
HIP_KERNEL_FLAGS = [
    *("-Og", *UBSAN, "-fno-sanitize=null,object-size"),
    *("--param=asan-instrumentation-with-call-threshold=0", "-fno-sanitize-address-use-after-scope"),
]
# For AMD the emulator's own code touches no tensor, and only has to tell ASan about its memory.
UNCHECKED = [f"--param=asan-{name}=0" for name in ("instrument-reads", "instrument-writes", "stack")]


def cxx_compiler() -> list[str]:
    return [*find_compiler("CXX", "c++"), *shlex.split(os.environ.get("CXXFLAGS", ""))]


def sanitizer_libraries() -> list[str]:
    """AddressSanitizer must be loaded first, and can only wrap C++'s throw if that is loaded too."""
    names = ["libasan.so", "libstdc++.so"]
    return [run([*cxx_compiler(), f"-print-file-name={name}"]).strip() for name in names]


def build(sanitize: bool, amd: bool) -> Path:
    """Compiles what has changed, and returns the library."""
    folder = ROOT / "build" / ("emulator" + "-amd" * amd + "-asan" * sanitize)
    sanitizer = ["-fsanitize=address", "-g1"] if sanitize or amd else []
    cxx = [*cxx_compiler(), *CXX_FLAGS, *(HIP_FLAGS if amd else CUDA_FLAGS)]
    cc = [*find_compiler("CC", "cc"), *c_flags(None), "-O1", *(sanitizer if sanitize else [])]
    kernel_cxx = [*cxx, *sanitizer, *KERNEL_FLAGS, *(HIP_KERNEL_FLAGS if amd else CUDA_KERNEL_FLAGS)]
    gpu_cc = [*cc, *sanitizer, *([*AMD_BUILD, "-Og", *UBSAN] if amd else GPU_BUILD), EVERY_DEVICE_IS_A_GPU]

    def product_files(root: str, pattern: str) -> list[Path]:
        """Of every family. The emulator itself is the runtime."""
        stems = {"core": None} | ({} if amd else dict.fromkeys(ONLY_FOR_AMD, "produce"))
        sources = [
            source
            for folder in sorted((ROOT / root).iterdir())
            for source in sorted(folder.glob(f"**/{pattern}"))
            if stems.get(folder.name, source.stem) == source.stem
        ]
        return [source for source in sources if not (amd and is_sm90(source))]

    own_files = sorted([*HERE.glob("*.cpp"), *(HERE.glob("amd/*.cpp") if amd else [])])
    commands = dict.fromkeys(product_files("kernels/gpu", "*.cu"), kernel_cxx)
    commands |= {source: [*cxx, *sanitizer, *UNCHECKED * amd, "-std=c++20"] for source in own_files}
    commands |= dict.fromkeys(c_sources(None), cc)
    commands |= dict.fromkeys([*product_files("csrc", "*.c"), ROOT / "csrc/core/status.c"], gpu_cc)
    # The two vendors' builds share the objects of the CPU's kernels.
    units = [
        Unit(source, object_path(source, CPU_OBJECTS if command is cc and not sanitize else folder), command)
        for source, command in commands.items()
    ]
    for unit in compile_stale(units):
        print(unit.log.read_text(), end="", flush=True)
    library = folder / "libturbofan.so"
    linker = [*cxx_compiler(), *sanitizer, *(UBSAN if amd else [])]
    link(linker, units, ["-Wl,-soname,libturbofan.so", "-Wl,--wrap=check_workspace", "-ldl"], library)
    return library
