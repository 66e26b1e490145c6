"""Whole Megatron training steps on one GPU, beside Transformer Engine wherever that is installed.

A step is four microbatches through the embedding, the layers, the head and the loss, with fp32 main
gradients, and then clipping and Adam in the distributed optimiser. Both libraries get the same config, with
every fusion that Megatron has. Each runs in a process of its own, since `install()` cannot be undone.
"""

import argparse
import gc
import importlib.util
import logging
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import timing
from profiles import Profile

MICROBATCHES, WARM_UP_STEPS, TIMED_STEPS = 4, 3, 5
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
PRECISIONS = ["bf16", "delayed", "tensorwise", "blockwise"]


@dataclass
class Model:
    vocabulary: int
    sequence: int
    batch: int
    is_tied: bool
    settings: dict[str, Any]


def sizes(layers: int, hidden: int, ffn: int, heads: int, groups: int, **others: Any) -> dict[str, Any]:
    names = ["num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"]
    return dict(zip(names, (layers, hidden, ffn, heads, groups), strict=True)) | others


def qwen_with_experts(experts: int) -> Model:
    """Two of Qwen3-30B-A3B's 48 layers, and as much of its vocabulary."""
    settings = sizes(2, 2048, 6144, 32, 4, kv_channels=128, qk_layernorm=True)
    return Model(6400, 4096, 2, False, settings | EXPERTS | {"num_moe_experts": experts})


EXPERTS = {
    "moe_router_topk": 8,
    "moe_ffn_hidden_size": 768,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 1e-3,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
}
SHARED_EXPERTS = {
    "num_moe_experts": 24,
    "moe_router_topk": 6,
    "moe_ffn_hidden_size": 1408,
    "moe_shared_expert_intermediate_size": 2816,
}
MODELS = {
    # An eighth of Llama 3 8B's layers, and so of its vocabulary.
    "llama8b": Model(16128, 8192, 1, False, sizes(4, 4096, 14336, 32, 8)),
    "qwen0.6b": Model(
        151936, 4096, 2, True, sizes(28, 1024, 3072, 16, 8, kv_channels=128, qk_layernorm=True)
    ),
    "moe128": qwen_with_experts(128),
    "moe16": qwen_with_experts(16),  # one rank's experts and load among eight
    # Nothing was tuned for these.
    "biased": Model(
        50304, 1500, 3, True, sizes(8, 2560, 6912, 32, 32, add_bias_linear=True, normalization="LayerNorm")
    ),
    "heads96": Model(32064, 2047, 3, False, sizes(6, 3072, 8192, 32, 32)),
    "qkv-biased": Model(19008, 1100, 5, False, sizes(4, 3584, 18944, 28, 4, add_qkv_bias=True)),
    "moe-shared": Model(12800, 1800, 3, False, sizes(2, 2560, 6912, 20, 4) | EXPERTS | SHARED_EXPERTS),
    "tiny": Model(256, 32, 2, False, sizes(1, 128, 128, 2, 2)),
    "tiny-moe": Model(256, 32, 2, False, sizes(1, 128, 128, 2, 2, num_moe_experts=16) | EXPERTS),
}
USUAL_ON_GPU = [
    *(f"llama8b:{precision}" for precision in PRECISIONS),
    "qwen0.6b:bf16",
    *(f"{model}:{precision}" for model in ("moe16", "moe128") for precision in ("bf16", "blockwise")),
]
USUAL = USUAL_ON_GPU if ON_GPU else ["tiny:bf16", "tiny-moe:bf16"]

SETTINGS = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "attention_softmax_in_fp32": False,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "pipeline_dtype": torch.bfloat16,
    "use_cpu_initialization": not ON_GPU,
    "apply_rope_fusion": True,
    "bias_dropout_fusion": True,
    "gradient_accumulation_fusion": True,
    "cross_entropy_loss_fusion": ON_GPU,
    "cross_entropy_fusion_impl": "te",
}


def start_turbofan() -> Callable[[Any], Any]:
    """Each library gives what makes a spec from a config."""
    import turbofan.megatron

    turbofan.megatron.install()
    turbofan.megatron.allow_cpu()
    return turbofan.megatron.gpt_spec


