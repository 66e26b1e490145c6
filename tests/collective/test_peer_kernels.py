"""The kernels over peer memory, with ranks as streams of one process or on the emulator."""

import ctypes
import functools
import os
import random

import pytest
import torch
from torch.utils._pytree import tree_map

from tests.collective.cases import (
    BF16,
    FP16,
    FP32,
    KINDS,
    SAME,
    Gather,
    Reduce,
    deal,
    each_kind,
    every_option,
    misaligned,
)
from tests.collective.peer_team import STREAMS_ENVIRONMENT, Team, gpu_sms
from tests.support.gpus import GPUS, as_if_on
from tests.support.ranks import Ranks

pytestmark = pytest.mark.ranks

MAX_BYTES = 1 << 21


@pytest.fixture(scope="module")
def gpu_process():
    """A kernel that traps ends its process's use of the GPU."""
    process = Ranks(1, "cuda", STREAMS_ENVIRONMENT)
    yield process
    process.close()


@pytest.fixture
def on_device(device, gpu_process):
    if device == "cuda":
        return lambda function, *args: gpu_process.run(function, device, *args)
    if "TURBOFAN_EMULATOR_LIBRARY" not in os.environ:
        pytest.skip("needs the emulator")
    return lambda function, *args: function(device, *args)


def call_of(case, size, device, arrange=lambda t: t, seed=0, **options):
    inputs = tree_map(arrange, case.tensors_by_rank(case.inputs, size, device, seed))
    return lambda group: case.call(group, **inputs[group.rank], **options)


def check_cases(device, size, cases, max_bytes=MAX_BYTES, sms=None, fp8=torch.float8_e4m3fn):
    with Team(size, device, max_bytes, sms=sms) as team:
        for first in range(0, len(cases), 8):
            batch = cases[first : first + 8]
            calls = [call_of(case, size, device, block_quant_fp8=q) for case in batch for q in (False, True)]
            results = team.run(calls)
            for case, plain, quantized in zip(batch, results[::2], results[1::2], strict=True):
                case.check(plain, with_gradients=False)
                for pair in zip(plain, quantized, strict=True):
                    case.check_quantized(*pair, fp8)


@pytest.mark.parametrize(("size", "tokens"), [(2, 19), (3, 2), pytest.param(8, 75, marks=pytest.mark.large)])
def test_every_option(on_device, size, tokens):
    on_device(check_cases, size, every_option(tokens))


def check_fnuz(device):
    with as_if_on(GPUS["MI300"]):
        check_cases(device, 2, each_kind(5), fp8=torch.float8_e4m3fnuz)


def test_the_fp8_of_gfx942(on_device):
    on_device(check_fnuz)


def test_more_blocks_than_the_emulator_runs_at_once(on_device):
    on_device(check_cases, 2, each_kind(41), MAX_BYTES, 4)


@pytest.mark.parametrize("size", [2, 5])
def test_two_shots_in_a_buffer_that_is_just_large_enough(on_device, size):
    """One shot would need room for every rank's x."""
    tokens = 36 // size + 2
    cases = [Reduce(kind, tokens, 16384, FP32, FP32, extra=True) for kind in KINDS]
    cases += [Reduce(kind, 2 * tokens, 16384, BF16, FP32, extra=True) for kind in KINDS[:2]]
    on_device(check_cases, size, [*cases, Gather(tokens, (8192, 8184, 8), FP32)], tokens * 16384 * 4)


@pytest.mark.large
def test_the_most_ranks(on_device):
    on_device(check_cases, 16, each_kind(17))


def check_misaligned(device):
    with Team(2, device, MAX_BYTES) as team:
        for case in each_kind(5):
            case.check(team.run([call_of(case, 2, device, misaligned)])[0], with_gradients=False)


def test_misaligned_operands(on_device):
    on_device(check_misaligned)


