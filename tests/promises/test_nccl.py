"""What only a GPU's own collectives show: graphs, streams, and buffers that NCCL inspects."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests.attention.cases import Maker
from tests.promises.calls import assert_same, run, tensors_of, with_tensors
from tests.promises.promise import ROWS, peer_memory
from tests.support.ranks import Ranks, collectives_of

pytestmark = [pytest.mark.ranks, pytest.mark.gpu]

SIZES = 3, 203
COMMUNICATING = [row for row, op in ROWS.items() if op.ranks > 1]
# Without peer memory, the fused collectives are NCCL's with a norm after it.
every_route = pytest.mark.parametrize(
    ("row", "fused"),
    [(row, False) for row in COMMUNICATING]
    + [(r, True) for r in COMMUNICATING if "group" in ROWS[r].parameters],
)


def on_a_rank(check, row, fused):
    op, make = ROWS[row], Maker("cuda", torch.bfloat16)
    with peer_memory(op, make) if fused else contextlib.nullcontext():
        return check(op, make)


def overwrite(targets, sources):
    for name, t in tensors_of(targets).items():
        t.copy_(sources[name])


def replays(op, make):
    given = op.arguments(make, *SIZES)
    run(op, given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(op, given)
    for _ in range(3):
        overwrite(given, op.arguments(make, *SIZES))
        graph.replay()
        assert_same(captured, run(op, given))


@every_route
def test_a_graph_of_both_passes_replays_on_new_values(ranks, row, fused):
    ranks(ROWS[row].ranks, "cuda").run(on_a_rank, replays, row, fused)


def keeps_its_stream(op, make):
    """The inputs come late, and at different times on each rank, so an exchange that did not wait shows."""
    fresh = op.arguments(make, *SIZES)
    expected = run(op, fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for turn in range(4):
            given = with_tensors(torch.zeros_like, fresh)
            torch.cuda.set_sync_debug_mode("error")
            try:
                torch.cuda._sleep(10**7 if turn == dist.get_rank() else 10**6)
                overwrite(given, fresh)
                actual = run(op, given)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert_same(actual, expected)


@every_route
def test_a_side_stream_and_no_host_sync(ranks, row, fused):
    ranks(ROWS[row].ranks, "cuda").run(on_a_rank, keeps_its_stream, row, fused)


def results_in_spoilt_memory(op, make):
    """torch.empty gives NaNs. The tokens do not divide evenly among the ranks."""
    torch.use_deterministic_algorithms(True)
    before = collectives_of(dist.group.WORLD)
    found = run(op, op.arguments(make, *SIZES))
    assert "group" not in op.parameters or collectives_of(dist.group.WORLD) > before
    assert not any(t.float().isnan().any() for t in found.values())
    return found


def results_of_pairs():
    return [on_a_rank(results_in_spoilt_memory, row, False) for row in COMMUNICATING if ROWS[row].ranks == 2]


def test_nccls_nan_check_finds_nothing_and_gloo_gives_the_same():
    results = []
    for backend in ("nccl", "gloo"):
        with contextlib.closing(Ranks(2, "cuda", {"TORCH_NCCL_NAN_CHECK": "1"}, backend)) as pair:
            results.append(pair.run(results_of_pairs))
    torch.testing.assert_close(*results)
