"""Runs pytest with 16-bit attention, the quantisers and peer memory served by the GPU kernels, emulated.

Other arguments go to pytest, which runs the tests that take a `device` and are not marked `large`, and with
--cases=N at most N cases of each. The package must have been built, with or without GPU code.
TURBOFAN_EMULATOR_SMS (3) sets how many blocks run at once, and TURBOFAN_EMULATOR_SEED (0)
the order in which warps run and copies end. A test repeats exactly under the same two.
"""

import argparse
import os
import sys
import types
from pathlib import Path

# The build needs turbofan._compile, but not the package's __init__, which loads torch.
sys.modules["turbofan"] = types.ModuleType("turbofan")
sys.modules["turbofan"].__path__ = [str(Path(__file__).resolve().parents[2] / "python" / "turbofan")]

from turbofan._compile import BuildError  # noqa: E402

from .build import build, sanitizer_libraries  # noqa: E402

# These keep freed tensors' pages, which are otherwise faulted in and zeroed again for each new one.
MALLOC_OPTIONS = f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={1 << 30}"
ASAN_OPTIONS = (
    "detect_leaks=0:detect_stack_use_after_return=0:redzone=512:"
    "quarantine_size_mb=16:malloc_context_size=0:intercept_tls_get_addr=0"
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.emulator", description=__doc__, allow_abbrev=False)
    parser.add_argument("--asan", action="store_true", help="find accesses outside tensors and arrays")
    parser.add_argument(
        "--amd", action="store_true", help="the kernels as HIP, with norms and softmax, under ASan and UBSan"
    )
    options, pytest_arguments = parser.parse_known_args()
    try:
        environment = {**os.environ, "TURBOFAN_EMULATOR_LIBRARY": str(build(options.asan, options.amd))}
    except BuildError as error:
        sys.exit(str(error))
    environment.setdefault("GLIBC_TUNABLES", MALLOC_OPTIONS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.emulator.plugin"]
    if options.asan or options.amd:
        environment["LD_PRELOAD"] = " ".join(sanitizer_libraries())
        environment.setdefault("ASAN_OPTIONS", ASAN_OPTIONS)
        command.append("--capture=sys")  # or the report would be lost with the process
    os.execve(sys.executable, [*command, *pytest_arguments], environment)


if __name__ == "__main__":
    main()
