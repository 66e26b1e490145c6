"""Stands in for torch's CUDA graphs on the CPU, so that code which captures and replays needs no GPU.

A capture logs each operator with its tensors, refuses what would make a GPU's host wait, and is then undone,
since a real one runs nothing. A replay runs the operators alone, into the same tensors.
"""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from turbofan.megatron import _handles

WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "is_nonzero", "_unique2"}
_pools = defaultdict(list)
_running = []  # the graph that is captured or replayed


def _tensors(tree):
    return [
        leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf._is_zerotensor()
    ]


def _aliases(tree):
    """Which keep their memory, whatever becomes of the tensors."""
    return tree_map_only(torch.Tensor, lambda t: t.data, tree)


def _bytes_of(t):
    return torch.empty(0, dtype=torch.uint8).set_(t.untyped_storage())


def _to_its_end(op, args, kwargs, wait=torch.distributed.Work.wait):
    results = op(*args, **kwargs)
    if op.namespace == "c10d":
        wait(torch.distributed.Work.unbox(tree_leaves(results)[-1]))
    if op.namespace == "_c10d_functional":
        torch.ops._c10d_functional.wait_tensor(results)
    return results


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before, self.on_host, self.in_pool = [], {}, {}, {}, None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = {t.untyped_storage().data_ptr(): t for t in _tensors((args, kwargs))}
        handles = [one for one in _handles._handles.values() if one.number.data_ptr() in given]
        if op._opname == "lift_fresh":  # made from Python's numbers
            self.on_host |= given
        if op._opname in WAITING and not (handles or given.keys() <= self.on_host.keys()):
            raise RuntimeError(f"{op} waits for the GPU, which a capture does not allow")
        # Some of our operators write to tensors that their schemas do not show, or do not even name.
        for t in [*given.values(), *_tensors([getattr(one.weight(), "main_grad", None) for one in handles])]:
            if (place := t.untyped_storage().data_ptr()) not in self.made and place not in self.before:
                self.before[place] = _bytes_of(t), _bytes_of(t).clone()
        results = _to_its_end(op, args, kwargs)
        new = [t.untyped_storage().data_ptr() not in given for t in _tensors(results)]
        if not (op.is_view or op._opname in WAITING or torch.Tag.inplace_view in op.tags):
            targets = [t.data if is_new else None for t, is_new in zip(_tensors(results), new, strict=True)]
            self.made |= {t.untyped_storage().data_ptr(): t for t in targets if t is not None}
            self.calls.append((op, _aliases(args), _aliases(kwargs), targets))
        return results

    def replay(self):
        """Graphs that its pool took later may have their tensors where this one has its temporaries."""
        later = _pools[self.in_pool][_pools[self.in_pool].index(self) + 1 :]
        for t in (t for graph in later for t in graph.made.values()):
            _bytes_of(t).fill_(0xFF)
        with _as_on_a_stream(self), ThreadPoolExecutor(1) as elsewhere:  # where no autograd node is running
            elsewhere.submit(self._run).result()

    @torch.inference_mode()
    def _run(self):
        for op, args, kwargs, targets in self.calls:
            results = _to_its_end(op, args, kwargs)
            for target, result in zip(targets, _tensors(results), strict=True):
                if target is not None:
                    target.copy_(result)

    def pool(self):
        return self.in_pool

    def register_generator_state(self, generator):
        pass

    def reset(self):
        self.calls = None


@contextmanager
def _as_on_a_stream(graph):
    def tolist(t):
        raise RuntimeError("tolist() waits for the GPU, which a capture does not allow")

    _running.append(graph)
    try:
        # gloo's wait would copy a collective's first result again.
        with (
            mock.patch.multiple(torch.Tensor, is_cuda=True, tolist=tolist),
            mock.patch.object(torch.distributed.Work, "wait", return_value=True),
        ):
            yield
    finally:
        _running.pop()


@contextmanager
def _capture(graph, pool=None, **_):
    graph.in_pool = pool or object()
    _pools[graph.in_pool].append(graph)
    with torch.random.fork_rng(devices=[]), _as_on_a_stream(graph), graph:
        yield
    with torch.inference_mode():
        for memory, values in graph.before.values():
            memory.copy_(values)


class _Stream:
    """Or an event."""

    def __init__(self, *args, **kwargs):
        pass

    wait_stream = wait_event = record = synchronize = __init__


@contextmanager
def recorded_graphs():
    """Goes inside `allow_cpu()`."""
    stand_ins = dict.fromkeys(("Stream", "Event", "current_stream", "default_stream", "set_stream"), _Stream)
    stand_ins |= {"CUDAGraph": Graph, "graph": _capture, "graph_pool_handle": object}
    stand_ins |= {"stream": lambda _: nullcontext(), "is_current_stream_capturing": lambda: bool(_running)}
    stand_ins |= {"memory_stats": lambda *_: defaultdict(int), "device_count": lambda: 0}
    allocator = dict.fromkeys(("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool"), _Stream)
    with ExitStack() as undo:
        undo.callback(_pools.clear)
        undo.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
        undo.enter_context(mock.patch.multiple(torch._C, create=True, **allocator))
        undo.enter_context(mock.patch("turbofan.megatron._graphs.has_gpu", return_value=True))
        yield
