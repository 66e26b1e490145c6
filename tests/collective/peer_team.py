"""Ranks with peer memory and no other way to communicate, so a call that succeeds has used the kernels.

On a GPU they are streams of this process. On the emulator they are forks of it, with shared memory.
"""

import io
import multiprocessing
import uuid

import torch
import torch.distributed as dist

import turbofan  # noqa: F401
from tests.collective.cases import Named

# With fewer, streams share a queue, in which one rank's kernel can wait behind another's.
STREAMS_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}


def gpu_sms():
    return torch.cuda.get_device_properties().multi_processor_count


class Team:
    def __init__(self, size, device, max_bytes, timeout=15.0, sms=None):
        self.size, self.device = size, device
        buffers = torch.zeros(
            size, torch.ops.turbofan._peer_buffer_bytes(max_bytes), dtype=torch.uint8, device=device
        )
        self._buffers = list(buffers.share_memory_())
        if sms is None:  # all ranks' blocks have to be on the GPU at once
            sms = 1 if device == "cpu" else gpu_sms() // size
        self.groups = [Named(uuid.uuid4().hex, rank, size) for rank in range(size)]
        self._process_groups = [dist.ProcessGroup(dist.HashStore(), rank, size) for rank in range(size)]
        for named, group in zip(self.groups, self._process_groups, strict=True):
            torch._C._distributed_c10d._register_process_group(named.name, group)
            torch.ops.turbofan._attach_peer_memory(self._buffers, named.name, max_bytes, sms, timeout)
        self.streams = [torch.cuda.Stream() for _ in range(size)] if device == "cuda" else []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for named, buffer in zip(self.groups, self._buffers, strict=True):
            torch.ops.turbofan._detach_peer_memory(buffer)
            torch._C._distributed_c10d._unregister_process_group(named.name)

    def run(self, calls):
        """Has every rank make each `call(group)` in turn. Returns the results by call and then by rank."""
        return self._on_streams(calls) if self.device == "cuda" else self._in_forks(calls)

    def _on_streams(self, calls):
        for stream in self.streams:
            _reserve_memory(stream)
        # Loading a kernel waits for those that are running. Rank 0 does that for all ranks, when none
        # waits for a launch that is yet to come, so the others may use no kernel that it does not.
        torch.cuda.synchronize()
        results = [[] for _ in calls]
        for call, by_rank in zip(calls, results, strict=True):
            for group, stream in zip(self.groups, self.streams, strict=True):
                with torch.cuda.stream(stream):
                    by_rank.append(call(group))
        torch.cuda.synchronize()
        return results

    def _in_forks(self, calls):
        def serve(group, pipe):
            buffer = io.BytesIO()
            torch.save([call(group) for call in calls], buffer)
            pipe.send_bytes(buffer.getbuffer())

        context, forks = multiprocessing.get_context("fork"), []
        try:
            for group in self.groups[1:]:
                ours, theirs = context.Pipe()
                forks.append((context.Process(target=serve, args=(group, theirs)), ours))
                forks[-1][0].start()
                theirs.close()
            by_rank = [[call(self.groups[0]) for call in calls]]
            by_rank += [torch.load(io.BytesIO(pipe.recv_bytes())) for _, pipe in forks]
        finally:
            for process, _ in forks:
                process.kill()
                process.join()
        return [list(results) for results in zip(*by_rank, strict=True)]


def _reserve_memory(stream):
    """The allocator keeps memory by stream, and asking the driver for more may wait for other ranks."""
    with torch.cuda.stream(stream):
        blocks = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in [1 << 28] + [1 << 20] * 64]
    del blocks
