"""A transformers training step with `attn_implementation="turbofan"`, against `"sdpa"`.

The model has Llama-3-8B's layers and random bf16 weights. A step is the forward with its loss, the backward
and fused AdamW, timed by the clock with the host's share included. Peak memory counts everything that torch
allocated. All candidates share one set of parameters.
"""

import argparse
import copy
import functools
import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import timing
import turbofan.hf

KINDS = ("right-padded", "left-padded", "packed", "unpadded")
IGNORED_LABEL = -100


def make_models(config: LlamaConfig, device: str) -> dict[str, torch.nn.Module]:
    turbofan.hf.register()
    with torch.device(device):
        base = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)
    models = {"sdpa": base}
    for name in ("turbofan", "turbofan with norms"):
        models[name] = copy.deepcopy(base, {id(parameter): parameter for parameter in base.parameters()})
        models[name].set_attn_implementation("turbofan")
    turbofan.hf.replace_norms(models["turbofan with norms"])
    return models


def make_batch(kind: str, rows: int, tokens: int, vocabulary: int, device: str) -> dict[str, torch.Tensor]:
    """Lengths fall evenly from `tokens` to `tokens / rows`. When packed, a second document fills each row."""
    ids = torch.randint(vocabulary, (rows, tokens), device=device)
    columns = torch.arange(tokens, device=device)
    lengths = torch.arange(rows, 0, -1, device=device)[:, None] * tokens // rows
    real = {
        "right-padded": columns < lengths,
        "left-padded": columns >= tokens - lengths,
    }.get(kind, torch.ones_like(ids, dtype=torch.bool))
    batch = {"input_ids": ids, "labels": ids.where(real & real.roll(1, 1), IGNORED_LABEL)}
    if kind == "packed":
        return batch | {"position_ids": columns.where(columns < lengths, columns - lengths)}
    return batch | {"attention_mask": real.long()}


def check_agreement(models: dict[str, torch.nn.Module], batch: dict[str, torch.Tensor]) -> None:
    """By the first query projection's gradient, which has passed through every layer both ways."""
    expected = None
    for name, model in models.items():
        weight = model.model.layers[0].self_attn.q_proj.weight
        gradient = torch.autograd.grad(model(**batch, use_cache=False).loss, weight)[0].float()
        expected = gradient if expected is None else expected
        error = ((gradient - expected).norm() / expected.norm()).item()
        if not error < 0.1:
            raise ValueError(f"{name}'s gradient is off by {error:.2g} of its norm")


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: dict) -> tuple[float, int]:
    """Seconds and peak bytes."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    begin = time.perf_counter()
    model(**batch, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - begin, torch.cuda.max_memory_allocated()


def compare(
    kind: str, models: dict[str, torch.nn.Module], optimizer: torch.optim.Optimizer, batch: dict
) -> None:
    check_agreement(models, batch)
    peaks = dict.fromkeys(models, 0)

    def measure(name: str) -> float:
        seconds, peak = step(models[name], optimizer, batch)
        peaks[name] = max(peaks[name], peak)
        return seconds

    seconds = timing.in_alternating_order({name: functools.partial(measure, name) for name in models})
    for name, peak in peaks.items():
        speed_up = seconds["sdpa"] / seconds[name]
        timing.print_row([kind, name, f"{seconds[name] * 1e3:.0f}", f"{speed_up:.2f}", f"{peak / 2**30:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    timing.start()
    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=arguments.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=arguments.tokens,
    )
    models = make_models(config, "cuda")
    optimizer = torch.optim.AdamW(models["sdpa"].parameters(), lr=1e-6, fused=True)
    timing.print_header(["Batch", "Implementation", "ms", "Speed-up", "Peak GiB"])
    passed = True
    for kind in arguments.kinds:
        batch = make_batch(kind, arguments.rows, arguments.tokens, config.vocab_size, "cuda")
        passed &= timing.survives(kind, functools.partial(compare, kind, models, optimizer, batch))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