def start_engine() -> Callable[[Any], Any]:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.tensor_parallel import layers

    def add_weight_gradient(x: Tensor, dy: Tensor, total: Tensor) -> None:
        torch.addmm(total, dy.T, x, out_dtype=torch.float32, out=total)

    if not layers._grad_accum_fusion_available:  # the output layer wants Apex for this one GEMM
        layers._grad_accum_fusion_available = True
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    return partial(get_gpt_decoder_block_spec, use_transformer_engine=True)


LIBRARIES = {"turbofan": start_turbofan, "te": start_engine}


def make_step(make_spec: Callable[[Any], Any], case: str, compiled: bool) -> Callable[[], Tensor]:
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker

    name, precision = case.split(":")
    shape = MODELS[name]
    settings = SETTINGS | shape.settings | {"bias_activation_fusion": ON_GPU and not compiled}
    if precision != "bf16":
        settings |= {"fp8": "e4m3" if precision == "blockwise" else "hybrid", "fp8_recipe": precision}
    config = TransformerConfig(**settings)
    destroy_moe_metrics_tracker()  # it has the last model's number of layers
    torch.manual_seed(0)
    model = GPTModel(
        config,
        make_spec(config),
        shape.vocabulary,
        shape.sequence,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=shape.is_tied,
    ).to(DEVICE, torch.bfloat16)
    for layer in model.decoder.layers if compiled else ():
        layer.layer_number = 1  # only a label here, for which Megatron would compile each layer anew
        layer.compile(dynamic=False)
    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    ddp = DistributedDataParallel(config, reduction, model)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-5, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True),
        [ddp],
    )
    tokens = torch.randint(shape.vocabulary, (MICROBATCHES, shape.batch, shape.sequence + 1), device=DEVICE)
    return step_of(ddp, optimizer, tokens)


def step_of(ddp: Any, optimizer: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """`tokens` is [microbatches, batch, sequence + 1]."""
    _, batch, sequence = tokens[..., 1:].shape
    positions = torch.arange(sequence, device=DEVICE).expand(batch, -1)

    def step() -> Tensor:
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        ddp.module.set_is_first_microbatch()
        for rows in tokens:
            loss = ddp(rows[:, :-1].contiguous(), positions, None, labels=rows[:, 1:].contiguous()).mean()
            loss.backward()
        ddp.finish_grad_sync()
        optimizer.step()
        return loss.detach()

    return step


def milliseconds_of(step: Callable[[], Tensor]) -> float:
    begin = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - begin)


def measure(library: str, make_spec: Callable[[Any], Any], case: str, arguments: argparse.Namespace) -> None:
    step = make_step(make_spec, case, arguments.compiled)
    loss = [step() for _ in range(WARM_UP_STEPS)][-1].item()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    milliseconds = statistics.median(milliseconds_of(step) for _ in range(TIMED_STEPS))
    peak = torch.cuda.max_memory_allocated() / 2**30
    profile = Profile(step)
    figures = [f"{milliseconds:.1f}", f"{profile.milliseconds:.1f}", f"{peak:.2f}", f"{loss:.3f}"]
    timing.print_row([case, library, *figures])
    if arguments.profile:
        profile.print(f"{case}, {library}", milliseconds)


def run_library(library: str, arguments: argparse.Namespace) -> bool:
    # Megatron warns of each optional package that it lacks.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    make_spec = LIBRARIES[library]()
    from megatron.core import parallel_state, tensor_parallel

    for backend in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{backend}_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    if ON_GPU:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    passed = []
    for case in arguments.cases:
        passed.append(timing.survives(case, partial(measure, library, make_spec, case, arguments)))
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    torch.distributed.destroy_process_group()
    return all(passed)


def main() -> None:
    cases = [f"{model}:{precision}" for model in MODELS for precision in PRECISIONS]
    installed = ["turbofan", *(["te"] if importlib.util.find_spec("transformer_engine") else [])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=USUAL, metavar="MODEL:PRECISION")
    parser.add_argument("--libraries", nargs="+", choices=installed, default=installed)
    parser.add_argument("--compiled", action="store_true", help="compile each layer")
    parser.add_argument("--profile", action="store_true", help="list each case's kernels")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: the figures mean nothing.")
    timing.print_header(["Case", "Library", "ms", "Kernels, ms", "Peak GiB", "Loss"])
    passed = []
    for library in arguments.libraries:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            passed.append(process.submit(run_library, library, arguments).result())
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
