"""The pytest plugin: puts the emulated library under the binding, and picks the tests that suit it."""

from __future__ import annotations

import ctypes
import os
import zlib
from collections import defaultdict
from collections.abc import Generator

import pytest

# The binding asks for libturbofan.so by its soname, and gets the first that was loaded: this one.
library = ctypes.CDLL(os.environ["TURBOFAN_EMULATOR_LIBRARY"])
# So do the processes that tests start as ranks.
os.environ["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {os.environ['TURBOFAN_EMULATOR_LIBRARY']}"
library.emulator_configure.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_uint64]
library.emulator_launches.restype = library.emulator_faults.restype = ctypes.c_int64
library.emulator_launch_table.restype = ctypes.c_char_p


def setting(name: str, default: int, least: int, most: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or not least <= int(text) <= most:
        raise pytest.UsageError(f"{name} is {text!r}; it must be a whole number from {least} to {most}.")
    return int(text)


# Each thread's stack and its guard are two mappings, of which Linux gives a process 65530.
SMS = setting("TURBOFAN_EMULATOR_SMS", 3, 1, 48)
SEED = setting("TURBOFAN_EMULATOR_SEED", 0, 0, 2**32 - 1)


def holds_on_a_gpu(item: pytest.Item) -> bool:
    """Tests that take `device` run on a GPU too. Their CPU case is the one to emulate."""
    left_out = any(item.get_closest_marker(name) for name in ("gpu", "large"))
    return "device" in getattr(item, "fixturenames", ()) and not left_out


def adds_no_kernel(item: pytest.Item) -> bool:
    """Attention in fp32 runs on the CPU here too, and compiled code makes the launches that eager does."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_attention = "make" in item.fixturenames and item.path.parent.name in ("attention", "usp")
    is_fp32_attention = is_attention and str(parameters.get("dtype")) == "torch.float32"
    return "fresh_compiler" in item.fixturenames or (is_fp32_attention and "fp8" not in item.nodeid)


def checksum(item: pytest.Item) -> int:
    return zlib.crc32(item.nodeid.encode())


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--cases", type=int, metavar="N", help="run at most N cases of each test, always the same"
    )
    parser.addoption(
        "--sm", type=int, choices=[80, 86, 90], default=90, help="below 90, the portable attention runs"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.option.slow = True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases_by_test = defaultdict(list)
    for item in sorted(filter(holds_on_a_gpu, items), key=checksum):
        cases_by_test[item.nodeid.partition("[")[0]].append(item)
    chosen = {item for cases in cases_by_test.values() for item in cases[: config.getoption("cases")]}
    chosen -= set(filter(adds_no_kernel, chosen))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.fixture(autouse=True)
def emulated_gpu(request: pytest.FixtureRequest) -> None:
    library.emulator_configure(SMS, request.config.getoption("sm"), SEED << 32 | checksum(request.node))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    faults = library.emulator_faults()
    yield
    assert library.emulator_faults() == faults, "an emulated kernel faulted, and the test hid the error"


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.OK and not library.emulator_launches():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    launches = library.emulator_launches()
    title = f"{launches} emulated launches ({SMS} SMs, seed {SEED})"
    terminalreporter.section(title if launches else "FAILED: no emulated kernel ran", red=not launches)
    lines = library.emulator_launch_table().decode().splitlines()
    terminalreporter.write_line("\n".join(sorted(lines, key=lambda line: line.split(maxsplit=1)[1])))
