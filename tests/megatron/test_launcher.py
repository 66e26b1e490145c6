"""examples/pretrain_gpt.py with the flags in docs/megatron.md. Run as a script, this file is its one rank."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import ROOT
from tests.support.cuda_on_cpu import cuda_on_cpu

pytestmark = pytest.mark.programs

NEW_RUN = "== a new run =="
SMALL = (
    "--distributed-backend gloo --num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --kv-channels 16 "
    "--seq-length 128 --micro-batch-size 2 --global-batch-size 2 --lr 1e-2 --lr-warmup-iters 0 "
    "--moe-token-dispatcher-type allgather"
)


def documented_flags(*names):
    variables = dict(re.findall(r'^(\w+)="([^"]*)"', (ROOT / "docs/megatron.md").read_text(), re.MULTILINE))
    return " ".join(variables[name] for name in names)


def losses_of(device, *runs):
    """For each run's flags in turn, its losses by step."""
    if device != "cpu" and len(runs) > 1:
        return [losses_of(device, flags)[0] for flags in runs]  # CUDA does not survive a fork
    # Megatron's small fused functions are not worth compiling.
    environment = {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-m", __name__, *runs]
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | environment, timeout=600
    )
    assert result.returncode == 0, result.stderr[-3000:]
    logs = result.stdout.split(NEW_RUN)[1:]
    assert ["core_attention=TurboLocalAttention" in log for log in logs] == [True] * len(runs)
    steps = (re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", log) for log in logs)
    return [{int(step): float(loss) for step, loss in run} for run in steps]


@pytest.mark.parametrize("model", [["LLAMA"], ["LLAMA", "QWEN3_MOE"]], ids=lambda model: model[-1])
def test_trains_saves_and_resumes(device, model, tmp_path):
    if not (Path(pytest.importorskip("megatron.core").__file__).parents[1] / "training").exists():
        pytest.skip("this megatron-core has no launcher")
    steps, sizes = (12, SMALL) if device == "cpu" else (60, "")
    flags = documented_flags("TURBOFAN", "TRAINING", *model)
    flags += f" {sizes} --train-iters {steps} --save-interval {steps // 2} --num-workers 0"
    losses, resumed = losses_of(
        device, f"{flags} --save {tmp_path}", f"{flags} --load {tmp_path} --ckpt-step {steps // 2}"
    )
    assert list(losses) == list(range(1, steps + 1))
    assert losses[steps] < 0.95 * losses[1]

    print(*(f"loss {step}: {losses[step]} resumed {resumed.get(step)}" for step in losses), sep="\n")
    second_half = {step: loss for step, loss in losses.items() if step > steps // 2}
    tolerance = 0 if device == "cpu" else 0.02
    if version("megatron-core").startswith("0.19."):
        # It logs a run's second step as the mean of its first two.
        second = steps // 2 + 2
        mean = (losses[second - 1] + second_half.pop(second)) / 2
        assert resumed.pop(second) == pytest.approx(mean, rel=tolerance or 1e-6)
    assert resumed == pytest.approx(second_half, rel=tolerance)


def without_a_gpu():
    """The launcher asks the GPU about itself. Its loop, optimiser and checkpoints need none."""
    from megatron.training import training

    from turbofan.megatron import allow_cpu

    allow_cpu()
    answers = {
        "device_count": 1,
        "get_device_properties": mock.Mock(major=9),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
        "memory_stats": defaultdict(int),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, mock.Mock(return_value=answer))
    torch.cuda.Stream, torch.cuda.stream = torch.cpu.Stream, torch.cpu.stream
    training.initialize_megatron = partial(training.initialize_megatron, allow_no_cuda=True)
    return cuda_on_cpu()


def report_attention(_, name, module):
    if name == "core_attention":
        print(f"{name}={type(module).__name__}")


def launch(flags):
    print(NEW_RUN, flush=True)
    sys.argv[1:] = flags.split()
    on_gpu = torch.cuda.is_available()
    # Early training amplifies the last bits in which two runs on a GPU would differ.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    # An in-memory store opens no port.
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=0, world_size=1)
    torch.nn.modules.module.register_module_module_registration_hook(report_attention)
    with nullcontext() if on_gpu else without_a_gpu():
        runpy.run_path(str(ROOT / "examples/pretrain_gpt.py"), run_name="__main__")


if __name__ == "__main__":
    *earlier, last = sys.argv[1:]
    for flags in earlier:
        # Importing takes most of a run's time, so the runs share it.
        import megatron.training  # noqa: F401

        process = multiprocessing.get_context("fork").Process(target=launch, args=(flags,))
        process.start()
        process.join()
        assert process.exitcode == 0
    launch(last)
