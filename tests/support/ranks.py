"""Runs test cases on a group of processes that is started once and then serves many cases.

    def sums(device):  # at a module's top level, so that each rank can import it
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        return total.item()

    def test_sums(ranks, device):  # the fixture in conftest.py
        assert ranks(2, device).run(sums, device) == [2, 2]

The ranks talk over the loopback interface: CPU tensors through gloo, and GPU tensors through NCCL. They all
share device 0, which NCCL allows only if each seems to be on a host of its own.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib.metadata
import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# Under a torch with no jit.script, an older Megatron loads only through turbofan. This is the first module
# that both pytest and the ranks import.
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    if not hasattr(torch.jit, "script") and importlib.metadata.version("megatron-core") < "0.21":
        importlib.import_module("turbofan.megatron")

CASE_SECONDS = 240
GRACE_SECONDS = 3  # for the other ranks to report, once one has failed
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "LOCAL_RANK": "0",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
PRELOADED = ["tests", "pytest", "torch._inductor.compile_fx", "turbofan"]
PRELOADED_IF_IN_USE = ["turbofan.megatron", "megatron.core.models.gpt"]


def process_context():
    """A fork server imports the libraries once for all processes, but CUDA does not survive a fork."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload([*PRELOADED, *filter(sys.modules.__contains__, PRELOADED_IF_IN_USE)])
    return context


class Ranks:
    """`size` processes in one default group. A failure kills them, and the next case gets new ones."""

    def __init__(self, size, device="cpu", environment=None, backend=None):
        self.size = size
        self._backend = backend or ("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
        self._environment = ENVIRONMENT | (environment or {})
        if device == "cpu":
            self._environment["CUDA_VISIBLE_DEVICES"] = ""
        self._processes, self._pipes, self._folder = [], [], None

    def run(self, case, /, *args, timeout=CASE_SECONDS, **kwargs):
        """Calls `case(*args, **kwargs)` on every rank, seeded alike. Returns their results, on the CPU."""
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                _send(pipe, (case, args, kwargs, timeout))
            return self._collect(case.__name__, timeout)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None

    def _start(self):
        context = process_context()
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (
                theirs,
                f"{self._folder.name}/store",
                rank,
                self.size,
                self._backend,
                self._environment,
            )
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self, name, timeout):
        results, failures = [None] * self.size, []
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], failure = _receive(pipe, map_location="cpu")
                except (EOFError, ConnectionError):
                    self._processes[rank].join(GRACE_SECONDS)
                    failure = f"died with exit code {self._processes[rank].exitcode}"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        failures += [f"rank {rank}: did not finish" for rank in waiting.values()]
        if failures:
            raise AssertionError("\n".join([f"{name} failed on {self.size} ranks", *failures]))
        return results


@functools.cache
def subgroup(*members):
    """Within a case, this rank's group out of, say, `(0, 1), (2, 3)`. All ranks must ask."""
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in members])[0]


def collectives_of(group):
    """How many this rank has started on `group`, for tensors on any device."""
    backends = {group._get_backend(device) for device in group._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def _send(pipe, message):
    # A pipe's own pickler would pass tensors as shared memory.
    buffer = io.BytesIO()
    torch.save(message, buffer)
    pipe.send_bytes(buffer.getbuffer())


def _receive(pipe, map_location=None):
    return torch.load(io.BytesIO(pipe.recv_bytes()), map_location, weights_only=False)


def _serve(pipe, store, rank, size, backend, environment):
    os.environ.update(environment, NCCL_HOSTID=f"rank{rank}")
    gc.freeze()  # or a collection would copy the fork server's pages
    faulthandler.enable()
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=CASE_SECONDS),
    )
    while True:
        try:
            case, args, kwargs, timeout = _receive(pipe)
            faulthandler.dump_traceback_later(0.9 * timeout)  # shows where a rank that hangs is waiting
            torch.manual_seed(0)
            _send(pipe, (case(*args, **kwargs), None))
        except EOFError:
            return
        except BaseException:  # pytest's own failures are not Exceptions
            _send(pipe, (None, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()
