"""Compiles and links the library for GPUs that are not here: `python -m tools.check_targets`.

Fails if attention lacks MFMA instructions on AMD, or if one of its plain variants spills to memory.
The commands are an install's own. Without a ROCm, tools/assemble_rocm.sh makes one that will do.
"""

from __future__ import annotations

import argparse
import re
import sys

from turbofan._compile import BuildError, Unit, compile_stale, find_compiler, run

from .build_library import INCLUDES, ROOT, Cuda, Toolkit, c_units, find_nvcc, gpu_units, link_library
from .rocm import AMD_TARGETS, choose_rocm

TARGETS = [*AMD_TARGETS, "sm_80", "sm_89", "sm_100", "sm_120"]
FOLDER = ROOT / "build" / "targets"

# A kernel file ends in constants that point to its kernels, and so instantiate them.
TABLE = re.compile(r'^(?:EXTERN_C |extern "C" )?const [^;(=]*=[^;]*;', re.MULTILINE)
VARIANT = re.compile(r"\(const void \*\) ?(\w+)(<[^<>]*>)")
MAIN_ATTENTION = re.compile(r"portable_[fb]wd")
PLAIN_ATTENTION = re.compile(r"portable_[fb]wdI.*Lb0EEv")


def toolkit_for(target: str) -> Toolkit:
    if target in AMD_TARGETS:
        rocm = choose_rocm(target, [*INCLUDES, "-Rpass-analysis=kernel-resource-usage"])
        assert rocm is not None
        return rocm
    if (nvcc := find_nvcc()) is None:
        raise BuildError(f"{target} needs nvcc. Put it on PATH or set CUDA_HOME.")
    return Cuda(nvcc, [target])


def with_first_variants(tables: str) -> str:
    """Every row of the preprocessed tables then points to its kernel's first variant."""
    first: dict[str, str] = {}
    return VARIANT.sub(lambda row: first.setdefault(row[1], row[0]), tables)


def sampled(unit: Unit) -> Unit:
    """A copy of the file that has one variant of each kernel. It links, but would compute nonsense."""
    host_only = ["--cuda-host-only"] if "hip" in unit.compiler else []
    expanded = re.sub(r"(?m)^#.*\n", "", run([*unit.compiler, *host_only, "-E", str(unit.source)]))
    tables = "\n".join(table for table in TABLE.findall(expanded) if "(const void *)" in table)
    if not tables:
        raise BuildError(f"{unit.source} has no table of kernels")
    text = f"{TABLE.sub('', unit.source.read_text())}\n{with_first_variants(tables)}\n"
    copy = unit.output.with_suffix(".cu")
    if not copy.exists() or copy.read_text() != text:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text)
    compiler, *flags = unit.compiler
    return Unit(copy, unit.output, [compiler, f"-I{unit.source.parent}", *flags])


def spills_in(report: str) -> dict[str, int]:
    """Bytes for each kernel, from ptxas's or clang's report. AMD's scalars spill to registers, not memory."""
    nvidia = re.findall(r"Function properties for (\S+)\s+.*?(\d+) bytes spill stores", report)
    amd = re.findall(r"Function Name: (\S+).*?ScratchSize \[bytes/lane\]: (\d+)", report, re.DOTALL)
    return {kernel: int(size) for kernel, size in nvidia + amd}


def kernels_with_mfma(disassembly: str) -> set[str]:
    _, *parts = re.split(r"(?m)^[0-9a-f]+ <(\S+)>:$", disassembly)
    return {kernel for kernel, code in zip(parts[::2], parts[1::2], strict=True) if "v_mfma_f32" in code}


def disassembled(unit: Unit, target: str) -> str:
    objdump = find_compiler("OBJDUMP", "llvm-objdump-22")
    run([*objdump, "--offloading", str(unit.output)])
    return run([*objdump, "-d", *map(str, unit.output.parent.glob(f"{unit.output.name}.*{target}"))])


def faults_in(spills: dict[str, int], with_mfma: set[str] | None) -> list[str]:
    """`with_mfma` is None for NVIDIA's targets."""
    plain = list(filter(PLAIN_ATTENTION.search, spills))
    faults = [f"{kernel} spills {spills[kernel]} bytes" for kernel in plain if spills[kernel]]
    if len({kernel.partition("wdI")[0] for kernel in plain}) < 2:
        faults.append("the compiler did not report on plain attention in both directions")
    if with_mfma is not None:
        lacking = (kernel for kernel in filter(MAIN_ATTENTION.search, spills) if kernel not in with_mfma)
        faults += [f"{kernel} has no MFMA instruction" for kernel in lacking]
    return faults


def check(target: str, one_variant: bool) -> list[str]:
    toolkit, folder = toolkit_for(target), FOLDER / (f"{target}-sample" if one_variant else target)
    kernels = [sampled(unit) if one_variant else unit for unit in gpu_units(toolkit, folder)]
    units = [*kernels, *c_units(toolkit, folder, "-O0")]
    compile_stale(units)
    link_library(toolkit, units, folder / "libturbofan.so", "-Wl,-z,defs")

    spills = spills_in("".join(unit.log.read_text() for unit in kernels))
    with_mfma = None
    if target in AMD_TARGETS:
        attention = [unit for unit in kernels if unit.source.parent.name == "portable"]
        with_mfma = kernels_with_mfma("".join(disassembled(unit, target) for unit in attention))
    spilling = [size for size in spills.values() if size]
    print(
        f"{target}: linked {len(spills)} kernels, of which {len(spilling)} spill",
        *([f"(at most {max(spilling)} bytes)"] if spilling else []),
        flush=True,
    )
    return [f"{target}: {fault}" for fault in faults_in(spills, with_mfma)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.check_targets", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default {' '.join(TARGETS)}")
    parser.add_argument("--one-variant", action="store_true", help="of each kernel, which is far quicker")
    options = parser.parse_args()
    if unknown := sorted(set(options.targets) - set(TARGETS)):
        parser.error(f"{unknown[0]} is not one of {' '.join(TARGETS)}")
    try:
        faults = [
            fault for target in options.targets or TARGETS for fault in check(target, options.one_variant)
        ]
    except BuildError as error:
        sys.exit(str(error))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
