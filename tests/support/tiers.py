"""A pytest plugin that leaves out the slow tiers of tests, unless it is given --slow.

A test is in a tier by its marker, or by a fixture that it takes.
"""

import pytest

TIERS = {
    "emulated": "runs GPU kernels on the emulator",
    "sanitized": "builds the library under ASan and UBSan",
    "ranks": "runs on several processes",
    "compiled": "runs torch's compilers",
    "programs": "builds or runs whole programs: installs, examples and the manual's pages",
    "huge": "needs over 4 GB of GPU memory, so is best run alone",
}
TIERS_OF_FIXTURES = {"ranks": "ranks", "fresh_compiler": "compiled"}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help=f"add the slow tiers: {', '.join(TIERS)}")


def pytest_configure(config):
    markers = TIERS | {"slow": "is in any slow tier"}
    for name, meaning in markers.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_itemcollected(item):
    for fixture in TIERS_OF_FIXTURES.keys() & set(item.fixturenames):
        item.add_marker(TIERS_OF_FIXTURES[fixture])
    if any(marker.name in TIERS for marker in item.iter_markers()):
        item.add_marker("slow")
        if not item.config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="is in a slow tier, which --slow adds"))


def pytest_report_header(config):
    return None if config.getoption("slow") else f"skipping the slow tiers ({', '.join(TIERS)}); add --slow"
