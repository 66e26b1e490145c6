"""Train Megatron Core's GPTModel on the bytes of a text file, with Turbofan's layers.

Runs in bf16 on the GPU if there is one, else trains a small model on the CPU. For one seed, all providers
start from the same weights and see the same batches, so their losses can be compared.
"""

import argparse
import logging
import math
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

# On import, Megatron warns about each optional package it lacks (Transformer Engine, Apex); none is needed.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
logging.getLogger("megatron").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "full scope is deprecated")  # about a default of Megatron's own
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # This import goes first because its error says what to install.
    from turbofan.megatron import (
        TurboFloat8LocalSpecProvider,
        TurboMXFP4LocalSpecProvider,
        allow_cpu,
        gpt_spec,
        install,
    )

    # isort: split

    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from tqdm import tqdm

VOCABULARY = 256  # one token for each value of a byte
HEAD_SIZE = 64
REPORTED_STEPS = 50
BETAS, MAX_GRAD_NORM = (0.9, 0.95), 1.0

# Takes the model's inputs, the labels and the learning rate. Returns the loss.
Step = Callable[[tuple[torch.Tensor, ...], torch.Tensor, float], torch.Tensor]

SPECS = {
    "turbofan": gpt_spec,
    "fp8": lambda config: gpt_spec(config, TurboFloat8LocalSpecProvider(fp8_attention=True)),
    "mxfp4": lambda config: gpt_spec(config, TurboMXFP4LocalSpecProvider()),
    "stock": lambda config: get_gpt_decoder_block_spec(config, use_transformer_engine=False),
    "fused": lambda config: get_gpt_decoder_block_spec(
        config, use_transformer_engine=True
    ),  # after install()
}
# What a run with Transformer Engine would set.
FUSIONS = {
    "apply_rope_fusion": True,
    "gradient_accumulation_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
}
FP8_FORMATS = {"tensorwise": "hybrid", "delayed": "hybrid", "blockwise": "e4m3"}


@dataclass(frozen=True)
class Recipe:
    device: str
    dtype: torch.dtype
    layers: int
    heads: int
    sequence: int
    batch: int
    learning_rate: float
    experts: int | None = None


# A low learning rate keeps rounding differences from growing, so that bf16 runs can be compared.
GPU_RECIPE = Recipe("cuda", torch.bfloat16, layers=12, heads=8, sequence=1024, batch=8, learning_rate=1.5e-4)
CPU_RECIPE = Recipe("cpu", torch.float32, layers=4, heads=2, sequence=128, batch=8, learning_rate=2e-3)

# What each --model changes in the device's recipe. The large one has 101M parameters.
MODELS = {
    "small": {},
    "large": {"layers": 8, "heads": 16, "learning_rate": 1e-4},
    "moe": {"layers": 3, "experts": 8},
}
ROUTING = {"moe_router_topk": 2, "moe_router_dtype": "fp32", "moe_aux_loss_coeff": 1e-2}


def read_tokens(path: Path | None, at_least: int) -> torch.Tensor:
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics.values()).encode()
    else:
        try:
            text = path.read_bytes()
        except OSError as error:
            sys.exit(f"error: cannot read --text {path}: {error.strerror}")
    if len(text) < at_least:
        problem = f"has only {len(text)} bytes" if text else "is empty"
        sys.exit(f"error: --text {path} {problem}; one training sequence needs {at_least} bytes")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def batches(tokens: torch.Tensor, recipe: Recipe, seed: int) -> Iterator[torch.Tensor]:
    """Random windows `[batch, sequence + 1]` of the text, from a generator that nothing else draws on."""
    generator = torch.Generator().manual_seed(seed)
    windows = tokens.unfold(0, recipe.sequence + 1, 1)
    while True:
        starts = torch.randint(len(windows), (recipe.batch,), generator=generator)
        yield windows[starts].to(recipe.device, torch.long)


def start_megatron(seed: int) -> None:
    """Megatron needs process groups even for one process. An in-memory store needs no launcher or port."""
    allow_cpu()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(seed)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(seed)


