"""Calls keep the thread's CUDA context, and are right on the few SMs of a green one.

They run in other processes, where a kernel that hangs ends in a time-out.
"""

import contextlib
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import turbofan
from tests.attention import cases as attention_cases
from tests.attention.cases import BF16, TUNED_DIMS, Maker
from tests.collective.cases import each_kind
from tests.norm import reference as norm_reference
from tests.norm import test_norm
from tests.promises.calls import Promise, run, waves
from tests.promises.table import TABLE
from tests.rows import test_kernels as test_row_kernels
from tests.softmax import test_softmax
from tests.support.ranks import Ranks
from tests.support.watcher import Watcher

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.gpu,
    pytest.mark.skipif(bool(torch.version.hip), reason="needs CUDA"),
]

# From cuda.h.
RESOURCE_SM, IGNORE_SM_COSCHEDULING, DEFAULT_STREAM, NON_BLOCKING = 1, 1, 1, 1
Resource = ctypes.c_uint64 * 64  # more than a CUdevResource


def driver(name, *arguments):
    error = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert error == 0, f"{name} failed with {error}"


def made_by(name, *arguments):
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


def current_context():
    return made_by("cuCtxGetCurrent").value


@functools.cache
def green_context(sms, flags=0):
    """As a CUcontext, and a stream of it. Unlike torch's, it can take SMs from all over the chip."""
    torch.zeros(1, device="cuda")
    whole, share = Resource(), Resource()
    driver("cuDeviceGetDevResource", 0, whole, RESOURCE_SM)
    driver("cuDevSmResourceSplitByCount", share, ctypes.byref(ctypes.c_uint(1)), whole, None, flags, sms)
    green = made_by("cuGreenCtxCreate", made_by("cuDevResourceGenerateDesc", share, 1), 0, DEFAULT_STREAM)
    stream = made_by("cuGreenCtxStreamCreate", green, NON_BLOCKING, 0)
    return made_by("cuCtxFromGreenCtx", green), torch.cuda.ExternalStream(stream.value)


@contextlib.contextmanager
def current(sms):
    """Backward passes stay on this thread, since autograd's own would not have the context."""
    context, _ = green_context(sms)
    torch.cuda.synchronize()
    driver("cuCtxPushCurrent_v2", context)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
        torch.cuda.synchronize()
    finally:
        popped = made_by("cuCtxPopCurrent_v2")
    assert popped.value == context.value


@contextlib.contextmanager
def on_its_stream(sms, flags=0):
    _, stream = green_context(sms, flags)
    torch.cuda.synchronize()
    primary = current_context()
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()
    assert current_context() == primary


WAYS = {
    "current": lambda: current(32),
    "stream": lambda: on_its_stream(8),
    "scattered": lambda: on_its_stream(6, IGNORE_SM_COSCHEDULING),
}
ON_CUBLAS = ("fp8_linear", "mxfp4_linear", "linear_cross_entropy")


def attention_whose_blocks_wait(make):
    """The dQ warp, clusters and ordered dq, with many more tiles than SMs. The last call splits its keys."""
    for d, dv in TUNED_DIMS:
        attention_cases.check(make.dense(1, 130, 1100, 24, 24, d, dv))
        for backend in ("native", "portable"):
            attention_cases.check(
                make.dense(2, 700, 700, 8, 2, d, dv, "causal+deterministic", backend=backend)
            )
        attention_cases.check(make.packed([300, 0, 900], [500, 9, 900], 8, 4, d, dv, "deterministic"))
        attention_cases.check(make.dense(1, 1, 5000, 4, 1, d, dv))


def rows_over_clusters(make):
    for shape in [*test_row_kernels.SHAPES, (3, 65536), (70, 131072)]:
        for kind in test_norm.KINDS:
            test_norm.check(kind, *test_norm.make(kind, make.device, shape))
        test_softmax.check(make.normal(*shape))


def check_inside(way, family):
    with WAYS[way]():
        family(Maker("cuda", BF16))


@pytest.fixture(scope="module")
def process():
    with contextlib.closing(Ranks(1, "cuda")) as ranks:
        yield ranks


