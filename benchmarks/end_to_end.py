"""Forward plus backward of four of FLUX.1's blocks in Megatron: time, peak memory, and where the time goes.

There is no embedding, head or optimiser. All candidates share their weights and inputs. Steps are timed as
they run in training, with no CUDA graph, so the host's time counts wherever the GPU waits for it.
"""

import argparse
import gc
import logging
import math
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import timing
from profiles import Profile

# Megatron warns of each optional package that it lacks.
logging.getLogger("megatron").setLevel(logging.ERROR)
warnings.simplefilter("ignore")
sys.path.append(str(Path(__file__).parents[1] / "examples"))

from flux_block import FluxBlock, PlainFluxBlock, flux_config  # noqa: E402
from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.backends import LocalSpecProvider  # noqa: E402
from megatron.core.transformer.enums import AttnMaskType  # noqa: E402

import turbofan.megatron as ours  # noqa: E402

LAYERS = 4
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "use_cpu_initialization": not ON_GPU}


class CudnnAttention(nn.Module):
    def __init__(self, attn_mask_type: AttnMaskType, **_: object) -> None:
        super().__init__()
        self.causal = attn_mask_type == AttnMaskType.causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
        heads_first = (t.permute(1, 2, 0, 3) for t in (query, key, value))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if ON_GPU else SDPBackend.MATH):
            out = F.scaled_dot_product_attention(*heads_first, is_causal=self.causal, enable_gqa=True)
        return out.permute(2, 0, 1, 3).flatten(2)


class CudnnProvider(LocalSpecProvider):
    """The stock provider, whose norms are torch's, with cuDNN's attention."""

    def core_attention(self) -> type:
        return CudnnAttention


PROVIDERS = {
    "stock": LocalSpecProvider,
    "cudnn": CudnnProvider,
    "bf16": ours.TurboLocalSpecProvider,
    "bf16+plain": ours.TurboLocalSpecProvider,
    "fp8": ours.TurboFloat8LocalSpecProvider,
    "fp8+attention": partial(ours.TurboFloat8LocalSpecProvider, fp8_attention=True),
    "mxfp4": ours.TurboMXFP4LocalSpecProvider,
}
PLAIN = {"stock", "cudnn", "bf16+plain"}  # these have only torch's operators between the provider's layers
BASELINE = "cudnn-compiled"
CANDIDATES = [name + suffix for name in PROVIDERS for suffix in ("", "-compiled")]
USUAL = [BASELINE, "stock", *(name + end for name in ("bf16", "fp8", "mxfp4") for end in ("", "-compiled"))]


@dataclass
class Model:
    blocks: nn.ModuleList
    forward: Callable[[Tensor], Tensor]
    width: int