def build_model(recipe: Recipe, provider: str, fp8: str | None = None) -> GPTModel:
    """A Llama-like model: RMSNorm, RoPE, grouped queries and SwiGLU, with q and k norms and maybe experts."""
    width = recipe.heads * HEAD_SIZE
    experts = {"num_moe_experts": recipe.experts, "moe_ffn_hidden_size": width, **ROUTING}
    config = TransformerConfig(
        num_layers=recipe.layers,
        hidden_size=width,
        ffn_hidden_size=3 * width,
        num_attention_heads=recipe.heads,
        num_query_groups=recipe.heads // 2,
        normalization="RMSNorm",
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        bf16=recipe.dtype == torch.bfloat16,
        params_dtype=recipe.dtype,
        use_cpu_initialization=True,
        **(experts if recipe.experts else {}),
        **(FUSIONS if provider == "fused" else {}),
        **({"fp8": FP8_FORMATS[fp8], "fp8_recipe": fp8} if fp8 else {}),
    )
    model = GPTModel(
        config,
        SPECS[provider](config),
        vocab_size=VOCABULARY,
        max_sequence_length=recipe.sequence,
        position_embedding_type="rope",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    return model.to(recipe.device, recipe.dtype)


def learning_rate(step: int, steps: int, peak: float) -> float:
    """A linear warm-up over the first fifth of the run, times a cosine decay."""
    return peak * min(1.0, 5 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


def step_with_torch(model: GPTModel) -> Step:
    """The loss and the optimizer are torch's."""
    weights = list(model.parameters())
    # Updates are too small for bf16, so the optimizer works on fp32 copies of the weights.
    masters = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    optimizer = torch.optim.AdamW(masters, betas=BETAS, weight_decay=0.0, fused=True)

    def step(inputs: tuple[torch.Tensor, ...], labels: torch.Tensor, rate: float) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(model(*inputs).float().flatten(0, 1), labels.flatten())
        model.zero_grad()
        loss.backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.float()
        torch.nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        for master, weight in zip(masters, weights, strict=True):
            weight.detach().copy_(master)
        return loss

    return step


def step_with_megatron(model: GPTModel) -> Step:
    """The same step by Megatron's loss, main gradients and distributed optimizer, which install() fuses."""
    config = model.config
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(config, buffers, model)
    adam = OptimizerConfig(
        lr=0.0,
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        weight_decay=0.0,
        clip_grad=MAX_GRAD_NORM,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=True,
    )
    optimizer = get_megatron_optimizer(adam, [wrapped])

    def step(inputs: tuple[torch.Tensor, ...], labels: torch.Tensor, rate: float) -> torch.Tensor:
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        model.set_is_first_microbatch()
        loss: torch.Tensor = wrapped(*inputs, labels=labels).mean()
        loss.backward()
        wrapped.finish_grad_sync()
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        return loss

    return step


def train(
    take_step: Step, data: Iterator[torch.Tensor], recipe: Recipe, steps: int
) -> tuple[list[float], list[float]]:
    """Returns each step's loss and duration in seconds."""
    positions = torch.arange(recipe.sequence, device=recipe.device)
    causal_mask = (positions > positions[:, None])[None, None]  # True = hidden

    losses, seconds = [], []
    progress = tqdm(range(steps), unit="step", mininterval=0.2 if sys.stderr.isatty() else 5.0)
    for step in progress:
        start = time.perf_counter()
        window = next(data)
        inputs = window[:, :-1], positions.expand(recipe.batch, -1), causal_mask
        loss = take_step(inputs, window[:, 1:], learning_rate(step, steps, recipe.learning_rate))
        losses.append(loss.item())  # waits for the GPU, so the step's time is complete
        seconds.append(time.perf_counter() - start)
        if not math.isfinite(losses[-1]):
            sys.exit(f"error: the loss is {losses[-1]} at step {step + 1}")
        speed = recipe.batch * recipe.sequence / seconds[-1]
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
    return losses, seconds


def write_losses(path: Path | None, losses: list[float]) -> None:
    try:
        if path is not None:
            path.write_text("".join(f"{loss:.5f}\n" for loss in losses))
    except OSError as error:
        sys.exit(f"error: cannot write --losses {path}: {error.strerror}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument(
        "--provider",
        choices=SPECS,
        default="turbofan",
        help="fp8 quantises linear layers and attention, mxfp4 linear layers; stock is Megatron's own; "
        "fused is install(), with the loss and the optimizer too",
    )
    parser.add_argument("--fp8", choices=FP8_FORMATS, help="the recipe of --provider fused's linear layers")
    parser.add_argument(
        "--model", choices=MODELS, default="small", help="large has 101M parameters, moe has experts"
    )
    parser.add_argument(
        "--losses", type=Path, metavar="FILE", help="gets each step's loss, for plot_losses.py"
    )
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="for weights and batches; default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    if arguments.fp8 and arguments.provider != "fused":
        parser.error(f"--fp8 must be given with --provider fused, not {arguments.provider}")
    if not 0 <= arguments.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}, not {arguments.seed}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    recipe = replace(GPU_RECIPE if torch.cuda.is_available() else CPU_RECIPE, **MODELS[arguments.model])
    tokens = read_tokens(arguments.text, at_least=recipe.sequence + 1)
    write_losses(arguments.losses, [])  # a bad path fails now, not after the run
    is_fused = arguments.provider == "fused"
    if is_fused:
        install()
    start_megatron(arguments.seed)
    model = build_model(recipe, arguments.provider, arguments.fp8)
    take_step = step_with_megatron(model) if is_fused else step_with_torch(model)

    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    device_name = torch.cuda.get_device_name() if recipe.device == "cuda" else "the CPU"
    print(
        f"Training {millions:.1f}M parameters on {len(tokens):,} bytes of text: "
        f"{arguments.provider} provider, {str(recipe.dtype).removeprefix('torch.')} on {device_name}",
        flush=True,
    )
    losses, seconds = train(take_step, batches(tokens, recipe, arguments.seed), recipe, arguments.steps)
    torch.distributed.destroy_process_group()
    write_losses(arguments.losses, losses)

    last = losses[-REPORTED_STEPS:]
    print(f"first loss: {losses[0]:.4f}")
    print(f"mean loss of the last {len(last)} steps: {statistics.fmean(last):.4f}")
    print(
        f"tokens a second (median step): {recipe.batch * recipe.sequence / statistics.median(seconds):,.0f}"
    )


if __name__ == "__main__":
    main()
