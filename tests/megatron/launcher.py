"""Runs `torchrun ... -m turbofan.megatron SCRIPT FLAGS` without paying for the imports in each rank.

    first, resumed = launch(Launch(f"{TINY} --save {folder}", ranks=2), Launch(f"{TINY} --load {folder}"))
    assert first.losses[4] < first.losses[1]

A server imports Megatron once, and forks each launch's ranks, which call the command's own `main()`. They
meet through a file and talk over loopback. On a GPU they share device 0 over NCCL, as in support/ranks.py.
"""

import atexit
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests import ROOT
from tests.megatron import bystanders
from tests.support.ranks import ENVIRONMENT, GRACE_SECONDS

PRETRAIN = ROOT / "examples/pretrain_gpt.py"
LIKE_UPSTREAM = ROOT / "tests/megatron/pretrain_like_upstream.py"
MOCK_DATA = "--mock-data --tokenizer-type NullTokenizer --vocab-size 127"
# The least that trains. Later flags override earlier ones.
TINY = f"""{MOCK_DATA} --num-layers 2 --hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 4
    --seq-length 64 --max-position-embeddings 64 --position-embedding-type rope --normalization RMSNorm
    --swiglu --disable-bias-linear --attention-dropout 0 --hidden-dropout 0 --bf16 --use-distributed-optimizer
    --micro-batch-size 1 --global-batch-size 4 --train-iters 4 --lr 3e-3 --log-interval 1 --eval-iters 0
    --eval-interval 1000 --save-interval 1000 --num-workers 0"""
# Megatron's own layers, with door=False.
STOCK = """--transformer-impl local --no-rope-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-masked-softmax-fusion --no-moe-grouped-gemm --log-interval 1 --eval-iters 0 --eval-interval 1000
    --num-workers 0"""
BY_NAME = "--save-interval 1 --dist-ckpt-optim-fully-reshardable"
PRELOADED = ["turbofan.megatron.__main__", "megatron.training", "megatron.core.tokenizers.text", "pytest"]


@dataclass(frozen=True)
class Launch:
    """
    Args:
        flags: As a shell would split them. On the CPU, `--distributed-backend gloo` is put first.
        door: False runs the script as `torchrun SCRIPT` does, without `install()`.
        beside_engine: Megatron finds Transformer Engine and Apex, as bystanders.py has them.
        probe: A context manager's factory, at a module's top level, inside which each rank runs. What it
            yields is pickled when the rank ends, and comes back in `Result.probes`.
    """

    flags: str
    ranks: int = 1
    device: str = "cpu"
    script: Path = PRETRAIN
    door: bool = True
    beside_engine: bool = False
    probe: Callable = nullcontext
    environment: dict = field(default_factory=dict)
    seconds: float = 240


@dataclass
class Result:
    logs: list  # each rank's output and errors
    codes: list
    probes: list

    @property
    def log(self):
        return "\n".join(self.logs)

    @property
    def failed(self):
        return any(self.codes)

    def logged(self, name):
        """By step, such as "grad norm", "load_balancing_loss" or "mtp_1 loss"."""
        found = re.findall(rf"iteration +(\d+)/.*\| {re.escape(name)}: +([^\s|]+)", self.log)
        return {int(step): float(value) for step, value in found}

    @property
    def losses(self):
        return self.logged("lm loss")

    @property
    def validation_losses(self):
        found = re.findall(r"validation loss at iteration (\d+) \| lm loss value: (\S+)", self.log)
        return {int(step): float(loss) for step, loss in found}


def launch(*launches, check=True, together=False):
    """Runs them in turn or, if `together` and on a GPU, all at once. With `check`, a failure raises."""
    at_once = together and all(one.device != "cpu" and not one.beside_engine for one in launches)
    results = []
    for batch in [launches] if at_once else [[one] for one in launches]:
        with tempfile.TemporaryDirectory(prefix="launch-") as folder:
            results += _run(batch, Path(folder))
        for one, result in zip(batch, results[-len(batch) :], strict=True):
            if check and result.failed:
                tails = [f"---- rank {rank}\n{_ending(log)}" for rank, log in enumerate(result.logs)]
                raise AssertionError("\n".join([f"{one} ended with {result.codes}", *tails]))
    return results


def _ending(log):
    """A dump of the stack begins with its cause."""
    dump = re.search(r"^(Fatal Python error|Timeout \()", log, re.MULTILINE)
    return log[max(dump.start() - 1000, 0) :][:4000] if dump else log[-3000:]