def random_case(choose, most_bytes, most_narrow_rows):
    dtype = choose.choice([BF16, BF16, FP16, FP32])
    width = choose.choice([w for w in (24, 264, 2112, 4096, 7168, 16384) if 4 * w <= most_bytes])
    most = most_bytes // (width * dtype.itemsize)
    most = min(most, most_narrow_rows) if width < 2112 else most
    tokens = choose.choice([choose.randint(0, min(most, 20)), choose.randint(0, most), most])
    if choose.random() < 0.2:
        return Gather(tokens, (width // 16 * 8, 8, width - width // 16 * 8 - 8), dtype)
    residual_dtype = choose.choice([dtype, FP32])
    return Reduce(choose.choice(KINDS), tokens, width, dtype, residual_dtype, extra=choose.random() < 0.3)


def cut_inputs(case, size, pools, choose):
    """Views of random memory, which differ from call to call so that a stale row shows."""
    inputs = {}
    for name, (_, shape, dtype) in case.inputs.items():
        shape = torch.Size((size, *shape) if name == "x" else shape)
        inputs[name] = pools[dtype][8 * choose.randrange(4096) :][: shape.numel()].view(shape)
    return inputs


def count_wrong(case, whole, by_rank):
    """On the device. Sums are exact, and norms within rounding."""
    if isinstance(case, Reduce):
        reduced = functools.reduce(torch.add, whole["x"].float()).to(case.dtype)
        expected = case.definition(**whole | {"x": [reduced]})
    else:
        expected = case.definition(**whole)
    wrong = 0
    for name, (layout, _, dtype) in case.results.items():
        parts = [results[name] for results in by_rank]
        actual = torch.stack(parts) if layout == SAME else torch.cat(parts)[None]
        tolerance = 0 if name == "residual" else (16 if dtype == FP32 else 2) * torch.finfo(dtype).eps
        is_close = torch.isclose(actual[0], expected[name], tolerance, tolerance * 1e-3)
        wrong += (~is_close).sum() + (actual != actual[0]).sum()
    return wrong


def stress(device, size, count, most_bytes, sms, most_narrow_rows, sleeps=True):
    choose, batch = random.Random(size), 50
    pools = {
        dtype: torch.randn(max(size, 2) * most_bytes // 2 + 65536, device=device).to(dtype)
        for dtype in (BF16, FP16, FP32)
    }

    def call(case, whole, delays, group):
        if device == "cuda" and sleeps and delays[group.rank]:
            torch.cuda._sleep(delays[group.rank])
        own = {name: deal(t, case.inputs[name][0], group.rank, size) for name, t in whole.items()}
        return case.call(group, **own)

    with Team(size, device, most_bytes, sms=sms) as team:
        if device == "cuda":  # loads every kernel
            team.run([call_of(case, size, device) for case in every_option(1)])
        for first in range(0, count, batch):
            cases = [random_case(choose, most_bytes, most_narrow_rows) for _ in range(batch)]
            inputs = [cut_inputs(case, size, pools, choose) for case in cases]
            # The first delay lets the host get ahead, so that calls run back to back.
            delays = [[size * 8_000_000] * size]
            delays += [[choose.choice([0] * 9 + [100_000]) for _ in range(size)] for _ in cases[1:]]
            results = team.run(
                [functools.partial(call, *args) for args in zip(cases, inputs, delays, strict=True)]
            )
            wrong = torch.stack([count_wrong(*args) for args in zip(cases, inputs, results, strict=True)])
            assert not wrong.any(), (
                f"from call {first}: {[(c, n) for c, n in zip(cases, wrong.tolist(), strict=True) if n]}"
            )
            del results


def stress_with_room(device, size):
    """A busy SM may have no room for a block of another kernel or shape, and a rank that cannot start
    keeps the others waiting. So all ranks together have fewer blocks than the GPU has SMs."""
    if device == "cpu":
        return stress(device, size, 50, 1 << 15, 1, 32)
    blocks = gpu_sms() * 3 // 4 // size  # rows of 2112 or more get at most 6 for each SM
    return stress(device, size, 10_000, MAX_BYTES, max(blocks // 6, 1), blocks)


@pytest.mark.parametrize("size", [2, 4, pytest.param(8, marks=pytest.mark.large)])
def test_many_calls_of_changing_size(on_device, device, size):
    on_device(stress_with_room, size)


@pytest.mark.gpu
def test_many_calls_whose_blocks_fill_the_gpu(gpu_process):
    """No rank sleeps: one rank's waiting blocks can leave no room for another's sleeping kernel."""
    gpu_process.run(stress, "cuda", 2, 1000, MAX_BYTES, None, 2048, False)


def replay_graphs(device, size):
    """An odd number of shots, so that replays differ in which inbox each call gets."""
    cases = [*each_kind(9), Reduce("all", 250, 4096), Reduce("all", 1)]
    inputs = [case.tensors_by_rank(case.inputs, size, device, seed=1) for case in cases]
    calls = [
        lambda group, case=case, by_rank=by_rank: case.call(group, **by_rank[group.rank])
        for case, by_rank in zip(cases, inputs, strict=True)
    ]
    with Team(size, device, MAX_BYTES) as team:
        graphs, captured = [torch.cuda.CUDAGraph() for _ in range(size)], []
        for graph, group, stream in zip(graphs, team.groups, team.streams, strict=True):
            with torch.cuda.graph(graph, stream=stream):
                captured.append([call(group) for call in calls])
        for seed in (2, 0):
            fresh = [case.tensors_by_rank(case.inputs, size, device, seed) for case in cases]
            tree_map(torch.Tensor.copy_, inputs, fresh)
            team.run([lambda group: graphs[group.rank].replay()] * (1 + seed))
            eager = team.run(calls * 2)[: len(calls)]
            torch.testing.assert_close(list(zip(*captured, strict=True)), eager, rtol=0, atol=0)
        for case, *by_rank in zip(cases, *captured, strict=True):
            case.check(by_rank, with_gradients=False)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 8])
def test_graph_replays_between_eager_calls(gpu_process, size):
    gpu_process.run(replay_graphs, "cuda", size)


def misbehave(device, fault):
    cases = [Reduce("all", 6), Reduce("all", 6), Reduce("all", 7)]
    calls = [call_of(case, 3, device) for case in cases]
    if fault == "absent":
        calls[2] = lambda group: None
    team = Team(3, device, MAX_BYTES, timeout=2.0)
    with pytest.raises(RuntimeError, match="CUDA"):
        team.run([lambda group: calls[group.rank](group)])
    ctypes.CDLL(None).fflush(None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("absent", "of 3 timed out waiting for rank 2"),
        ("different", "are in fused collectives of different kinds, shapes or dtypes"),
    ],
)
def test_a_fault_is_named_in_place_of_a_hang(capfd, fault, report):
    process = Ranks(1, "cuda", STREAMS_ENVIRONMENT)
    try:
        process.run(misbehave, "cuda", fault, timeout=60)
    finally:
        process.close()
    assert report in capfd.readouterr().out
