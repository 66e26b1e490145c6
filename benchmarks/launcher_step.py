"""whole_step.py's steps under `-m turbofan.megatron`, and then in its bare loop.

The launcher adds a data loader, a pipeline schedule, checks for NaNs, and a line of log for every five steps.
Its times are those of that log, after five steps. The bare loop goes on in the same process, with the same
model, optimiser and data, and waits for the GPU after each step. Each figure is a median over 15 steps.
"""

import argparse
import os
import re
import runpy
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import timing
import whole_step
from whole_step import DEVICE, MICROBATCHES, MODELS, ON_GPU, PRECISIONS, TIMED_STEPS, USUAL

SCRIPT = Path(__file__).parents[1] / "examples" / "pretrain_gpt.py"
STEPS = 3 * TIMED_STEPS
COMMON = f"""--bf16 --use-distributed-optimizer --lr 1e-5 --lr-decay-style constant
    --normalization RMSNorm --swiglu --position-embedding-type rope --attention-dropout 0 --hidden-dropout 0
    --group-query-attention --cross-entropy-loss-fusion --mock-data --tokenizer-type NullTokenizer
    --train-iters {TIMED_STEPS + STEPS} --log-interval {TIMED_STEPS} --eval-iters 0 --eval-interval 1000
    --no-create-attention-mask-in-dataloader"""
AS_SCRIPT = "--as-script"
RENAMED = {"num_moe_experts": "num_experts"}


def flags_of(case: str) -> list[str]:
    name, precision = case.split(":")
    shape = MODELS[name]
    settings = {"disable_bias_linear": not shape.settings.get("add_bias_linear")} | {
        RENAMED.get(field, field): value
        for field, value in shape.settings.items()
        if field != "add_bias_linear"
    }
    settings |= {"vocab_size": shape.vocabulary - 1, "untie_embeddings_and_output_weights": not shape.is_tied}
    settings |= {"seq_length": shape.sequence, "max_position_embeddings": shape.sequence}
    settings |= {"micro_batch_size": shape.batch, "global_batch_size": MICROBATCHES * shape.batch}
    settings |= {"distributed_backend": "nccl" if ON_GPU else "gloo"}
    if precision != "bf16":
        settings |= {"fp8_format": "e4m3" if precision == "blockwise" else "hybrid", "fp8_recipe": precision}
    flags = COMMON.split()
    for field, value in settings.items():
        if value is not False:
            flags += [f"--{field.replace('_', '-')}", *([] if value is True else [str(value)])]
    return flags


def output_of(*arguments: object) -> str:
    loopback = {f"{backend}_SOCKET_IFNAME": "lo" for backend in ("GLOO", "NCCL")}
    one_rank = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | loopback | one_rank, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[-3000:])
    return result.stdout


def train_both_ways() -> None:
    """As the launcher's script."""
    from megatron.training import training

    def train(
        forward_step: Any, model: Any, optimizer: Any, schedule: Any, batches: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = launchers_loop(forward_step, model, optimizer, schedule, batches, *args, **kwargs)
        (ddp,) = model
        for group in ddp.bucket_groups + ddp.expert_parallel_bucket_groups:
            group.ddp_config.check_for_nan_in_grad = False
        optimizer.config.timers = None
        data = [next(batches) for _ in range(MICROBATCHES)]
        rows = [torch.cat([batch["tokens"], batch["labels"][:, -1:]], 1) for batch in data]
        step = whole_step.step_of(ddp, optimizer, torch.stack(rows).to(DEVICE))
        print("bare step (ms):", statistics.median(whole_step.milliseconds_of(step) for _ in range(STEPS)))
        return result

    launchers_loop, training.train = training.train, train
    runpy.run_path(str(SCRIPT), run_name="__main__")


def measure(case: str, more_flags: list[str]) -> None:
    log = output_of("-m", "turbofan.megatron", __file__, AS_SCRIPT, *flags_of(case), *more_flags)
    lines = re.findall(r"iteration +(\d+)/.* elapsed time per iteration \(ms\): ([\d.]+)", log)
    launched = statistics.median(float(ms) for step, ms in lines if int(step) > TIMED_STEPS)
    (bare,) = map(float, re.findall(r"bare step \(ms\): (\S+)", log))
    timing.print_row([case, f"{bare:.1f}", f"{launched:.1f}", f"{100 * (launched / bare - 1):.1f}"])


def main() -> None:
    cases = [f"{model}:{precision}" for model in MODELS for precision in PRECISIONS]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--cases", nargs="+", choices=cases, default=USUAL, metavar="MODEL:PRECISION")
    arguments, more_flags = parser.parse_known_args()
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: the figures mean nothing.")
    timing.print_header(["Case", "Bare loop, ms", "Launcher, ms", "Added, %"])
    sys.exit(not all([timing.survives(case, partial(measure, case, more_flags)) for case in arguments.cases]))


if __name__ == "__main__":
    if AS_SCRIPT in sys.argv:
        sys.argv.remove(AS_SCRIPT)
        train_both_ways()
    else:
        main()
