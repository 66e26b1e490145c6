"""Incremental, parallel compilation. Standard library only, since setup.py uses it too."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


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
        """Holds the command, and exists only if that ran to its end."""
        return self.output.with_suffix(".command")

    @property
    def _command(self) -> list[str]:
        files = ["-c", str(self.source), "-o", str(self.output)]
        return [*self.compiler, "-MMD", "-MF", str(self._headers), *files]

    def is_current(self) -> bool:
        try:
            if self._stamp.read_text() != shlex.join(self._command):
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
        self._stamp.write_text(shlex.join(self._command))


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


def compile_stale(units: Sequence[Unit]) -> list[Unit]:
    """Compiles the units whose source, headers or flags changed, MAX_JOBS at once, and returns them."""
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not jobs.isdecimal() or int(jobs) == 0:
        raise BuildError(f"MAX_JOBS is {jobs!r}; it must be a positive whole number.")
    stale = [unit for unit in units if not unit.is_current()]
    with ThreadPoolExecutor(int(jobs)) as pool:
        list(pool.map(Unit.compile, stale))
    return stale


def link(linker: Sequence[str], units: Sequence[Unit], libraries: Sequence[str], target: Path) -> None:
    """Links a shared library. Readers see the old file or the whole new one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        run([*linker, "-shared", *(str(unit.output) for unit in units), *libraries, "-o", str(partial)])
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
