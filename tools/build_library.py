"""Builds libturbofan.so from csrc/ and kernels/. It needs a C compiler, and nvcc or ROCm for GPU code."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from turbofan._compile import BuildError, Unit, compile_stale, find_compiler, link, run

from .cuda_targets import known_capabilities, named_gpus, parse_architectures, visible_gpus
from .rocm import CPU_ONLY_HINT, Rocm, choose_rocm, named_amd_gpus, visible_amd_gpus

ROOT = Path(__file__).resolve().parent.parent
OBJECTS = ROOT / "build" / "objects"
INCLUDES = [f"-I{ROOT / 'csrc' / 'include'}", f"-I{ROOT / 'kernels'}", f"-I{ROOT / 'csrc'}"]

OLDEST_CUDA = (12, 6)


@dataclass(frozen=True)
class Cuda:
    nvcc: Path
    targets: list[str]  # such as sm_80, sm_90a and compute_90

    def find(self, folders: list[str], name: str) -> Path:
        """A file of nvcc's own toolkit. nvcc may be a wrapper, so it is asked where that is."""
        settings = run([str(self.nvcc), "--dryrun", "-E", "-x", "cu", os.devnull])
        roots = [*re.findall(r"^#\$ TOP=(.*)$", settings, re.MULTILINE), "/usr"]
        for root in roots:
            for folder in folders:
                for path in Path(root.strip()).glob(f"{folder}/{name}"):
                    return path.resolve()
        raise BuildError(f"The CUDA toolkit of {self.nvcc} lacks {name}. Install all of it, {CPU_ONLY_HINT}")

    @property
    def headers(self) -> Path:
        return self.find(["include", "targets/*/include"], "cuda_runtime_api.h").parent

    @property
    def c_flags(self) -> list[str]:
        return ["-isystem", str(self.headers), *(["-DTFAN_SM90"] if "sm_90a" in self.targets else [])]

    @property
    def libraries(self) -> list[str]:
        """The runtime's symbols stay private, so that it cannot clash with torch's copy."""
        runtime = self.find(["lib64", "lib", "targets/*/lib", "lib/*-linux-gnu"], "libcudart_static.a")
        return [str(runtime), "-Wl,--exclude-libs,ALL", "-ldl", "-lrt"]

    def command(self, targets: list[str]) -> list[str]:
        flags = ["-std=c++17", "-O3", "-DNDEBUG", "-Xptxas=-v", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        flags += [*INCLUDES, *shlex.split(os.environ.get("NVCCFLAGS", ""))]
        return [str(self.nvcc), *flags, *map(gencode, targets)]


Toolkit = Cuda | Rocm


def find_nvcc() -> Path | None:
    """In CUDA_HOME if that is set; else on PATH, else in the usual place."""
    home = os.environ.get("CUDA_HOME")
    found = (
        shutil.which("nvcc", path=f"{home}/bin")
        if home
        else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    return Path(found) if found else None


def choose_toolkit() -> Toolkit | None:
    """None for a build without GPU code."""
    cpu_only = os.environ.get("TURBOFAN_CPU_ONLY", "")
    if cpu_only not in ("", "0", "1"):
        raise BuildError(f"TURBOFAN_CPU_ONLY is {cpu_only!r}; it must be 0 or 1.")
    if cpu_only == "1":
        return None
    nvcc = find_nvcc()
    release = re.search(r"release (\d+)\.(\d+)", run([str(nvcc), "--version"])) if nvcc else None
    will_do = release is not None and (int(release[1]), int(release[2])) >= OLDEST_CUDA
    known = known_capabilities(nvcc) if nvcc and will_do else []
    named = named_gpus(known)
    # Some environments name both vendors' GPUs, and have one toolkit.
    if named_amd_gpus() and not (named and nvcc):
        return choose_rocm(named_amd_gpus(), INCLUDES)
    wanted = named or visible_gpus(known)
    if not wanted and (visible_amd_gpus() or not nvcc):
        return choose_rocm(visible_amd_gpus(), INCLUDES)
    if nvcc and will_do:
        return Cuda(nvcc, parse_architectures(wanted or "8.0 9.0+PTX", known))
    if wanted:
        raise BuildError(
            f"Building for your GPUs ({wanted}) needs nvcc {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later, and "
            f"{f'{nvcc} is older' if nvcc else 'none was found'}. Install the CUDA toolkit and put "
            f"nvcc on PATH or set CUDA_HOME, {CPU_ONLY_HINT}"
        )
    return None


def is_sm90(source: Path) -> bool:
    return "sm90" in source.relative_to(ROOT).parts


def is_launcher(source: Path) -> bool:
    return "gpu" in source.relative_to(ROOT).parts


def c_flags(toolkit: Toolkit | None) -> list[str]:
    targets = toolkit.targets if toolkit else []
    flags = [
        "-std=c11",
        "-O3",
        "-fPIC",
        "-fvisibility=hidden",
        "-ffp-contract=off",
        # These change no result. Without them a loop with a square root or a choice stays scalar.
        "-fno-math-errno",
        "-fno-trapping-math",
        "-Wall",
        "-Wextra",
        *INCLUDES,
    ]
    flags.append(f'-DTFAN_ARCHITECTURES="{" ".join(targets)}"')
    # As in torch, "CUDA" stands for either vendor's GPUs.
    return [*flags, "-DTFAN_CUDA", *toolkit.c_flags] if toolkit else flags


def c_sources(toolkit: Toolkit | None) -> list[Path]:
    """Only a build with GPU code has the folders named gpu, and only one for Hopper those named sm90."""
    found = (source for folder in ("csrc", "kernels") for source in sorted((ROOT / folder).rglob("*.c")))
    sources = [source for source in found if toolkit or not is_launcher(source)]
    other_runtime = "runtime_cuda.c" if isinstance(toolkit, Rocm) else "runtime_hip.c"
    has_sm90 = toolkit is not None and "sm_90a" in toolkit.targets
    return [path for path in sources if path.name != other_runtime and (has_sm90 or not is_sm90(path))]


def gencode(target: str) -> str:
    return f"-gencode=arch=compute_{target.partition('_')[2]},code={target}"


def gpu_units(toolkit: Toolkit, objects: Path) -> list[Unit]:
    units = []
    for source in sorted((ROOT / "kernels" / "gpu").rglob("*.cu")):
        targets = [target for target in toolkit.targets if target == "sm_90a" or not is_sm90(source)]
        if targets:
            units.append(Unit(source, object_path(source, objects), toolkit.command(targets)))
    return units


def c_compiler() -> list[str]:
    return [*find_compiler("CC", "cc"), *shlex.split(os.environ.get("CFLAGS", ""))]


def c_units(toolkit: Toolkit | None, objects: Path, *extra_flags: str) -> list[Unit]:
    command = [*c_compiler(), *c_flags(toolkit), *extra_flags]
    return [Unit(source, object_path(source, objects), command) for source in c_sources(toolkit)]


def object_path(source: Path, objects: Path) -> Path:
    return (objects / source.relative_to(ROOT)).with_suffix(".o")


def link_library(toolkit: Toolkit | None, units: list[Unit], target: Path, *extra_flags: str) -> None:
    libraries = [*toolkit.libraries, "-lstdc++", "-lpthread"] if toolkit else []
    link(c_compiler(), units, [*libraries, "-lm", f"-Wl,-soname,{target.name}", *extra_flags], target)


def build_library(target: Path, objects: Path = OBJECTS) -> list[Unit]:
    """Returns the units that had to be compiled."""
    toolkit = choose_toolkit()
    print(
        f"turbofan: building for {', '.join(['the CPU', *(toolkit.targets if toolkit else [])])}", flush=True
    )
    units = [*(gpu_units(toolkit, objects) if toolkit else []), *c_units(toolkit, objects)]
    compiled = compile_stale(units)
    for unit in compiled:
        if "warning" in (printed := unit.log.read_text()):
            print(printed)
    link_library(toolkit, units, target)
    return compiled
