"""What one rank of a ring computes and sends, and when. Its group only records the exchanges."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group

import turbofan
from tests.attention import cases as attention_cases
from tests.attention.cases import differing, on_gpu
from tests.support.watcher import Watcher
from tests.usp.cases import attend

RANKS, ROWS, DIM = 8, 256, 8


class Recorder(dist.ProcessGroup):
    group_name = "recorder"

    def __init__(self, rank):
        super().__init__(rank, RANKS)
        self.events, self.sent, self.received = [], [0] * RANKS, [0] * RANKS

    def alltoall_base(self, output, _, output_counts, input_counts, options):
        events = self.events

        class Work(dist.Work):
            def wait(self, timeout=None):
                events.append("wait")
                return True

        events.append("start")
        output.zero_()
        for rank in range(RANKS):
            self.sent[rank] += input_counts[rank] // DIM
            self.received[rank] += output_counts[rank] // DIM
        return Work()


class BlockWatcher(Watcher):
    """The unfused back end takes one softmax over each block's scores, in each pass."""

    def __init__(self, events):
        super().__init__()
        self.events, self.blocks = events, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_softmax" in func.name():
            self.events.append("block")
            self.blocks.append(args[0].shape[-2:].numel())
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextlib.contextmanager
def recorder(rank):
    group = Recorder(rank)
    _register_process_group(group.group_name, group)
    try:
        yield group
    finally:
        _unregister_process_group(group.group_name)


def one_rank(rank, backward=False, **options):
    """Its group, and the number of scores in each of its blocks."""
    q = torch.zeros(1, ROWS, 1, DIM, requires_grad=True)
    with recorder(rank) as group, BlockWatcher(group.events) as watcher:
        out = turbofan.flash_attn_usp_func(q, q, q, ring_group=group, backend="unfused", **options)
        if backward:
            group.events.clear()
            out.sum().backward()
    return group, watcher.blocks


@pytest.mark.parametrize("rank", range(RANKS))
def test_zigzag_gives_every_rank_the_same_causal_work(rank):
    """The first block is a rank's own, of which the kernel skips the hidden half."""
    _, blocks = one_rank(rank, causal=True, layout="zigzag")
    assert blocks == [ROWS * ROWS] + [ROWS * ROWS // 2] * (RANKS - 1)


def test_contiguous_causal_ranks_skip_the_future():
    assert [len(one_rank(rank, causal=True)[1]) for rank in range(RANKS)] == list(range(1, RANKS + 1))


def test_a_causal_pack_skips_blocks_if_both_sides_have_the_same_offsets():
    q, offsets = torch.zeros(16, 1, DIM), torch.tensor([0, 48, 128], dtype=torch.int32)
    for key_offsets, blocks in ((offsets, 2 * RANKS + 1), (offsets.clone(), 4 * RANKS)):
        with recorder(3) as group, BlockWatcher(group.events) as watcher:
            options = {"causal": True, "ring_group": group, "layout": "zigzag", "backend": "unfused"}
            turbofan.flash_attn_varlen_usp_func(q, q, q, offsets, key_offsets, 80, 80, **options)
        assert len(watcher.blocks) == blocks
        assert sum(group.sent) == 2 * (RANKS - 1) * len(q)


def test_the_next_keys_travel_during_each_block():
    group, _ = one_rank(3, causal=True, layout="zigzag")
    step = ["start", "start", "block", "wait", "wait"]
    assert group.events == step * (RANKS - 1) + ["block"]


def test_gradients_travel_during_the_next_block():
    group, _ = one_rank(3, backward=True, causal=True, layout="zigzag")
    under_way = itertools.accumulate({"start": 1, "wait": -1, "block": 0}[event] for event in group.events)
    during_blocks = [count for count, event in zip(under_way, group.events, strict=True) if event == "block"]
    assert during_blocks == [2, 2] + [4] * (RANKS - 3) + [2]
    assert group.events.count("start") == group.events.count("wait")


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, (RANKS - 1) * ROWS),
        ({"causal": True}, (RANKS - 1) * ROWS / 2),
        ({"causal": True, "layout": "zigzag"}, (RANKS - 1) * ROWS * 3 / 4),
        ({"window_size": (64, 0)}, 64 * (RANKS - 1) / RANKS),
    ],
    ids=str,
)
def test_only_the_keys_that_are_seen_travel(options, rows):
    """`rows` is what a rank sends on average, of k and again of v. The backward adds twice that."""
    groups = [one_rank(rank, backward=True, **options)[0] for rank in range(RANKS)]
    sent, received = (
        torch.tensor([getattr(group, name) for group in groups]) for name in ("sent", "received")
    )
    assert torch.equal(sent, received.T)
    assert sent.sum() == RANKS * 2 * 3 * rows


@on_gpu
def test_a_graph_replays_on_new_values_and_offsets(make):
    """A capture would refuse a host sync, or a launch on another stream."""
    words = "causal+alibi+sink+dropout+deterministic"
    problem = make.packed([400, 400], [400, 400], 4, 2, 64, None, words)
    with recorder(3) as group:
        problem |= {"ring_group": group, "layout": "zigzag"}
        attention_cases.run(problem, attend)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = attention_cases.run(problem, attend)
        problem["q"].normal_()
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            problem[name].copy_(make.ints([0, 1600, RANKS * 800]))
        graph.replay()
        assert not differing(captured, attention_cases.run(problem, attend))
