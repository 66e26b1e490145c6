"""whole_step.py's steps under `-m turbofan.megatron`, beside that bare loop in the same run.

The launcher adds a data loader, a pipeline schedule, checks for NaNs, and a line of log for every five steps.
The times are those of that log, after its first line.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import timing
from whole_step import MICROBATCHES, MODELS, ON_GPU, PRECISIONS, TIMED_STEPS, USUAL

HERE = Path(__file__).parent
COMMON = f"""--bf16 --use-distributed-optimizer --lr 1e-5 --train-iters {4 * TIMED_STEPS}
    --normalization RMSNorm --swiglu --position-embedding-type rope --attention-dropout 0 --hidden-dropout 0
    --group-query-attention --cross-entropy-loss-fusion --mock-data --tokenizer-type NullTokenizer
    --log-interval {TIMED_STEPS} --eval-iters 0 --eval-interval 1000
    --no-create-attention-mask-in-dataloader"""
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


def measure(case: str, bare: float, more_flags: list[str]) -> None:
    script = HERE.parent / "examples" / "pretrain_gpt.py"
    log = output_of("-m", "turbofan.megatron", script, *flags_of(case), *more_flags)
    steps = re.findall(r"elapsed time per iteration \(ms\): ([\d.]+)", log)
    launched = statistics.median(map(float, steps[-3:]))
    timing.print_row([case, f"{bare:.1f}", f"{launched:.1f}", f"{100 * (launched / bare - 1):.1f}"])


def main() -> None:
    cases = [f"{model}:{precision}" for model in MODELS for precision in PRECISIONS]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the launcher.")
    parser.add_argument("--cases", nargs="+", choices=cases, default=USUAL, metavar="MODEL:PRECISION")
    arguments, more_flags = parser.parse_known_args()
    table = output_of(HERE / "whole_step.py", "--libraries", "turbofan", "--cases", *arguments.cases)
    bare = dict(re.findall(r"^\| (\S+) \| turbofan \| ([\d.]+)", table, re.MULTILINE))
    print(table.partition("\n")[0])
    timing.print_header(["Case", "Bare loop, ms", "Launcher, ms", "Added, %"])
    runs = {case: partial(measure, case, float(ms), more_flags) for case, ms in bare.items()}
    sys.exit(not all([timing.survives(case, run) for case, run in runs.items()]))


if __name__ == "__main__":
    main()