def flux(name: str, tokens: int, shrink: int) -> Model:
    """FLUX.1's double-stream blocks. One token in nine is text."""
    config = flux_config(24, 128 // shrink, attention_softmax_in_fp32=False, **BF16)
    kind, provider = PlainFluxBlock if name in PLAIN else FluxBlock, PROVIDERS[name]()
    with torch.device(DEVICE):  # the CPU would take seconds to draw each candidate's modulation weights
        blocks = nn.ModuleList(kind(config, provider) for _ in range(LAYERS))
    generator = torch.Generator().manual_seed(0)
    condition = torch.randn(1, config.hidden_size, generator=generator).to(DEVICE, torch.bfloat16)
    angles = torch.randn(tokens, 1, 1, config.kv_channels // 2, generator=generator).to(DEVICE)

    def forward(x: Tensor) -> Tensor:
        text, image = (part.clone() for part in x.split([tokens // 9, tokens - tokens // 9]))
        for block in blocks:
            image, text = block(image, text, condition, angles)
        return torch.cat([text, image])

    return Model(blocks, forward, config.hidden_size)


class Case:
    """The candidates at one length."""

    def __init__(self, tokens: int, shrink: int) -> None:
        self.tokens, self.shrink = tokens, shrink
        self.weights: dict[str, Tensor] = {}
        self.expected: list[Tensor] = []
        self.steps: dict[str, timing.Call] = {}
        self.notes: dict[str, tuple[object, ...]] = {}  # the table's last columns

    def add(self, candidate: str) -> None:
        name, _, compiled = candidate.partition("-")
        model = flux(name, self.tokens, self.shrink)
        model.blocks.to(DEVICE, torch.bfloat16)
        if not self.weights:
            self.weights = {name: weight.data for name, weight in model.blocks.named_parameters()}
            self.x, self.dy = torch.randn(2, self.tokens, 1, model.width, device=DEVICE).bfloat16()
            self.x = self.x.clone().requires_grad_()
        for name, weight in model.blocks.named_parameters():
            weight.data = self.weights[name]
        for block in model.blocks if compiled else ():
            block.compile(dynamic=False, backend="inductor" if ON_GPU else "aot_eager")
        inputs = [self.x, *model.blocks.parameters()]

        def step() -> list[Tensor]:
            y = model.forward(self.x)
            return [y.detach(), torch.autograd.grad(y, inputs, self.dy)[0]]

        breaks = torch._dynamo.utils.counters["graph_break"]
        breaks.clear()
        # The stock attention keeps its scores there.
        scratch = parallel_state.get_global_memory_buffer().buffer
        try:
            agreement = self._decibels(step())
            scratch.clear()
            self.notes[candidate] = (f"{self._peak_bytes(step) / 2**30:.1f}", agreement, breaks.total())
            self.steps[candidate] = step
        except torch.OutOfMemoryError:
            self.notes[candidate] = ("out of memory", "", "")
        scratch.clear()

    def add_and_report(self, candidate: str) -> None:
        """A first figure at once, since the table has to wait for every candidate."""
        begin = time.perf_counter()
        self.add(candidate)
        ready = f"{candidate} was ready in {time.perf_counter() - begin:.0f} s"
        peak, agreement, _ = self.notes[candidate]
        if candidate not in self.steps:
            print(f"{ready}: {peak}")
            return
        milliseconds = 1e3 * seconds_of(self.steps[candidate], 0.25)
        print(f"{ready}: {milliseconds:.1f} ms in one round, {peak} GiB, dB: {agreement}")

    def _decibels(self, results: list[Tensor]) -> str:
        if not self.expected:
            self.expected = results
            return "reference"
        pairs = zip(results, self.expected, strict=True)
        errors = [((a - e).float().norm() / e.float().norm()).item() for a, e in pairs]
        if not all(error < 0.9 for error in errors):
            raise ValueError(f"the output and its gradient are off by {errors} of their norms")
        return ", ".join(f"{-20 * math.log10(max(error, 1e-9)):.0f}" for error in errors)

    def _peak_bytes(self, step: timing.Call) -> int:
        """Weights, their gradients and activations."""
        if not ON_GPU:
            return 0
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        weights = sum(weight.nbytes for weight in self.weights.values())
        return torch.cuda.max_memory_allocated() - before + weights


def seconds_of(step: timing.Call, budget: float) -> float:
    wait = torch.cuda.synchronize
    wait()
    begin, steps = time.perf_counter(), 0
    # Each step is waited for, as one whose loss is logged is.
    while (seconds := time.perf_counter() - begin) < budget:
        step()
        wait()
        steps += 1
    return seconds / max(steps, 1)


def settled_seconds_of(step: timing.Call, budget: float) -> float:
    """The card's clock still follows the power that the last candidate drew."""
    seconds_of(step, budget / 2)
    return seconds_of(step, budget)


def compile_side_by_side(tokens: int, candidates: list[str]) -> None:
    """One process for each fills the compiler's cache. What one fails to do is left for this process."""
    begin = time.perf_counter()
    gc.collect()
    torch.cuda.empty_cache()
    command = [sys.executable, __file__, "--compile-only", "--tokens", str(tokens)]
    names = [name for name in candidates if name.endswith("-compiled")]
    processes = [
        subprocess.Popen([*command, "--candidates", name], stdout=subprocess.DEVNULL) for name in names
    ]
    for process in processes:
        process.wait()
    print(f"{len(names)} candidates were compiled in {time.perf_counter() - begin:.0f} s")


def run(tokens: int, arguments: argparse.Namespace) -> bool:
    if not arguments.compile_only:
        print(f"\n{tokens} tokens")
    if arguments.parallel:
        compile_side_by_side(tokens, arguments.candidates)
    torch.compiler.reset()
    case = Case(tokens, 1 if ON_GPU else 32)
    add = case.add if arguments.compile_only else case.add_and_report
    passed = [timing.survives(name, partial(add, name)) for name in arguments.candidates]
    if arguments.compile_only:
        return all(passed)
    timers = {name: partial(settled_seconds_of, step, arguments.seconds) for name, step in case.steps.items()}
    seconds = timing.in_alternating_order(timers)
    timing.print_header(
        [f"{tokens} tokens", "ms", f"x {BASELINE}", "Peak GiB", "dB of y, dx", "Graph breaks"]
    )
    for name, notes in case.notes.items():
        speed = f"{seconds[BASELINE] / seconds[name]:.2f}" if {name, BASELINE} <= seconds.keys() else ""
        timing.print_row([name, f"{1e3 * seconds[name]:.1f}" if name in seconds else "", speed, *notes])
    for name in arguments.profile:
        if name in seconds:
            Profile(case.steps[name]).print(name, 1e3 * seconds[name])
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[4608])
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=USUAL)
    parser.add_argument(
        "--profile", nargs="+", choices=CANDIDATES, default=[], help="list these ones' kernels"
    )
    parser.add_argument(
        "--compile-only", action="store_true", help="fill the compiler's cache and time nothing"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each round times a candidate")
    parser.add_argument("--parallel", action="store_true", help="compile the candidates side by side first")
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < math.inf:
        parser.error(f"--seconds is {arguments.seconds}; it must be above 0 and finite")
    if missing := set(arguments.profile) - set(arguments.candidates):
        parser.error(f"--profile names {', '.join(sorted(missing))}, which --candidates does not")
    if arguments.parallel and arguments.compile_only:
        parser.error("--parallel is for a run that times; leave out --compile-only")
    sys.stdout.reconfigure(line_buffering=True)
    # Tuning that was timed on a shared GPU must not reach a timed run.
    torch._inductor.config.autotune_local_cache = False

    ours.allow_cpu()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    if ON_GPU:
        timing.start()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    else:
        print("No GPU: the model is shrunk, and the figures mean nothing.")
    torch._dynamo.config.recompile_limit = 64  # every candidate's layers run the same Python code
    passed = [run(tokens, arguments) for tokens in arguments.tokens]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
