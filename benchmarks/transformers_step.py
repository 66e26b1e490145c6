"""Training steps of transformers models after `turbofan.accelerate`, beside the stock model and Liger.

A step is the forward with its loss, the backward and torch's fused AdamW, on random bf16 weights. It is timed
by the clock, with the host's share. Peak memory counts all that torch has allocated. Every library starts
from the same weights and tokens, so their losses should agree. Each has a process of its own, since Liger
patches transformers.
"""

import argparse
import contextlib
import gc
import importlib
import importlib.util
import itertools
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import timing
from profiles import Profile

WARM_UP_STEPS, TIMED_STEPS, LEARNING_RATE, IGNORED_LABEL = 2, 5, 1e-5, -100
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LIBRARIES = {"turbofan": "turbofan.hf", "liger": "liger_kernel.transformers", "stock": "transformers"}
RECIPES = ["tensorwise", "delayed", "rowwise", "blockwise"]  # for `fp8=`, which the others lack
KINDS = ["bf16", "padded", "left-padded", "packed", "lora", "trainer", *RECIPES]

Batch = dict[str, Tensor]
Training = Callable[[int, timing.Call], float]  # takes steps, calls back after each, and gives the mean loss


@dataclass
class Model:
    family: str
    settings: dict[str, Any]
    rows: int = 4
    tokens: int = 4096