@functools.cache
def _server(beside_engine):
    # Megatron's small fused functions are not worth compiling.
    environment = os.environ | ENVIRONMENT | {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    # A model that this process has built leaves its choice of Transformer Engine's attention there.
    environment = {name: value for name, value in environment.items() if not name.startswith("NVTE_")}
    command = [sys.executable, "-c", f"from {__name__} import _serve; _serve({beside_engine})"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, cwd=ROOT, env=environment, **pipes)
    atexit.register(server.communicate)
    return server


def _run(launches, folder):
    places = []
    for index, one in enumerate(launches):
        (place := folder / str(index)).mkdir()
        (place / "launch").write_bytes(pickle.dumps(one))
        places.append((place, one.ranks, one.seconds))
    server = _server(launches[0].beside_engine)
    try:
        pickle.dump(places, server.stdin)
        server.stdin.flush()
        all_codes = pickle.load(server.stdout)
    except BaseException:  # its next answer would be this call's
        _server.cache_clear()
        raise
    results = []
    for (place, size, _), codes in zip(places, all_codes, strict=True):
        logs = [(place / f"log{rank}").read_text(errors="replace") for rank in range(size)]
        probes = [place / f"probe{rank}" for rank in range(size)]
        results.append(
            Result(logs, codes, [pickle.loads(p.read_bytes()) if p.exists() else None for p in probes])
        )
    return results


def _import_without_cuda():
    """CUDA does not survive a fork, and even counting the GPUs starts it."""
    absent = {"_cuda_getDeviceCount": lambda: 0, "_cuda_init": mock.Mock(side_effect=RuntimeError("no GPU"))}
    with mock.patch.multiple(torch._C, create=True, **absent), warnings.catch_warnings(record=True):
        for module in PRELOADED:
            importlib.import_module(module)


def _serve(beside_engine):
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    if beside_engine:
        bystanders.make_importable()
    _import_without_cuda()
    gc.freeze()  # or a collection would copy the server's pages
    with suppress(EOFError):
        while places := pickle.load(sys.stdin.buffer):
            started = [
                ([_fork(place, rank) for rank in range(size)], time.monotonic() + seconds)
                for place, size, seconds in places
            ]
            pickle.dump([_wait(*one) for one in started], answers)
    os._exit(0)


def _wait(processes, deadline):
    """Their exit codes. One failure ends the others, as under torchrun."""
    codes = {}
    while len(codes) < len(processes):
        time.sleep(0.02)
        for process in set(processes) - set(codes):
            ended, status = os.waitpid(process, os.WNOHANG)
            if ended:
                codes[process] = os.waitstatus_to_exitcode(status)
            if ended and status:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if ended or time.monotonic() > deadline:
                with suppress(ProcessLookupError):
                    os.killpg(process, signal.SIGKILL)  # with its data loaders
    return [codes[process] for process in processes]


def _fork(place, rank):
    if process := os.fork():
        return process
    code = 1
    try:
        os.setpgid(0, 0)
        log = os.open(place / f"log{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(log, stream)
        _be_rank(pickle.loads((place / "launch").read_bytes()), place, rank)
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _be_rank(one, place, rank):
    from turbofan.megatron.__main__ import main
    from turbofan.megatron._cpu_launcher import follow_backend

    faulthandler.enable()
    faulthandler.dump_traceback_later(0.9 * one.seconds)  # shows where a rank that hangs is waiting
    os.chdir(place)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(one.ranks), NCCL_HOSTID=f"rank{rank}")
    os.environ.update(
        {"CUDA_VISIBLE_DEVICES": ""} if one.device == "cpu" else {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    )
    os.environ.update(one.environment)
    # Early training amplifies the last bits in which two runs on a GPU would differ.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    start = dist.init_process_group
    store = dist.FileStore(str(place / "store"), one.ranks)  # which opens no port
    dist.init_process_group = lambda **options: start(**options | {"store": store})

    backend = ["--distributed-backend", "gloo"] if one.device == "cpu" else []
    command = [str(one.script), *backend, *shlex.split(one.flags)]
    found = None
    try:
        with one.probe() as found:
            if one.door:
                sys.argv[1:] = command
                main()
            else:
                sys.argv[:] = command
                follow_backend()
                runpy.run_path(command[0], run_name="__main__")
        # NCCL aborts a rank whose peer has left during their last collective.
        store.set(f"ended {rank}", "")
        store.wait([f"ended {peer}" for peer in range(one.ranks)])
    finally:
        (place / f"probe{rank}").write_bytes(pickle.dumps(found))
