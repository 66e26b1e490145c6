"""Incremental, parallel compilation. Standard library only, since setup.py uses it too."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import struct
import subprocess
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# A linked library ends in a seal, which the loader ignores: this mark and the CRC-32 of all before it.
SEAL = struct.Struct("<8sI")
SEAL_MARK = b"turbofan"


class BuildError(RuntimeError):
    """Native code could not be built. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Unit:
    """One source file, the object made from it, and the compiler with its flags."""

    source: Path
    output: Path
    compiler: Sequence[str]

    @property
    def log(self) -> Path:
        """What the compiler printed."""
        return self.output.with_suffix(".log")

    @property
    def _headers(self) -> Path:
        return self.output.with_suffix(".d")

    @property
    def _stamp(self) -> Path:
        """Holds the record, and exists only if the command ran to its end."""
        return self.output.with_suffix(".command")

    @property
    def _command(self) -> list[str]:
        files = ["-c", str(self.source), "-o", str(self.output)]
        return [*self.compiler, "-MMD", "-MF", str(self._headers), *files]

    def _record(self) -> bytes:
        """The command, and checksums of what it wrote."""
        checksums = [str(zlib.crc32(path.read_bytes())) for path in (self.output, self._headers)]
        return os.fsencode(shlex.join([*self._command, *checksums]))

    def is_current(self) -> bool:
        try:
            if self._stamp.read_bytes() != self._record():
                return False
            rule = re.split(r":\s", self._headers.read_text().replace("\\\n", " "), maxsplit=1)[-1]
            inputs = [name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", rule)]
            built = self.output.stat().st_mtime_ns
            return all(os.stat(name).st_mtime_ns <= built for name in inputs)
        except OSError:
            return False

    def compile(self) -> None:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        self._stamp.unlink(missing_ok=True)
        self.log.write_text(run(self._command))
        self._stamp.write_bytes(self._record())


def find_compiler(variable: str, default: str) -> list[str]:
    """The command in the environment variable, or the default."""
    command = shlex.split(os.environ.get(variable, "")) or [default]
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"turbofan needs the compiler {command[0]!r}, which is not on PATH. Install one "
            f"(Debian and Ubuntu: apt-get install build-essential), or name it in {variable}."
        )
    return command


def run(command: Sequence[str]) -> str:
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode != 0:
        raise BuildError(f"This command failed:\n{shlex.join(command)}\n{result.stdout}")
    return result.stdout


def jobs() -> int:
    """How many compilers may run at once."""
    count = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not count.isdecimal() or int(count) == 0:
        raise BuildError(f"MAX_JOBS is {count!r}; it must be a positive whole number.")
    return int(count)


def compile_stale(units: Sequence[Unit]) -> list[Unit]:
    """Compiles the units whose source, headers, flags or object changed, and returns them."""
    stale = [unit for unit in units if not unit.is_current()]
    with ThreadPoolExecutor(jobs()) as pool:
        list(pool.map(Unit.compile, stale))
    return stale


def link(linker: Sequence[str], units: Sequence[Unit], libraries: Sequence[str], target: Path) -> None:
    """Links a shared library. Readers see the old file or the whole new one, even after a power cut."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        run([*linker, "-shared", *(str(unit.output) for unit in units), *libraries, "-o", str(partial)])
        with partial.open("r+b") as file:
            file.write(SEAL.pack(SEAL_MARK, zlib.crc32(file.read())))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def is_whole(library: Path) -> bool:
    """Whether `link`'s file is there and undamaged. Loading one that is cut short ends in SIGBUS."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    if len(data) < 64 or not data.startswith(b"\x7fELF"):
        return False
    mark, checksum = SEAL.unpack(data[-SEAL.size :])
    if mark == SEAL_MARK:
        return bool(zlib.crc32(memoryview(data)[: -SEAL.size]) == checksum)
    # strip drops the seal. The file then ends in ELF's table of sections, whose last entry is never zeros.
    table, entry_bytes, entries = struct.unpack_from("=Q10xHH", data, 0x28)
    end = table + entry_bytes * entries
    return end <= len(data) and any(data[end - entry_bytes : end])
