"""Builds the library for sm_90 with other CUDA toolkits: `python -m tools.check_toolkit FOLDER...`.

The kernels fill the registers, and what suits one release of ptxas can make another crash or serialise
wgmma. Either fails the check. The libraries are left in build/toolkits/.
"""

import argparse
import sys
from pathlib import Path

from turbofan._compile import BuildError, compile_stale

from .build_library import ROOT, Cuda, c_units, gpu_units, is_sm90, link_library
from .check_kernels import faults_in


def check(home: Path, wgmma_only: bool) -> list[str]:
    nvcc = home / "bin" / "nvcc"
    if not nvcc.exists():
        raise BuildError(f"{home} is not a CUDA toolkit: it has no bin/nvcc.")
    toolkit, folder = Cuda(nvcc, ["sm_90a"]), ROOT / "build" / "toolkits" / "-".join(home.parts[1:])
    kernels = [unit for unit in gpu_units(toolkit, folder) if is_sm90(unit.source) or not wgmma_only]
    units = kernels if wgmma_only else [*kernels, *c_units(toolkit, folder)]
    compile_stale(units)
    if not wgmma_only:
        link_library(toolkit, units, folder / "libturbofan.so", "-Wl,-z,defs")
    print(f"{home}: compiled {len(kernels)} CUDA files", flush=True)
    reports = (unit.log.read_text() for unit in kernels)
    return [f"{home}: {fault}" for report in reports for fault in faults_in(report, may_spill=True)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.check_toolkit", description=__doc__)
    parser.add_argument("toolkits", nargs="+", type=Path, metavar="FOLDER", help="as CUDA_HOME would name it")
    parser.add_argument(
        "--wgmma-only", action="store_true", help="compile sm_90's attention, and link nothing"
    )
    options = parser.parse_args()
    try:
        faults = [fault for home in options.toolkits for fault in check(home.absolute(), options.wgmma_only)]
    except BuildError as error:
        sys.exit(str(error))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