def sizes(*numbers: int, is_tied: bool = True) -> dict[str, Any]:
    names = ["vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    return dict(zip(names, numbers, strict=True)) | {"tie_word_embeddings": is_tied}


def experts(count: int, top_k: int, width: int) -> dict[str, Any]:
    names = ["num_experts", "num_experts_per_tok", "moe_intermediate_size"]
    return dict(zip(names, (count, top_k, width), strict=True)) | {"norm_topk_prob": True}


MODELS = {
    "qwen0.6b": Model("qwen3", sizes(151936, 28, 1024, 3072, 16, 8, 128)),
    "llama1b": Model("llama", sizes(128256, 16, 2048, 8192, 32, 8, 64)),
    # Four of Qwen3-30B-A3B's 48 layers, and as much of its vocabulary.
    "moe": Model("qwen3_moe", sizes(12672, 4, 2048, 6144, 32, 4, 128, is_tied=False) | experts(128, 8, 768)),
    "tiny": Model("qwen3", sizes(512, 2, 64, 128, 4, 2, 32), tokens=128),
    "tiny-moe": Model("qwen3_moe", sizes(512, 1, 64, 128, 4, 2, 32) | experts(8, 2, 32), tokens=128),
}
USUAL_ON_GPU = [
    *(f"{model}:{kind}" for model in ("qwen0.6b", "llama1b") for kind in ("bf16", "tensorwise")),
    *(f"qwen0.6b:{kind}" for kind in ("padded", "lora", "trainer")),
    "moe:bf16",
]
USUAL = USUAL_ON_GPU if ON_GPU else ["tiny:padded", "tiny:lora", "tiny:trainer", "tiny-moe:bf16"]


def make_model(library: str, shape: Model, kind: str) -> Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    package = importlib.import_module(LIBRARIES[library])
    if library == "liger":
        getattr(package, f"apply_liger_kernel_to_{shape.family}")()
    config = AutoConfig.for_model(
        shape.family, max_position_embeddings=shape.tokens, use_cache=False, **shape.settings
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)
    if library == "turbofan":
        import turbofan

        report = turbofan.accelerate(model, fp8=kind if kind in RECIPES else None)
        if report.left:
            print(report, file=sys.stderr)
    if kind == "lora":
        import peft

        torch.manual_seed(1)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    return model


def make_batch(shape: Model, kind: str) -> Batch:
    """Lengths fall evenly from a whole row to one over the rows. Packed, a second document fills each row."""
    rows, tokens, generator = shape.rows, shape.tokens, torch.Generator().manual_seed(2)
    ids = torch.randint(shape.settings["vocab_size"], (rows, tokens), generator=generator)
    columns, lengths = torch.arange(tokens), torch.arange(rows, 0, -1)[:, None] * tokens // rows
    if kind == "packed":
        positions = columns.where(columns < lengths, columns - lengths)
        labels = ids.where(positions > 0, IGNORED_LABEL)
        return {"input_ids": ids, "labels": labels, "position_ids": positions}
    whole = torch.ones_like(ids, dtype=torch.bool)
    real = {"padded": columns < lengths, "left-padded": columns >= tokens - lengths}.get(kind, whole)
    labels = ids.where(real & real.roll(1, 1), IGNORED_LABEL)
    return {"input_ids": ids, "labels": labels, "attention_mask": real.long()}


def plain_loop(model: Module, batch: Batch, compiled: bool) -> Training:
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True
    )
    batch = {name: t.to(DEVICE) for name, t in batch.items()}
    forward = torch.compile(model) if compiled else model

    def train(steps: int, after_step: timing.Call) -> float:
        total = 0
        for _ in range(steps):
            loss = forward(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()
            after_step()
        return float(total) / steps

    return train


def trainers_loop(model: Module, batch: Batch, compiled: bool) -> Training:
    """It adds autocast, a cast of the outputs to fp32, and clipping."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    folder = tempfile.TemporaryDirectory()
    arguments = TrainingArguments(
        folder.name,
        per_device_train_batch_size=len(rows),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        bf16=True,
        use_cpu=not ON_GPU,
        torch_compile=compiled,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows * (WARM_UP_STEPS + TIMED_STEPS))
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(callback := TrainerCallback())

    def train(steps: int, after_step: timing.Call) -> float:
        arguments.max_steps, callback.on_step_end = steps, lambda *args, **kwargs: after_step()
        with folder:
            return trainer.train().training_loss

    return train


def measure(library: str, case: str, arguments: argparse.Namespace) -> None:
    name, kind = case.split(":")
    loop = trainers_loop if kind == "trainer" else plain_loop
    train = loop(make_model(library, MODELS[name], kind), make_batch(MODELS[name], kind), arguments.compiled)
    ends: list[float] = []

    def note_end() -> None:
        if ON_GPU:
            torch.cuda.synchronize()
            if len(ends) < WARM_UP_STEPS:
                torch.cuda.reset_peak_memory_stats()
        ends.append(time.perf_counter())

    loss = train(WARM_UP_STEPS + TIMED_STEPS, note_end)
    milliseconds = 1e3 * statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP_STEPS - 1 :]))
    peak = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else math.nan
    profile = Profile(partial(train, 1, lambda: None))
    figures = [f"{milliseconds:.1f}", f"{profile.milliseconds:.1f}", f"{peak:.2f}", f"{loss:.3f}"]
    timing.print_row([case, library, *figures])
    if arguments.profile:
        profile.print(f"{case}, {library}", milliseconds)


def load(library: str) -> None:
    for module in ("transformers.modeling_utils", LIBRARIES[library]):
        importlib.import_module(module)


def run_library(library: str, arguments: argparse.Namespace) -> bool:
    passed = []
    for case in arguments.cases:
        if library == "turbofan" or case.split(":")[1] not in RECIPES:
            passed.append(timing.survives(f"{case}, {library}", partial(measure, library, case, arguments)))
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    return all(passed)


def main() -> None:
    cases = [f"{model}:{kind}" for model in MODELS for kind in KINDS]
    has_liger = ON_GPU and importlib.util.find_spec("liger_kernel")
    usual = [library for library in LIBRARIES if library != "liger" or has_liger]
    parser = argparse.ArgumentParser(description=__doc__)
    choices = f"models: {', '.join(MODELS)}; kinds: {', '.join(KINDS)}"
    parser.add_argument(
        "--cases", nargs="+", choices=cases, default=USUAL, metavar="MODEL:KIND", help=choices
    )
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=usual)
    parser.add_argument("--compiled", action="store_true", help="compile the whole model")
    parser.add_argument("--profile", action="store_true", help="list each case's kernels")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: the figures mean nothing.")
    timing.print_header(["Case", "Library", "ms", "Kernels, ms", "Peak GiB", "Loss"])
    passed = []
    with contextlib.ExitStack() as stack:
        start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        processes = {library: stack.enter_context(start()) for library in arguments.libraries}
        # They import side by side, and then take turns on the GPU.
        for loaded in [process.submit(load, library) for library, process in processes.items()]:
            loaded.exception()
        for library, process in processes.items():
            passed.append(process.submit(run_library, library, arguments).result())
            process.shutdown()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
