"""Builds and runs the C program in this folder, which throws random params at the C API."""

import os
import re
import subprocess
from pathlib import Path

from tools.build_library import c_compiler, c_flags, c_units, object_path
from turbofan._compile import Unit, compile_stale, run

SANITIZED = ["-Og", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
SOURCES = sorted(Path(__file__).resolve().parent.glob("*.c"))
TRIALS = [name for source in SOURCES for name in re.findall(r"^TRIAL\((\w+)\)", source.read_text(), re.M)]


def build(folder, name, libraries=()):
    """Without `libraries`, the CPU's is compiled into it, under the same sanitizers."""
    command = [*c_compiler(), *c_flags(None), *SANITIZED]
    units = [Unit(source, object_path(source, folder), command) for source in SOURCES]
    units += [] if libraries else c_units(None, folder, *SANITIZED)
    compile_stale(units)
    run(
        [
            *command,
            *(str(unit.output) for unit in units),
            *map(str, libraries),
            "-lm",
            "-ldl",
            "-rdynamic",
            "-o",
            str(folder / name),
        ]
    )
    return folder / name


def assert_holds(program, device, trial, count):
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    result = subprocess.run(
        [program, device, trial, "0", str(count)], env=environment, capture_output=True, text=True
    )
    last_line = result.stdout.rstrip().rpartition("\n")[2]
    assert (result.returncode, last_line) == (0, f"{count} passed"), f"{program} {last_line}\n{result.stderr}"
