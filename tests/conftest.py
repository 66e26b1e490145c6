import atexit
import gc

import pytest
import torch

from tests.attention.cases import Maker
from tests.support.ranks import Ranks

pytest_plugins = ["tests.support.tiers"]


def pytest_collection_modifyitems(items):
    gc.freeze()  # modules and cases stay to the end
    atexit.register(gc.unfreeze)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    else:
        gc.set_threshold(700)  # Python's own, since garbage holds the GPU's memory


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16], ids=str)
def dtype(request):
    """For tests that do not list their own."""
    return request.param


@pytest.fixture
def make(device, dtype):
    return Maker(device, dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def whole_gpu_for_huge_tests(request):
    """An earlier test's tensors can outlive it in a cycle, and its cached blocks be of no use."""
    if request.node.get_closest_marker("huge") and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def nan_filled_memory():
    """torch.empty gives NaNs, so an element that is read or returned without being written shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def fresh_compiler():
    """Cached graphs would hide a change in a Meta or Autograd kernel."""
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def fp8_allclose(monkeypatch):
    """opcheck looks for changed inputs with allclose, which torch lacks for FP8."""
    allclose = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options)
    )


@pytest.fixture(scope="session")
def ranks():
    """`ranks(size, device)` gives the session's one group of that many processes."""
    groups = {}
    yield lambda size, device="cpu": groups.setdefault((size, device), Ranks(size, device))
    for group in groups.values():
        group.close()