def first_call():
    from torch.cuda.green_contexts import GreenContext

    x, weight = torch.randn(64, 128, device="cuda"), torch.ones(128, device="cuda")
    green = GreenContext.create(num_sms=32, device_id=0)
    green.set_context()
    before = current_context()
    y = turbofan.rmsnorm(x, weight)
    assert current_context() == before
    torch.cuda.synchronize()
    green.pop_context()
    torch.testing.assert_close(y, norm_reference.rmsnorm(x, weight))


def test_the_first_call_of_a_process_keeps_torchs_green_context():
    with contextlib.closing(Ranks(1, "cuda")) as fresh:
        fresh.run(first_call)


def every_operator(way):
    """cuBLAS fails to launch some products on scattered SMs, and raises. So the references run outside."""
    for op in TABLE:
        if Promise.ACCURACY not in op.exempt and op.ranks <= 2:
            torch.manual_seed(0)
            given = op.arguments(Maker("cuda", BF16), 2, 35)
            try:
                with WAYS[way](), Watcher():
                    found = run(op, given)
            except RuntimeError as error:
                if not (way == "scattered" and op.name in ON_CUBLAS and "CUBLAS_STATUS" in str(error)):
                    raise
            else:
                op.judge(given, found, waves)


@pytest.mark.parametrize("way", WAYS)
def test_every_operator(process, way):
    process.run(every_operator, way)


@pytest.mark.parametrize("family", [attention_whose_blocks_wait, rows_over_clusters])
@pytest.mark.parametrize("way", WAYS)
def test_results_and_gradients(process, way, family):
    process.run(check_inside, way, family)


def replay_on_a_green_stream():
    problem = Maker("cuda", BF16).dense(1, 130, 1100, 24, 24, 128)
    with on_its_stream(8):
        attention_cases.run(problem)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = attention_cases.run(problem)
        graph.replay()
    attention_cases.expected_of(problem).assert_met_by(results)


def test_a_graph_is_captured_on_a_green_stream(process):
    process.run(replay_on_a_green_stream)


def backward_in_a_green_context():
    context, _ = green_context(32)
    x, weight = torch.randn(300, 512, device="cuda", requires_grad=True), torch.randn(512, device="cuda")
    y, dy, popped = turbofan.rmsnorm(x, weight), torch.randn_like(x), []

    def push(*_):
        torch.cuda.synchronize()
        driver("cuCtxPushCurrent_v2", context)

    def pop(*_):
        torch.cuda.synchronize()
        popped.append(made_by("cuCtxPopCurrent_v2").value)

    y.grad_fn.register_prehook(push)
    y.grad_fn.register_hook(pop)
    gradient = torch.autograd.grad(y, x, dy)
    assert popped == [context.value]
    torch.testing.assert_close(gradient, torch.autograd.grad(norm_reference.rmsnorm(x, weight), x, dy))


def test_autograds_thread_keeps_its_context(process):
    process.run(backward_in_a_green_context)


def call_from_a_new_thread():
    q = Maker("cuda", BF16).normal(2, 200, 4, 64)
    expected = turbofan.flash_attn_func(q, q, q)
    turbofan.flash_attn_func(q, q, q)  # leaves memory with torch, which then has no need of a context

    def call():
        assert current_context() is None
        return turbofan.flash_attn_func(q, q, q)

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call).result(), expected)


def test_a_thread_without_a_context_gets_one(process):
    process.run(call_from_a_new_thread)


def collectives_on_few_sms(cases):
    group = dist.group.WORLD
    with turbofan.enable_peer_memory(group, 1 << 23, timeout=120), on_its_stream(8 + 8 * group.rank()):
        return [case.run(group, group.rank(), 2, "cuda") for case in cases]


def test_collectives_with_more_blocks_than_the_sms_hold(ranks):
    cases = each_kind(1100)
    by_rank = ranks(2, "cuda").run(collectives_on_few_sms, cases)
    for case, *results in zip(cases, *by_rank, strict=True):
        case.check(results)
