"""Turns TORCH_CUDA_ARCH_LIST, or the GPUs that are visible, into nvcc's targets."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

from turbofan._compile import BuildError, run

from .rocm import CPU_ONLY_HINT

OLDEST_CAPABILITY = 80
# The names in torch's cpp_extension.py and select_compute_arch.cmake. Code for 12.0 also runs on 12.1.
NAMES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "10.1 11.0",  # CUDA 13 renumbered it
    "Rubin": "10.7+PTX",
    "Common": "8.0 8.6 8.9 9.0 10.0 10.1 10.7 11.0 12.0+PTX",
    "All": "Ampere Ada Hopper Blackwell Rubin",
}
VISIBLE = ("native", "Auto")
# 8.6(8.0) is code for 8.6 that uses only 8.0's features.
NUMBER = re.compile(r"(\d+)\.(\d)[af]?(?:\(\d+\.\d\))?")


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\s;,]+", text)


def capabilities_in(text: str) -> Iterator[tuple[int, bool]]:
    """Each as 10 * major + minor, with whether its PTX is wanted too."""
    for entry in words_of(text):
        name = entry.removesuffix("+PTX")
        if name in NAMES:
            yield from ((number, ptx or name != entry) for number, ptx in capabilities_in(NAMES[name]))
        elif match := NUMBER.fullmatch(name):
            yield int(match[1] + match[2]), name != entry
        else:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; entries look like 8.0, 9.0+PTX, Hopper or native."
            )


def parse_architectures(text: str, known: Collection[int] | None = None) -> list[str]:
    """Leaves out, with a note, what is older than sm_80 or not among those `known` to nvcc."""
    targets, reasons = [], {}
    for capability, ptx in capabilities_in(text):
        if capability < OLDEST_CAPABILITY:
            reasons[capability] = "turbofan needs a GPU of sm_80 or later"
        elif known is not None and capability not in known:
            reasons[capability] = "this nvcc cannot compile for it"
        else:
            targets.append("sm_90a" if capability == 90 else f"sm_{capability}")
            targets += [f"compute_{capability}"] if ptx else []
    notes = [f"leaving out sm_{capability}, since {reason}" for capability, reason in reasons.items()]
    if not targets:
        raise BuildError(
            f"Nothing in {text!r} can be built: {'; '.join(notes)}. Name other GPUs in TORCH_CUDA_ARCH_LIST "
            f"or another toolkit in CUDA_HOME, {CPU_ONLY_HINT}"
        )
    for note in notes:
        print(f"turbofan: {note}")
    return list(dict.fromkeys(targets))


def known_capabilities(nvcc: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\bsm_(\d+)", run([str(nvcc), "--list-gpu-code"]))]


def visible_gpus(known: Collection[int] = ()) -> str:
    """Written as in TORCH_CUDA_ARCH_LIST. One that is newer than nvcc gets the nearest older one's PTX."""
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    entries = []
    for capability, _ in capabilities_in(" ".join(re.findall(r"^\d+\.\d$", listing, re.MULTILINE))):
        nearest = max((number for number in known if number <= capability), default=capability)
        entries.append(f"{nearest // 10}.{nearest % 10}{'' if nearest == capability else '+PTX'}")
    return " ".join(entries)


def named_gpus(known: Collection[int] = ()) -> str:
    """TORCH_CUDA_ARCH_LIST, with the visible GPUs in place of the words that stand for them."""
    words = words_of(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return " ".join(visible_gpus(known) if word in VISIBLE else word for word in words).strip()
