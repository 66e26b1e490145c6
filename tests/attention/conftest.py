import pytest

# Their GPU cases run a second time, with the portable kernels in place of "auto".
ON_BOTH_KERNELS = {
    "test_attention",
    "test_bias",
    "test_cancellation",
    "test_determinism",
    "test_dropout",
    "test_layouts",
    "test_lengths",
    "test_mask",
    "test_options",
    "test_short_packs",
    "test_sizes",
}


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.stem in ON_BOTH_KERNELS and "backend" not in metafunc.fixturenames:
        metafunc.parametrize("default_backend", ["auto", "portable"], indirect=True)


@pytest.fixture(autouse=True)
def default_backend(request, monkeypatch):
    """pytest would drop a fixture that was only named in pytest_generate_tests."""
    backend = getattr(request, "param", "auto")
    if backend != "auto":
        monkeypatch.setenv("TURBOFAN_BACKEND", backend)


def is_portable_without_a_gpu(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    backends = parameters.get("backend"), parameters.get("default_backend")
    return "portable" in backends and not item.get_closest_marker("gpu")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not is_portable_without_a_gpu(item)]
