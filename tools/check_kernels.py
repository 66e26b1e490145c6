"""Reads ptxas's reports from the last build: `python -m tools.check_kernels`.

Fails on any (C75xx) line, which means that wgmma was serialised or patched up, and on spills in a plain
attention kernel. ptxas prints both as mere information.
"""

import re
import sys

from .build_library import OBJECTS, ROOT, is_sm90, object_path

GENERAL_SPILL_BYTES = 128


def allowed_spill(kernel: str) -> int:
    """A general variant, as its last template argument says, may spill a few of its many values."""
    return GENERAL_SPILL_BYTES if re.search(r"attn_(fwdI.*Lb1|bwdI.*variant_kind1)EEv", kernel) else 0


def faults_in(report: str, may_spill: bool) -> list[str]:
    faults = [line.strip() for line in report.splitlines() if re.search(r"\(C75\d\d\)", line)]
    kernels = re.findall(r"Function properties for (\S+)\s+.*?(\d+) bytes spill stores", report)
    if not kernels:
        faults.append("ptxas reported on no kernel")
    if not may_spill:
        faults += [f"{name} spills {size} bytes" for name, size in kernels if int(size) > allowed_spill(name)]
    return faults


def main() -> None:
    sources = sorted((ROOT / "kernels" / "gpu").rglob("*.cu"))
    faults = []
    for source in sources:
        log = object_path(source, OBJECTS).with_suffix(".log")
        if not log.exists():
            sys.exit(f"{source.relative_to(ROOT)} has not been compiled. Build for sm_90 first.")
        faults += [f"{source.name}: {fault}" for fault in faults_in(log.read_text(), not is_sm90(source))]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(sources)} CUDA files: no (C75xx) lines, and no spills in plain attention")


if __name__ == "__main__":
    main()
