"""Finds ROCm and AMD GPUs, and says how to compile for them."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from turbofan._compile import BuildError

AMD_TARGETS = ["gfx90a", "gfx942", "gfx950"]
CPU_ONLY_HINT = "or set TURBOFAN_CPU_ONLY=1 to build for the CPU alone."
GPU_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# hipcc only wraps the others.
COMPILERS = ["lib/llvm/bin/clang++", "llvm/bin/clang++", "bin/amdclang++", "bin/hipcc"]
# ROCm 6.4's. Earlier ones cut a float to bfloat16 without rounding it, which would bias every result.
OLDEST_CLANG = 19
# What pip installs. `rocm-sdk init` unpacks the first, which holds all of the second.
PACKAGES = ["_rocm_sdk_devel", "_rocm_sdk_core"]
USUAL_ROOT = Path("/opt/rocm")


@dataclass(frozen=True)
class Rocm:
    compiler: Path
    root: Path
    targets: list[str]
    flags: list[str]

    @property
    def headers(self) -> list[str]:
        """Ahead of a distribution's own HIP. Naming /usr/include would put it ahead of the compiler's too."""
        return [] if self.root == Path("/usr") else ["-isystem", str(self.root / "include")]

    @property
    def c_flags(self) -> list[str]:
        return ["-D__HIP_PLATFORM_AMD__", *self.headers]

    @property
    def device_libraries(self) -> list[str]:
        """Under --rocm-path, clang does not look where AMD's wheels and archives have them."""
        folder = self.root / "lib" / "llvm" / "amdgcn" / "bitcode"
        is_named = os.environ.get("HIP_DEVICE_LIB_PATH") or "-device-lib-path" in " ".join(self.flags)
        return [f"--rocm-device-lib-path={folder}"] if folder.is_dir() and not is_named else []

    @property
    def libraries(self) -> list[str]:
        """By its versioned name, the only one in a wheel.

        The run path serves C programs. In Python, torch has loaded a runtime already.
        """
        for folder in ("lib", "lib64", "lib/*-linux-gnu"):
            # Of several major versions, the plain name leads to the one that the headers are for.
            for pattern in ("libamdhip64.so", "libamdhip64.so.[0-9]*"):
                for path in sorted(self.root.glob(f"{folder}/{pattern}")):
                    return [str(path.resolve()), f"-Wl,-rpath,{path.parent}"]
        raise BuildError(f"The ROCm in {self.root} lacks libamdhip64. Install all of it, {CPU_ONLY_HINT}")

    def command(self, targets: list[str]) -> list[str]:
        return [
            str(self.compiler),
            *("-x", "hip", "-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"),
            f"--rocm-path={self.root}",
            *self.headers,
            *self.device_libraries,
            # Or each atomic addition is a loop. They go only to torch's own, coarse-grained, memory.
            "-munsafe-fp-atomics",
            *self.flags,
            *(f"--offload-arch={target}" for target in targets),
        ]


def named_amd_gpus() -> str:
    return os.environ.get("PYTORCH_ROCM_ARCH", "").strip()


def visible_amd_gpus() -> str:
    """The supported ones among the driver's, written as in PYTORCH_ROCM_ARCH."""
    names = []
    for node in sorted(GPU_NODES.glob("*/properties")):
        try:
            found = re.search(r"^gfx_target_version (\d+)$", node.read_text(), re.MULTILINE)
        except OSError:  # a GPU that this container may not use
            continue
        version = int(found[1]) if found else 0
        names.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return " ".join(name for name in names if name in AMD_TARGETS)


def parse_amd_targets(text: str) -> list[str]:
    """Features such as :xnack- are dropped, since code without them runs either way."""
    targets = []
    for entry in text.replace(";", " ").replace(",", " ").split():
        name = entry.partition(":")[0]
        if not name.startswith("gfx"):
            raise BuildError(f"PYTORCH_ROCM_ARCH has {entry!r}; entries look like gfx942.")
        if name in AMD_TARGETS:
            targets.append(name)
        else:
            print(f"turbofan: leaving out {name}; the supported AMD GPUs are {', '.join(AMD_TARGETS)}")
    if not targets:
        raise BuildError(
            f"turbofan needs one of {', '.join(AMD_TARGETS)}, and found only {text!r}. "
            f"Name one in PYTORCH_ROCM_ARCH, {CPU_ONLY_HINT}"
        )
    return list(dict.fromkeys(targets))


def likely_roots() -> list[Path]:
    """In the order of torch's _find_rocm_home."""
    if chosen := os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH"):
        return [Path(chosen)]
    hipcc = shutil.which("hipcc")
    prefixes = [Path(hipcc).resolve().parent.parent] if hipcc else []
    # An isolated build takes the environment's packages off sys.path, and uv's has another interpreter too.
    # pip's hipcc is then a script in that environment's bin.
    folders = [*sys.path, sysconfig.get_path("platlib")]
    folders += [str(path) for prefix in prefixes for path in prefix.glob("lib*/python*/*-packages")]
    folders += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    packages = [Path(folder, name).resolve() for folder in folders for name in PACKAGES]
    return [
        *packages,
        *(prefix.parent if prefix.name == "hip" else prefix for prefix in prefixes),
        USUAL_ROOT,
    ]


def find_rocm() -> tuple[Path, Path] | None:
    """Its compiler and its root."""
    places = ((root / name, root) for root in likely_roots() for name in COMPILERS)
    return next((place for place in places if shutil.which(place[0])), None)


def is_too_old(compiler: Path) -> bool:
    """One that cannot say its version will fail on the first file, with a message of its own."""
    said = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace")
    version = re.search(r"clang version (\d+)", said.stdout)
    return version is not None and int(version[1]) < OLDEST_CLANG


def choose_rocm(wanted: str, includes: list[str]) -> Rocm | None:
    """None if no GPU is wanted and there is no ROCm that will do."""
    # gfx950 needs a newer compiler than the others, so it is built only on request.
    targets = parse_amd_targets(wanted or "gfx90a gfx942")
    found = find_rocm()
    if found and not is_too_old(found[0]):
        return Rocm(*found, targets, [*includes, *shlex.split(os.environ.get("HIPFLAGS", ""))])
    if wanted:
        raise BuildError(
            f"Building for your GPUs ({wanted}) needs ROCm's clang or hipcc, from ROCm 6.4 (clang "
            f"{OLDEST_CLANG}) on, and {f'{found[0]} is older' if found else 'neither was found'}. "
            f"Install ROCm and put hipcc on PATH or set ROCM_HOME, {CPU_ONLY_HINT}"
        )
    return None
